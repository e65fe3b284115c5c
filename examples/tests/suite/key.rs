use std::{
    collections::{HashMap, HashSet},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use idem_runtime::client::{Key, KeyError};
use serde::Serialize;
use serde_json::json;
use uuid::{Uuid, Version};

const WINDOW: Duration = Duration::from_secs(300);
const EDGE: u64 = 1_798_214_400;

fn derived(tenant: &str, payload: impl Serialize, unix: u64) -> Key {
    Key::derived_at(tenant, &payload, WINDOW, UNIX_EPOCH + Duration::from_secs(unix)).unwrap()
}

#[test]
fn random_keys_are_distinct_v4_uuids() {
    let keys: HashSet<_> = (0..1000).map(|_| Key::random()).collect();
    assert_eq!(keys.len(), 1000);
    for key in keys {
        assert_eq!(Uuid::parse_str(key.as_str()).unwrap().get_version(), Some(Version::Random));
    }
}

#[test]
fn a_derived_key_has_its_published_value_in_any_order_of_members() {
    #[derive(Serialize)]
    struct Invoice {
        currency: &'static str,
        amount: f64,
    }

    let published = "a77e2d9fc03cf1618934d98e53ece23905b558a388b00acf2e30141d643a6a9e";
    let as_struct = Invoice { currency: "EUR", amount: 1200.0 };
    assert_eq!(derived("acme", as_struct, EDGE).as_str(), published);
    let as_value = json!({ "amount": 1200, "currency": "EUR" });
    assert_eq!(derived("acme", as_value, EDGE).as_str(), published);
}

#[test]
fn the_tenant_nested_members_and_every_digit_count() {
    let invoice = |cents: u64| json!({ "lines": [{ "price": { "cents": cents } }] });
    let key = derived("acme", invoice(1 << 53), EDGE);
    assert_ne!(derived("globex", invoice(1 << 53), EDGE), key);
    assert_ne!(derived("acme", invoice((1 << 53) + 1), EDGE), key);
}

#[test]
fn a_derived_key_holds_for_its_bucket_and_changes_at_the_edge() {
    let key = derived("acme", 1, EDGE);
    assert_eq!(derived("acme", 1, EDGE + 299), key);
    assert_ne!(derived("acme", 1, EDGE + 300), key);
    assert_ne!(derived("acme", 1, EDGE - 1), key);
}

#[test]
fn derived_uses_the_present_time() {
    let now = || Key::derived_at("acme", "x", WINDOW, SystemTime::now()).unwrap();
    let (before, key, after) = (now(), Key::derived("acme", "x", WINDOW).unwrap(), now());
    assert!(key == before || key == after);
}

#[test]
fn what_has_no_derived_key_is_an_error() {
    #[derive(Serialize)]
    struct Repeats {
        amount: u8,
        #[serde(flatten)]
        more: HashMap<&'static str, u8>,
    }

    assert!(matches!(Key::derived("acme", &1, Duration::ZERO), Err(KeyError::ZeroWindow)));
    let early = Key::derived_at("acme", &1, WINDOW, UNIX_EPOCH - WINDOW);
    assert!(matches!(early, Err(KeyError::BeforeEpoch)));
    let not_json = Key::derived("acme", &HashMap::from([((1, 2), 3)]), WINDOW);
    assert!(matches!(not_json, Err(KeyError::Payload { .. })));
    let repeats = Repeats { amount: 1, more: [("amount", 2)].into() };
    assert!(matches!(Key::derived("acme", &repeats, WINDOW), Err(KeyError::Payload { .. })));
}

#[test]
fn text_is_a_key_only_if_a_header_carries_it_unchanged() {
    assert_eq!(" V1StGXR8_Z5jdHi6B\r\n".parse::<Key>().unwrap().as_str(), "V1StGXR8_Z5jdHi6B");
    assert!("k".repeat(255).parse::<Key>().is_ok());
    for (text, cause) in [
        (" ", "empty"),
        (&"k".repeat(256), "longer"),
        ("a\r\nb: c", "ASCII"),
        ("clé", "ASCII"),
        ("\"a\"", "quote"),
    ] {
        assert!(text.parse::<Key>().unwrap_err().to_string().contains(cause), "{text:?}");
    }
}
