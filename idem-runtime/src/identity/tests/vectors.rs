//! Public test cases, which are not part of this repository. `IDEM_VECTORS` names a folder with
//!
//! - `jcs/`: `testdata` of github.com/cyberphone/json-canonicalization, by Anders Rundgren;
//! - `structured-field-tests/`: github.com/httpwg/structured-field-tests, by the IETF.

use std::{fs, path::PathBuf};

use serde::Deserialize;
use serde_json::Value;

use super::{header, key};
use crate::identity::json::canonical;

fn read(path: &str) -> String {
    let root = PathBuf::from(std::env::var_os("IDEM_VECTORS").expect("IDEM_VECTORS is not set"));
    fs::read_to_string(root.join(path)).unwrap()
}

#[test]
#[ignore = "needs the public vectors in IDEM_VECTORS"]
fn canonical_json_is_rfc_8785_with_exact_numbers() {
    for name in ["arrays", "french", "structures", "unicode", "values", "weird"] {
        let found = canonical(read(&format!("jcs/input/{name}.json")).as_bytes()).unwrap();
        // RFC 8785 rounds this one through a double.
        let expected = read(&format!("jcs/output/{name}.json"))
            .replace("333333333.3333333,", "333333333.33333329,");
        assert_eq!(String::from_utf8(found).unwrap(), expected, "{name}");
    }
}

#[derive(Deserialize)]
struct Case {
    name: String,
    raw: Vec<String>,
    #[serde(default)]
    expected: Value,
}

#[test]
#[ignore = "needs the public vectors in IDEM_VECTORS"]
fn a_quoted_key_is_an_rfc_9651_string_and_a_bare_one_is_its_text() {
    let mut count = 0;
    for file in ["item", "string", "string-generated", "token", "token-generated"] {
        let cases = read(&format!("structured-field-tests/{file}.json"));
        for case in serde_json::from_str::<Vec<Case>>(&cases).unwrap() {
            let text = match case.raw.as_slice() {
                [line] if line.starts_with('"') => case.expected[0].as_str(),
                [line] => Some(line.trim_ascii())
                    .filter(|bare| bare.bytes().all(|byte| matches!(byte, b' '..=b'~'))),
                // A string that is split over two lines, which a parser may refuse.
                _ => None,
            };
            match text.filter(|text| (1..=255).contains(&text.len())) {
                Some(text) => assert_eq!(header(&case.raw), key(text), "{}", case.name),
                None => assert!(header(&case.raw).is_err(), "{}", case.name),
            }
            count += 1;
        }
    }
    assert_eq!(count, 537);
}
