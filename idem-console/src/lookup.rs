//! Finds operations, for the pages and for the API.

use axum::{
    extract::{FromRequestParts, Path},
    http::{Method, request::Parts},
};
use idem_runtime::{
    Idempotency, Inspection, Operation, Scope, Unfinished,
    operations::{Filter, Intervention, Stage},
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
    /// It has ended, or has begun no step.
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
        match (idempotency.inspect(&operation).await?, examined) {
            (Some(key), Err(refusal)) if key.state != idem_runtime::KeyState::Sealed => {
                Err(refusal.into())
            }
            (Some(key), _) => Ok(Self::Key(key)),
            (None, _) => Err(Problem::not_found(
                "The store has no record with this id. It may have expired.",
            )),
        }
    }

    pub(crate) fn interventions(&self) -> &[Intervention] {
        match self {
            Self::Unfinished(unfinished) => &unfinished.interventions,
            Self::Key(key) => &key.interventions,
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
    pub(crate) limit: Option<usize>,
    pub(crate) after: Option<String>,
}

impl Search {
    pub(crate) fn filter(&self) -> Result<Filter, Problem> {
        let mut filter = Filter::default();
        if !self.q.trim().is_empty() {
            filter = filter.label(&self.q);
        }
        if !self.route.trim().is_empty() {
            filter = filter.route(&self.route);
        }
        if !self.stage.trim().is_empty() {
            let stage =
                Stage::ALL.iter().find(|it| it.as_str().eq_ignore_ascii_case(self.stage.trim()));
            let unknown = || Problem::invalid("A stage is parked, undoing, continuing or forward.");
            filter = filter.stage(*stage.ok_or_else(unknown)?);
        }
        if let Some(limit) = self.limit {
            filter = filter.limit(limit);
        }
        if let Some(after) = self.after.as_ref().filter(|after| !after.is_empty()) {
            let damaged = |_| Problem::invalid("The link to this page is damaged. Start again.");
            filter = filter.after(after.parse().map_err(damaged)?);
        }
        Ok(filter)
    }

    pub(crate) fn is_narrowed(&self) -> bool {
        [&self.q, &self.route, &self.stage].iter().any(|text| !text.trim().is_empty())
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
                if idempotency.inspect(&operation).await?.is_some() {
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

/// `42` and `"42"` are different ids, and an operator cannot know which one the app uses.
fn readings(text: &str) -> Vec<Value> {
    std::iter::once(text.trim().into()).chain(serde_json::from_str(text).ok()).collect()
}
