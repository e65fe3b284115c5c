//! A request that was serialized again keeps its fingerprint, and a changed one does not.

use std::collections::BTreeMap;

use proptest::{collection, prelude::*};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::fingerprint;
use crate::{identity::json::canonical, seeded};

const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded";

#[derive(Clone, Debug, PartialEq)]
enum Json {
    Word(&'static str),
    /// Digits that do not end in zero, and a power of ten.
    Number(i128, i32),
    Text(String),
    Array(Vec<Json>),
    Object(BTreeMap<String, Json>),
}

fn documents() -> impl Strategy<Value = Json> {
    let text = || "[ab\"\\\\/\n\u{0}\u{1f}\u{7f}é\u{fb33}😂]{0,10}";
    let digits = prop_oneof![-99..99_i128, any::<i128>()].prop_map(|digits| digits | 1);
    let leaf = prop_oneof![
        prop::sample::select(&["true", "false", "null"][..]).prop_map(Json::Word),
        (digits, -30..30).prop_map(|(digits, power)| Json::Number(digits, power)),
        text().prop_map(Json::Text),
    ];
    leaf.prop_recursive(4, 32, 6, move |inner| {
        prop_oneof![
            collection::vec(inner.clone(), 0..6).prop_map(Json::Array),
            collection::btree_map(text(), inner, 0..6).prop_map(Json::Object),
        ]
    })
}

/// Writes `json` with a random choice at every point where JSON allows one.
fn spell(json: &Json, rng: &mut StdRng) -> String {
    let value = match json {
        Json::Word(word) => (*word).to_owned(),
        Json::Number(digits, power) => {
            let zeros = rng.random_range(0..3);
            let mut text = format!("{}{}", digits.unsigned_abs(), "0".repeat(zeros));
            let places = rng.random_range(0..text.len() + 8);
            if places > 0 {
                text = format!("{text:0>width$}", width = places + 1);
                text.insert(text.len() - places, '.');
            }
            let sign = if *digits < 0 { "-" } else { "" };
            match (power + places as i32 - zeros as i32, rng.random()) {
                (0, true) => format!("{sign}{text}"),
                (power, true) => format!("{sign}{text}e{power}"),
                (power, false) => format!("{sign}{text}E{power:+03}"),
            }
        }
        Json::Text(text) => {
            let characters = text.chars().map(|c| match (c, rng.random()) {
                ('/', true) => "\\/".to_owned(),
                (_, true) if rng.random() => c
                    .encode_utf16(&mut [0; 2])
                    .iter()
                    .map(|unit| format!("\\u{unit:04X}"))
                    .collect(),
                _ => {
                    let quoted = serde_json::to_string(&c).unwrap();
                    quoted[1..quoted.len() - 1].to_owned()
                }
            });
            format!("\"{}\"", characters.collect::<String>())
        }
        Json::Array(items) => {
            format!(
                "[{} ]",
                items.iter().map(|item| spell(item, rng)).collect::<Vec<_>>().join(",")
            )
        }
        Json::Object(members) => {
            let member = |(name, value): (&String, _)| {
                format!("{}:{}", spell(&Json::Text(name.clone()), rng), spell(value, rng))
            };
            let mut members: Vec<_> = members.iter().map(member).collect();
            members.shuffle(rng);
            format!("{{{}}}", members.join(","))
        }
    };
    let mut space = || ["", "", " ", "\r\n\t"][rng.random_range(0..4)];
    format!("{}{value}{}", space(), space())
}

/// Changes one leaf by as little as it can.
fn change(json: &mut Json, rng: &mut StdRng) {
    match json {
        Json::Number(digits, _) => *digits ^= 2,
        Json::Text(text) => text.push('\0'),
        Json::Array(items) if !items.is_empty() => {
            let at = rng.random_range(0..items.len());
            change(&mut items[at], rng);
        }
        Json::Object(members) if !members.is_empty() => {
            let at = rng.random_range(0..members.len());
            change(members.values_mut().nth(at).unwrap(), rng);
        }
        _ => *json = Json::Array(vec![json.clone()]),
    }
}

type Fields = BTreeMap<Vec<u8>, Vec<Vec<u8>>>;

fn forms() -> impl Strategy<Value = Fields> {
    let bytes = || collection::vec(prop::sample::select(&b"ab +&=%\xfe\xff"[..]), 0..4);
    collection::btree_map(bytes(), collection::vec(bytes(), 1..3), 1..5)
}

fn spell_form(fields: &Fields, rng: &mut StdRng) -> String {
    let mut values: BTreeMap<_, _> = fields.iter().map(|(name, all)| (name, all.iter())).collect();
    let mut names: Vec<_> = fields.iter().flat_map(|(name, all)| vec![name; all.len()]).collect();
    names.shuffle(rng);
    let mut escape = |text: &[u8]| -> String {
        let escape = |byte: &u8| match (byte, rng.random()) {
            (b' ', true) => "+".to_owned(),
            (b'a' | b'b', true) => char::from(*byte).to_string(),
            (_, true) => format!("%{byte:02x}"),
            (_, false) => format!("%{byte:02X}"),
        };
        text.iter().map(escape).collect()
    };
    let pair = |name| (name, values.get_mut(name).unwrap().next().unwrap());
    let pairs = names.into_iter().map(pair).map(|(n, v)| format!("{}={}", escape(n), escape(v)));
    pairs.collect::<Vec<_>>().join("&")
}

fn multipart(boundary: &str, parts: &[[String; 4]]) -> crate::identity::Fingerprint {
    let mut body = String::new();
    for [name, file, kind, data] in parts {
        body += &format!(
            "--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"; filename=\"{file}\"\
             \r\nContent-Type: text/{kind}\r\n\r\n{data}\r\n"
        );
    }
    let content_type = format!("Multipart/Form-Data; boundary=\"{boundary}\"");
    fingerprint("", &content_type, body + "--" + boundary + "--\r\n")
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn json_keeps_its_fingerprint_until_it_changes(mut json in documents(), seed: u64) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let first = fingerprint("", JSON, spell(&json, rng));
        prop_assert_eq!(first, fingerprint("", "Application/JSON ; charset=utf-8", spell(&json, rng)));
        change(&mut json, rng);
        prop_assert_ne!(first, fingerprint("", JSON, spell(&json, rng)));
    }

    #[test]
    fn members_sort_by_utf16(names in collection::btree_set("[a\"\u{0}\n\u{fb33}😂]{0,12}", 0..9)) {
        let object = |names: &[String]| {
            let members = names.iter().map(|name| serde_json::to_string(name).unwrap() + ":0");
            format!("{{{}}}", members.collect::<Vec<_>>().join(",")).into_bytes()
        };
        let mut names = Vec::from_iter(names);
        let found = canonical(&object(&names));
        names.sort_by(|a, b| a.encode_utf16().cmp(b.encode_utf16()));
        prop_assert_eq!(found, Some(object(&names)));
    }

    #[test]
    fn a_form_keeps_its_fingerprint_until_it_changes(mut fields in forms(), seed: u64) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut both = |fields: &Fields| {
            [fingerprint(&spell_form(fields, rng), "", ""), fingerprint("", FORM, spell_form(fields, rng))]
        };
        let first = both(&fields);
        prop_assert_eq!(first, both(&fields));
        fields.values_mut().next().unwrap()[0].push(0xfe);
        let changed = both(&fields);
        prop_assert!(first[0] != changed[0] && first[1] != changed[1]);
    }

    #[test]
    fn a_multipart_form_keeps_its_fingerprint_until_it_changes(
        mut parts in collection::vec(prop::array::uniform4("[a-c]{1,3}"), 1..4),
        field in 0..4_usize,
    ) {
        let first = multipart("one", &parts);
        prop_assert_eq!(first, multipart("another", &parts));
        parts[0][field].push('x');
        prop_assert_ne!(first, multipart("one", &parts));
    }

    #[test]
    fn damaged_json_is_accepted_only_if_it_is_still_json(
        json in documents(),
        seed: u64,
        byte in prop_oneof![any::<u8>(), prop::sample::select(&b"\"\\{}[],:.-e0u"[..])],
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut text = spell(&json, rng).into_bytes();
        let at = rng.random_range(0..text.len());
        match rng.random() {
            true => text[at] = byte,
            false => text.truncate(at),
        }
        if let Some(found) = canonical(&text) {
            prop_assert!(serde_json::from_slice::<serde::de::IgnoredAny>(&text).is_ok());
            prop_assert_eq!(canonical(&found), Some(found));
        }
    }

    #[test]
    fn any_body_has_a_stable_fingerprint(
        query: String,
        kind in prop::sample::select(&[JSON, FORM, "multipart/form-data; boundary=b", "é"][..]),
        pieces in collection::vec(prop_oneof![
            any::<Vec<u8>>(),
            "--b|--b--|\r\n|Content-Disposition: form-data; name=\"?|[\"\\\\%;=]".prop_map(Vec::from),
        ], 0..12),
    ) {
        let body = pieces.concat();
        prop_assert_eq!(fingerprint(&query, kind, &body), fingerprint(&query, kind, &body));
    }
}

#[test]
fn numbers_keep_their_exact_value() {
    for (given, expected) in [
        ("15e-1", "1.5"),
        ("-0.0", "0"),
        ("9007199254740993", "9007199254740993"),
        ("0.10000000000000001", "0.10000000000000001"),
        ("1e20", "100000000000000000000"),
        ("1000000000000000000000", "1e+21"),
        ("0.000001", "0.000001"),
        ("0.00000012", "1.2e-7"),
        ("1e400", "1e+400"),
    ] {
        assert_eq!(canonical(given.as_bytes()).unwrap(), expected.as_bytes(), "{given}");
    }
}

#[test]
fn json_that_is_ambiguous_or_too_deep_counts_by_its_bytes() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert!(canonical(nested(128).as_bytes()).is_some());
    let (deep, very_deep) = (nested(129), nested(1_000_000));
    let huge = "10e9223372036854775807";
    for text in [r#"{"a":1,"\u0061":2}"#, r#""\ud800""#, "01", "[1,]", huge, &deep, &very_deep] {
        assert_ne!(fingerprint("", JSON, text), fingerprint("", JSON, format!("{text} ")));
    }
}

#[test]
fn what_a_handler_can_tell_apart_has_different_fingerprints() {
    let upload = |file: &str| {
        let part =
            format!("--b\r\nContent-Disposition: form-data; name=f; {file}\r\n\r\n\r\n--b--");
        fingerprint("", "multipart/form-data; boundary=b", part)
    };
    let all = [
        fingerprint("a=1&a=2", "", ""),
        fingerprint("a=2&a=1", "", ""),
        fingerprint("", FORM, "a=1&a=2"),
        fingerprint("", JSON, "[1,2]"),
        fingerprint("", JSON, "[2,1]"),
        fingerprint("", "application/merge-patch+json", "[1,2]"),
        fingerprint("", "text/plain", "[1,2]"),
        fingerprint("", "text/plain", "[1, 2]"),
        upload("filename*=UTF-8''a"),
        upload("filename*=UTF-8''b"),
    ];
    assert_eq!(all.iter().collect::<std::collections::HashSet<_>>().len(), all.len());
    assert_eq!(all[5], fingerprint("", "application/merge-patch+json", "[1, 2.0]"));
}
