//! A step's value as JSON. No message here quotes the value, since it ends up in the log.

use std::any::type_name;

use bytes::Bytes;
use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::shape::Shape;

pub(crate) const MAX_VALUE_BYTES: usize = 4 << 20;

/// Refuses a value that would read back as another. One that does not read back at all is safe to
/// store, and a deploy can mend its type. The error ends a sentence about the step.
pub(super) fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<Bytes, String> {
    encode_and_read(value).map(|(json, _)| json)
}

/// As [`encode`], for a value that must not be stored unless it reads back.
pub(super) fn encode_readable<T: Serialize + DeserializeOwned>(value: &T) -> Result<Bytes, String> {
    encode_and_read(value).and_then(|(json, read)| read.map(|()| json))
}

fn encode_and_read<T: Serialize + DeserializeOwned>(
    value: &T,
) -> Result<(Bytes, Result<(), String>), String> {
    let json = serde_json::to_vec(value)
        .map_err(|error| format!("returned a value that is not JSON: {error}"))?;
    if json.len() > MAX_VALUE_BYTES {
        return Err(format!("returned {} bytes of JSON, past the limit of 4 MiB", json.len()));
    }
    let read = decode::<T>(&json);
    if read.as_ref().is_ok_and(|read| Shape::of(read) != Shape::of(value)) {
        return Err(format!(
            "returned a `{}` that JSON would turn into another, as it turns `Some(())` into `None`: \
             use a `bool`, or an enum with a tag",
            type_name::<T>()
        ));
    }
    Ok((json.into(), read.map(drop)))
}

pub(crate) fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T, String> {
    serde_json::from_slice(json).map_err(|error| {
        let (wanted, cause) = (type_name::<T>(), without_value(&error));
        let is_result = serde_json::from_slice::<Result<IgnoredAny, IgnoredAny>>(json).is_ok();
        let value = if is_result { "a `Result` as its value, which" } else { "a value that" };
        format!("has {value} does not read as `{wanted}`: {cause}")
    })
}

/// serde's own messages quote what they found, and then say what they expected.
fn without_value(error: &serde_json::Error) -> String {
    const QUOTING: [&str; 5] =
        ["invalid type", "invalid value", "invalid length", "unknown variant", "unknown field"];
    let text = error.to_string();
    if !error.is_data() || text.starts_with("missing field") {
        return text;
    }
    match (QUOTING.iter().find(|start| text.starts_with(**start)), text.rsplit_once(", expected "))
    {
        (Some(kind), Some((_, expected))) if !text.contains(", there are no ") => {
            format!("{kind}, expected {expected}")
        }
        _ => format!("its type refuses it at column {}", error.column()),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use serde::Deserialize;
    use serde_json::{Value, json};

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Paid {
        id: u8,
    }

    #[derive(Serialize, Deserialize)]
    struct Declined {
        id: u8,
    }

    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Reply {
        Paid(Paid),
        Declined(Declined),
    }

    #[test]
    fn a_value_that_would_read_back_as_another_is_refused() {
        let faults = [
            encode(&Some(())),
            encode(&Some(None::<u8>)),
            encode(&Some(f64::NAN)),
            encode(&Some(Value::Null)),
            encode(&vec![Ok::<_, ()>(Some(()))]),
            encode(&Reply::Declined(Declined { id: 1 })),
        ];
        for (at, fault) in faults.into_iter().enumerate() {
            assert!(fault.unwrap_err().contains("would turn into another"), "{at}");
        }
    }

    #[test]
    fn a_result_that_is_read_as_its_content_is_named() {
        for result in [Ok("secret"), Err("secret")] {
            let fault = decode::<String>(&serde_json::to_vec(&result).unwrap()).unwrap_err();
            assert!(fault.starts_with("has a `Result` as its value"), "{fault}");
            assert!(!fault.contains("secret"), "{fault}");
        }
        assert!(decode::<String>(b"{\"id\":1}").unwrap_err().starts_with("has a value that"));
    }

    #[test]
    fn a_value_that_reads_back_in_another_order_is_accepted() {
        let set: HashSet<_> = (0..100).map(|n| (n % 3 > 0).then_some(n)).collect();
        let map: HashMap<_, _> = (0..100).map(|n| (n, Reply::Paid(Paid { id: n }))).collect();
        encode_readable(&(set, map, None::<()>, json!({ "a": [null, 1.5, -1] }))).unwrap();
    }
}
