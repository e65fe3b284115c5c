//! Stored records are found by these values, so they must never change. They were computed from
//! `docs/format.md` with Python's hashlib, apart from this crate.

use super::fingerprint;
use crate::{
    engine::{
        Task,
        attempt::{Attempt, Start},
        policy::Policy,
    },
    identity::{Fingerprint, Identity, Key, Scope, Secrets, Target},
};

fn order() -> (Identity, Fingerprint) {
    let target = Target::Request { method: "POST", path: "/orders" };
    let id = Identity::new("shop", &Scope::user("ada"), target, &Key::from_value("k1").unwrap());
    (id.unwrap(), fingerprint("a=1", "application/json", r#"{"sku":"x","n":1.50}"#))
}

fn secrets() -> Secrets {
    Secrets { current: Some([7; 32]), others: Vec::new() }
}

#[test]
fn record_ids() {
    let id = |scope, target, key| Identity::new("", &scope, target, &key).unwrap().id.to_string();
    assert_eq!(order().0.id.to_string(), "9a83743158c9b8d7d0ad068ea1795deb");
    let escaped = Target::Request { method: "PUT", path: "/%61%20b/%2f" };
    let long = Key::from_value("k".repeat(200)).unwrap();
    assert_eq!(id(Scope::tenant(42), escaped, long), "fa5e249bce9feb7bad61f5c7a7902e8c");
    let root = Target::Request { method: "POST", path: "/" };
    assert_eq!(
        id(Scope::custom(("h", 7)), root, Key::derived(order().1)),
        "1d2f42cd3dc12a39215647a8fdf298ac"
    );
    let once = Target::Once { name: "receipt" };
    assert_eq!(
        id(Scope::global(), once, Key::from_value(7).unwrap()),
        "448ec0283c0f0f47e468d0df2f997323"
    );
}

#[test]
fn fingerprints() {
    let parts = "--b\r\nContent-Disposition: form-data; name=\"f\"; filename=\"a.txt\"\r\n\
                 Content-Type: text/plain\r\n\r\nhi\r\n--b--\r\n";
    for (found, pinned) in [
        (order().1, "96452125c76acbc83c4a8d6bf1e895a0"),
        (
            fingerprint("", "application/x-www-form-urlencoded", "b=2&a=x+y"),
            "50f5e4abf972129d8d495587cf55f9aa",
        ),
        (
            fingerprint("", "multipart/form-data; boundary=b", parts),
            "e2b5b321714589b535c5bf7fe42fc76b",
        ),
        (Secrets::default().stored(order().0, order().1), "0614d47c7a9a13318a15150598e029ce"),
        (secrets().stored(order().0, order().1), "acb9032a792e6075a125cb3816b1abe9"),
        (fingerprint("", "", [0, 255]), "840c3cd66349bf5acb100badc4178bd3"),
        (Fingerprint::of_value(("x", 2)).unwrap(), "10ed6549f75ecde8018fdc74a52b6c3e"),
    ] {
        assert_eq!(hex::encode(found.0), pinned);
    }
}

#[test]
fn the_unsalted_fingerprints_of_format_1_are_recognised() {
    let (identity, plain) = order();
    let keyed = Fingerprint(0x63d9610ba906d752dbf3b52e63198b28_u128.to_be_bytes());
    assert!(secrets().is_other_form(identity, plain, plain));
    assert!(secrets().is_other_form(identity, plain, keyed));
    assert!(!Secrets::default().is_other_form(identity, plain, keyed));
}

#[test]
fn downstream_keys() {
    let (id, fingerprint) = order();
    let attempt = Attempt::pending();
    let task = Task::new(&secrets(), id, fingerprint, Policy::DEFAULT);
    attempt.begin(Start::keyed(&task, false));
    assert_eq!(
        attempt.downstream_key("charge").simple().to_string(),
        "653caba235034a2e9aefe2e01ef8319f"
    );
}
