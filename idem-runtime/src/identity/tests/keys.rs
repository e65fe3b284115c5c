use std::collections::HashMap;

use proptest::prelude::*;

use super::{header, key};
use crate::{
    identity::{Identity, Key, RecordId, Scope, Target},
    refusal::Refusal,
    seeded,
};

fn id(scope: Scope, path: &str) -> Result<RecordId, Refusal> {
    let target = Target::Request { method: "POST", path };
    Identity::new("", &scope, target, &Key::from_value("k").unwrap()).map(|it| it.id)
}

#[test]
fn every_spelling_of_a_key_is_one_key() {
    for lines in [
        &["abc"][..],
        &["\"abc\""],
        &[" abc\t"],
        &["\"abc\";retry=2"],
        &["abc", "\"abc\""],
        &["abc, abc"],
        &["\"abc\",\"abc\""],
    ] {
        assert_eq!(header(lines), key("abc"), "{lines:?}");
    }
    assert_eq!(header(&["a,b"]), key("a,b"));
    assert_ne!(header(&["ABC"]), key("abc"));
}

#[test]
fn a_bad_key_is_refused_with_its_cause() {
    let long = "k".repeat(256);
    for (lines, cause) in [
        (&[""][..], "empty"),
        (&["\"\""], "empty"),
        (&[long.as_str()], "longer"),
        (&["clé"], "printable"),
        (&["a\tb"], "printable"),
        (&["\"abc"], "quote"),
        (&["a", "b"], "two different"),
        (&["\"a\", \"b\""], "two different"),
    ] {
        let refusal = header(lines).unwrap_err();
        assert_eq!(refusal.code(), "idempotency_key_invalid");
        assert!(refusal.to_string().contains(cause), "{lines:?}: {refusal}");
    }
}

#[test]
fn a_header_may_take_255_bytes_before_escaping_and_any_other_key_more() {
    assert!(header(&["\\".repeat(255)]).is_ok());
    assert!(header(&["\\".repeat(256)]).is_err());
    assert!(key(&"é".repeat(300)).is_ok());
    assert!(Key::from_value(vec![100_u8; 300]).is_ok());
}

#[test]
fn a_scope_that_names_nobody_is_refused() {
    for scope in [
        Scope::user(""),
        Scope::user(None::<u64>),
        Scope::tenant(Some("")),
        Scope::custom(()),
        Scope::custom(f64::NAN),
        Scope::custom(("host", None::<u64>)),
        Scope::custom(Vec::<u8>::new()),
        Scope::custom(HashMap::from([("host", "a"), ("user", "")])),
    ] {
        assert_eq!(id(scope, "/"), Err(Refusal::ScopeMissing));
    }
    assert_eq!(id(Scope::user(HashMap::from([((1, 2), 3)])), "/"), Err(Refusal::Misconfigured));
}

#[test]
fn callers_and_paths_that_differ_have_different_ids() {
    let ids = [
        id(Scope::user(0), "/a/b"),
        id(Scope::user("0"), "/a/b"),
        id(Scope::tenant(0), "/a/b"),
        id(Scope::custom(0), "/a/b"),
        id(Scope::custom(("ab", "c")), "/a/b"),
        id(Scope::custom(("a", "bc")), "/a/b"),
        id(Scope::user(u128::MAX), "/a/b"),
        id(Scope::user(u128::MAX - 1), "/a/b"),
        id(Scope::global(), "/a/b"),
        id(Scope::global(), "/a%2Fb"),
        id(Scope::global(), "/a%252Fb"),
    ];
    let distinct: std::collections::HashSet<_> = ids.iter().flatten().collect();
    assert_eq!(distinct.len(), ids.len());
}

#[test]
fn a_map_gives_one_id_in_any_order() {
    let scope = || Scope::custom((0..20).map(|n| (n, n)).collect::<HashMap<_, _>>());
    assert_eq!(id(scope(), "/"), id(scope(), "/"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_quoted_key_is_its_text(text in "[ -~]{1,255}") {
        let quoted = format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
        prop_assert_eq!(header(&[quoted]), key(&text));
    }

    #[test]
    fn any_header_gives_a_key_or_400(
        line in prop_oneof![any::<Vec<u8>>(), r#""["\\;,= a:%?@]{0,12}"#.prop_map(Vec::from)],
    ) {
        match header(&[line]) {
            Ok(key) => prop_assert!(key.is_some()),
            Err(refusal) => prop_assert_eq!(refusal.code(), "idempotency_key_invalid"),
        }
    }
}
