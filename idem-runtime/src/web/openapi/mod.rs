//! What an annotated operation adds to an OpenAPI document, in words that both generators use.

#[cfg(feature = "aide")]
mod aide;
#[cfg(feature = "utoipa")]
pub(crate) mod utoipa;

use std::{collections::BTreeMap, time::Duration};

use http::{HeaderMap, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    engine::{decide::Ending, policy::OnCrash},
    refusal::Refusal,
    web::{
        options::rules::{FingerprintSource, KeyMode, KeySource, OnMissingKey, Rules},
        response::problem::Audience,
    },
};

const UNKNOWN_TIME: &str = "a time that the server sets";
const PROBLEM: &str = "application/problem+json";

/// The header parameter, unless the key is computed.
fn parameter(rules: &Rules) -> Option<Value> {
    let KeySource::Header(mode) = rules.key else { return None };
    let without = match mode {
        KeyMode::Required => {
            let status = audience(rules).status(&Refusal::KeyMissing { header: None });
            format!("Without it, the request is refused with {}.", status.as_str())
        }
        KeyMode::Optional => "Without it, every copy of the request runs.".to_owned(),
        KeyMode::Derived => format!(
            "Without it, an identical request within {} counts as a retry.",
            rules.durations.window.map_or(UNKNOWN_TIME.into(), in_words)
        ),
    };
    let description = format!(
        "A unique value, such as a UUID, to repeat on every retry. For {}, a retry gets the first \
         response again, marked `Idempotent-Replayed: true`. {without}",
        ttl_in_words(rules)
    );
    Some(json!({
        "name": rules.header,
        "in": "header",
        "required": mode == KeyMode::Required,
        "description": description,
        "schema": { "type": "string", "minLength": 1, "maxLength": 255 },
    }))
}

/// What to add to the response of one status. All that the handler declared there stays.
#[derive(Default)]
struct Addition {
    paragraphs: Vec<String>,
    headers: Vec<(&'static str, Value)>,
    /// The media type object for [`PROBLEM`].
    problem: Option<Value>,
}

impl Addition {
    fn extend_description(&self, description: &mut String) {
        for paragraph in &self.paragraphs {
            if !description.is_empty() {
                description.push_str("\n\n");
            }
            description.push_str(paragraph);
        }
    }
}

/// The refusals, and the replay header for those of the handler's `own` statuses that are stored.
fn additions<'a>(
    rules: &Rules,
    own: impl Iterator<Item = &'a String>,
) -> BTreeMap<String, Addition> {
    let mut by_status = BTreeMap::<_, Vec<_>>::new();
    for refusal in refusals(rules) {
        by_status
            .entry(audience(rules).status(&refusal).as_str().to_owned())
            .or_default()
            .push(refusal);
    }
    let mut additions: BTreeMap<_, _> = by_status
        .into_iter()
        .map(|(status, refusals)| (status, describe(audience(rules), &refusals)))
        .collect();

    let replayed = json!({
        "description": format!(
            "Present if this is the stored response to an earlier copy of the request. A response \
             is stored for {}.",
            ttl_in_words(rules)
        ),
        "schema": { "type": "string", "enum": ["true"] },
    });
    // A range or `default` may cover a status that is stored.
    let is_stored = |status| Ending::of(status, rules.policy.keep, None).is_stored();
    for status in own.filter(|status| status.parse().map_or(true, is_stored)) {
        let addition = additions.entry(status.clone()).or_default();
        addition.headers.push(("Idempotent-Replayed", replayed.clone()));
    }
    additions
}

/// A client that is made from the document is no browser.
fn audience(rules: &Rules) -> Audience {
    Audience::of(rules.preset, &HeaderMap::new())
}

/// Both generators' types read the JSON of the specification.
fn typed<T: DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).expect("the fragments in this module are valid OpenAPI")
}

fn refusals(rules: &Rules) -> impl Iterator<Item = Refusal> {
    let missing = match rules.key {
        KeySource::Header(KeyMode::Required) => {
            Some(Refusal::KeyMissing { header: Some(rules.header) })
        }
        KeySource::Header(_) => None,
        KeySource::Computed if rules.on_missing_key == OnMissingKey::Run => None,
        KeySource::Computed => Some(Refusal::KeyMissing { header: None }),
    };
    let reads_body = rules.fingerprint == FingerprintSource::Request;
    [
        missing,
        Some(Refusal::KeyInvalid { reason: "it is empty, too long or ambiguous" }),
        reads_body.then_some(Refusal::BodyUnreadable),
        Some(Refusal::ScopeMissing),
        Some(Refusal::InProgress),
        (audience(rules) != Audience::Sender)
            .then_some(Refusal::ResponseNotStored { status: StatusCode::OK, location: None }),
        reads_body.then_some(Refusal::BodyTooLarge),
        (rules.fingerprint != FingerprintSource::None).then_some(Refusal::KeyReused),
        (rules.policy.on_crash == OnCrash::Refuse).then_some(Refusal::OutcomeUnknown),
        Some(Refusal::StoreUnavailable),
        Some(Refusal::Overloaded),
    ]
    .into_iter()
    .flatten()
}

fn describe(audience: Audience, refusals: &[Refusal]) -> Addition {
    let paragraphs = refusals.iter().map(|refusal| match refusal {
        Refusal::ResponseNotStored { .. } => format!(
            "`{}`: The request already ran, but its response could not be stored. See \
             `original_status` and `location`.",
            refusal.code()
        ),
        _ => format!("`{}`: {refusal}", refusal.code()),
    });
    let codes: Vec<_> = refusals.iter().map(Refusal::code).collect();
    let mut problem = json!({
        "type": "object",
        "required": ["type", "title", "status", "detail", "error"],
        "properties": {
            "type": { "type": "string" },
            "title": { "type": "string" },
            "status": { "type": "integer" },
            "detail": { "type": "string" },
            "error": { "type": "string", "enum": codes },
            "error_description": { "type": "string" },
        },
    });
    if let [Refusal::ResponseNotStored { .. }] = refusals {
        problem["properties"]["original_status"] = json!({ "type": "integer" });
        problem["properties"]["location"] = json!({ "type": "string" });
    }
    let retry_after =
        refusals.iter().any(|refusal| audience.gets_retry_after(refusal)).then(|| {
            let description = "The seconds to wait before a retry.";
            ("Retry-After", json!({ "description": description, "schema": { "type": "integer" } }))
        });
    Addition {
        paragraphs: paragraphs.collect(),
        headers: retry_after.into_iter().collect(),
        problem: Some(json!({ "schema": problem })),
    }
}

/// Only a `ttl` that the route spells out is certain. The app may have changed the default.
fn ttl_in_words(rules: &Rules) -> String {
    rules.durations.ttl.map_or(UNKNOWN_TIME.into(), in_words)
}

/// "24 hours", "7 days" or "90 seconds": the largest unit that is exact.
fn in_words(duration: Duration) -> String {
    const DAY: u128 = 86_400_000;
    let millis = duration.as_millis();
    let units = [(DAY, "day"), (3_600_000, "hour"), (60_000, "minute"), (1000, "second")];
    let exact = units
        .into_iter()
        .find(|(unit, _)| millis.is_multiple_of(*unit) && (millis, *unit) != (DAY, DAY));
    let (unit, name) = exact.unwrap_or((1, "millisecond"));
    let count = millis / unit;
    format!("{count} {name}{}", if count == 1 { "" } else { "s" })
}
