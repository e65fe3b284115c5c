//! Finds operations, for the pages and for the API.

use axum::{
    extract::{FromRequestParts, Path},
    http::{Method, request::Parts},
};
use idem_runtime::{
    Idempotency, Inspection, Operation, Scope, Unfinished,
    operations::{Ending, Event, Filter, History, Intervention, Seen, Stage},
    store::RecordId,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{access::Access, problem::Problem};

/// The id in a request's path.
pub(crate) struct Id(pub(crate) RecordId);

impl<S: Send + Sync> FromRequestParts<S> for Id {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        /// The app's own prefix may have parameters too, so this has a name that it would not use.
        #[derive(Deserialize)]
        struct Parameters {
            idem_id: String,
        }
        let Path(Parameters { idem_id }) = Path::from_request_parts(parts, state).await?;
        let malformed = |_| Problem::not_found("An operation's id is 32 hexadecimal digits.");
        idem_id.parse().map(Self).map_err(malformed)
    }
}

pub(crate) enum Found {
    Unfinished(Box<Unfinished>),
    /// With its key, until that expires.
    Ended(Box<History>, Option<Inspection>),
    /// It has begun no step, or its history is gone.
    Key(Inspection),
}

impl Found {
    /// The values of the saga and its steps are taken out here, unless the operator may see them.
    pub(crate) async fn load(
        idempotency: &Idempotency,
        access: &Access,
        id: RecordId,
    ) -> Result<Self, Problem> {
        let operation = Operation::with_id(id);
        let examined = idempotency.examine(&operation).await;
        if let Ok(Some(mut unfinished)) = examined {
            if !access.sees_values {
                unfinished.value = None;
                unfinished.steps.iter_mut().for_each(|step| step.json = None);
            }
            return Ok(Self::Unfinished(Box::new(unfinished)));
        }
        match (
            idempotency.inspect(&operation).await?,
            examined,
            idempotency.history(&operation).await,
        ) {
            (Some(key), ..) if key.state == idem_runtime::KeyState::Sealed => Ok(Self::Key(key)),
            (_, Err(refusal), _) | (None, _, Err(refusal)) => Err(refusal.into()),
            (key, _, Ok(Some(history))) if key.as_ref().is_none_or(|it| it.ending.is_some()) => {
                Ok(Self::Ended(Box::new(history), key))
            }
            (Some(key), ..) => Ok(Self::Key(key)),
            (None, ..) => Err(Problem::not_found(
                "The store has no record with this id. It may have expired.",
            )),
        }
    }

    /// The same, unless `seen` names an operation that its key had earlier.
    pub(crate) async fn load_as_seen(
        idempotency: &Idempotency,
        access: &Access,
        id: RecordId,
        seen: Option<&str>,
    ) -> Result<Self, Problem> {
        let found = Self::load(idempotency, access, id).await;
        let seen = seen.and_then(|it| it.parse().ok()).filter(|it: &Seen| it.id() == id);
        let Some(seen) = seen else { return found };
        match (idempotency.history(&seen.into()).await?, &found) {
            (Some(it), Ok(Self::Ended(latest, _))) if it.summary.seen == latest.summary.seen => {
                found
            }
            (Some(earlier), _) => Ok(Self::Ended(Box::new(earlier), None)),
            (None, _) => found,
        }
    }

    pub(crate) fn interventions(&self) -> Vec<&Intervention> {
        match self {
            Self::Unfinished(unfinished) => unfinished.interventions.iter().collect(),
            Self::Ended(history, _) => (history.events.iter())
                .filter_map(|event| match event {
                    Event::Intervention(it) => Some(it),
                    _ => None,
                })
                .collect(),
            Self::Key(key) => key.interventions.iter().collect(),
        }
    }
}

/// The list's query. A form sends an empty text for what is not set.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Search {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) q: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) route: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) stage: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) group: String,
    pub(crate) limit: Option<usize>,
    pub(crate) after: Option<String>,
}

impl Search {
    pub(crate) fn filter(&self) -> Result<Filter, Problem> {
        let damaged = || Problem::invalid("The link to this page is damaged. Start again.");
        let mut filter = Filter::default();
        if !self.q.trim().is_empty() {
            filter = filter.label(&self.q);
        }
        if !self.route.trim().is_empty() {
            filter = filter.route(&self.route);
        }
        let stage = self.stage.trim().to_ascii_lowercase();
        let at_stage = Stage::ALL.iter().chain([&Stage::Ended]).find(|it| it.as_str() == stage);
        filter = match (at_stage, Ending::ALL.iter().find(|it| it.as_str() == stage)) {
            (Some(stage), _) => filter.stage(*stage),
            (_, Some(ending)) => filter.ending(*ending),
            _ if stage == "any" => filter.including_ended(),
            _ if stage.is_empty() => filter,
            _ => {
                return Err(Problem::invalid(
                    "A stage is parked, undoing, continuing, forward, waiting, ended, finished, undone, \
                 closed or any.",
                ));
            }
        };
        if !self.group.is_empty() {
            filter = filter.group(self.group.parse().map_err(|_| damaged())?);
        }
        if let Some(limit) = self.limit {
            filter = filter.limit(limit);
        }
        if let Some(after) = self.after.as_ref().filter(|after| !after.is_empty()) {
            filter = filter.after(after.parse().map_err(|_| damaged())?);
        }
        Ok(filter)
    }

    /// The same list, from its start.
    pub(crate) fn whole(&self) -> Self {
        Self { limit: None, after: None, ..self.clone() }
    }

    pub(crate) fn is_narrowed(&self) -> bool {
        [&self.q, &self.route, &self.stage, &self.group].iter().any(|text| !text.trim().is_empty())
    }
}

/// One use of a key, as its client would describe it. It is posted, to keep the key out of logs.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct KeyUse {
    pub(crate) scope: String,
    pub(crate) caller: String,
    /// A method and a path, or `once` and a name.
    pub(crate) route: String,
    pub(crate) key: String,
}

impl KeyUse {
    pub(crate) const SCOPES: [&str; 4] = ["user", "tenant", "custom", "global"];

    pub(crate) async fn find(&self, idempotency: &Idempotency) -> Result<RecordId, Problem> {
        for caller in readings(&self.caller) {
            for key in readings(&self.key) {
                let operation = self.operation(&caller, &key)?;
                // A text such as `null` is a key, although the value that it spells is none.
                let id = match idempotency.record_id(&operation) {
                    Err(_) if !(caller.is_string() && key.is_string()) => continue,
                    id => id?,
                };
                if exists(idempotency, &operation).await? {
                    return Ok(id);
                }
            }
        }
        Err(Problem::not_found(
            "The store has no record of that key. Check the caller and the path. The key may also \
             have expired, or never have arrived.",
        ))
    }

    fn operation(&self, caller: &Value, key: &Value) -> Result<Operation, Problem> {
        let scope = match self.scope.as_str() {
            "user" => Scope::user(caller),
            "tenant" => Scope::tenant(caller),
            "custom" => Scope::custom(caller),
            "global" => Scope::global(),
            _ => return Err(Problem::invalid("A scope is user, tenant, custom or global.")),
        };
        let malformed = || {
            Problem::invalid("Give a method and a path, as in POST /orders, or once and a name.")
        };
        match self.route.trim().split_once(' ').ok_or_else(malformed)? {
            ("once", name) => Ok(Operation::once(scope, name, key)),
            (method, path) => {
                let method: Method =
                    method.to_ascii_uppercase().parse().map_err(|_| malformed())?;
                Ok(Operation::request(scope, method, path.trim(), key))
            }
        }
    }
}

/// Whether the store has the key, or the history of its last operation.
pub(crate) async fn exists(
    idempotency: &Idempotency,
    operation: &Operation,
) -> Result<bool, Problem> {
    Ok(idempotency.inspect(operation).await?.is_some()
        || idempotency.history(operation).await?.is_some())
}

/// `42` and `"42"` are different ids, and an operator cannot know which one the app uses.
fn readings(text: &str) -> Vec<Value> {
    std::iter::once(text.trim().into()).chain(serde_json::from_str(text).ok()).collect()
}
