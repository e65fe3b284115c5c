//! The verbs, as the pages and the API both carry them out.

use axum::{
    extract::{FromRequestParts, Path},
    http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE, request::Parts},
};
use idem_runtime::{
    Idempotency,
    operations::{RecordedStep, Seen, Stage, Summary},
    store::RecordId,
};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{access::Access, guard::Visit, problem::Problem};

pub(crate) const JSON: &str = "application/json";

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Verb {
    Resume,
    Undo,
    Resolve,
    Withdraw,
    Close,
}

impl Verb {
    const ALL: [Self; 5] = [Self::Resume, Self::Resolve, Self::Withdraw, Self::Undo, Self::Close];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Resume => "resume",
            Self::Undo => "undo",
            Self::Resolve => "resolve",
            Self::Withdraw => "withdraw",
            Self::Close => "close",
        }
    }

    pub(crate) fn for_many(self) -> Result<Self, Problem> {
        let is_for_many = matches!(self, Self::Resume | Self::Undo);
        is_for_many
            .then_some(self)
            .ok_or_else(|| Problem::not_found("The verbs for many are resume and undo."))
    }

    /// The verbs that apply to an operation with these steps.
    pub(crate) fn offered(operation: &Summary, steps: &[RecordedStep]) -> Vec<Self> {
        let applies = |verb: &Self| match verb {
            _ if operation.stage == Stage::Ended => false,
            Self::Undo => {
                operation.has_saga
                    && operation.resumes_as != Stage::Undoing
                    && !operation.is_undo_requested
            }
            Self::Withdraw => steps.iter().any(|step| step.is_resolved),
            Self::Resume | Self::Resolve | Self::Close => true,
        };
        Self::ALL.into_iter().filter(applies).collect()
    }
}

/// Only an operator who may act gets the verb of their request's path.
impl<S: Send + Sync> FromRequestParts<S> for Verb {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        #[derive(Deserialize)]
        struct Parameters {
            idem_verb: String,
        }
        let Visit { access, .. } = parts.extensions.get().ok_or_else(Problem::not_signed_in)?;
        access.check_acts()?;
        let Path(Parameters { idem_verb }) = Path::from_request_parts(parts, state).await?;
        let verb = Self::ALL.into_iter().find(|verb| verb.name() == idem_verb);
        verb.ok_or_else(|| {
            Problem::not_found("The verbs are resume, undo, resolve, withdraw and close.")
        })
    }
}

/// A verb's arguments, as they were typed. Each verb reads only its own.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Arguments {
    pub(crate) seen: String,
    pub(crate) reason: String,
    pub(crate) step: String,
    /// JSON, which is passed on as text so that no number is rounded.
    pub(crate) value: String,
    pub(crate) status: String,
    pub(crate) content_type: String,
    pub(crate) body: String,
}

impl Arguments {
    pub(crate) async fn carry_out(
        &self,
        idempotency: &Idempotency,
        access: &Access,
        id: RecordId,
        verb: Verb,
    ) -> Result<(), Problem> {
        let seen = self.seen.parse().ok().filter(|seen: &Seen| seen.id() == id);
        let seen = seen.ok_or_else(|| {
            Problem::invalid("Send `seen` as it came with this operation, when you looked at it.")
        })?;
        let operator = idempotency.operator(&access.name, &self.reason);
        Ok(match verb {
            Verb::Resume => operator.resume(seen).await,
            Verb::Undo => operator.undo(seen).await,
            Verb::Resolve => operator.resolve(seen, &self.step, json("value", &self.value)?).await,
            Verb::Withdraw => operator.withdraw(seen, &self.step).await,
            Verb::Close => operator.close(seen, self.response()?).await,
        }?)
    }

    fn response(&self) -> Result<Response<String>, Problem> {
        let mut response = Response::new(self.body.clone());
        let status = self.status.trim().parse().ok();
        *response.status_mut() = status
            .filter(|status: &StatusCode| (200..600).contains(&status.as_u16()))
            .ok_or_else(|| Problem::invalid("Give a status from 200 to 599."))?;
        if !self.body.is_empty() {
            let content_type = Some(self.content_type.trim()).filter(|it| !it.is_empty());
            let content_type = HeaderValue::from_str(content_type.unwrap_or(JSON))
                .map_err(|_| Problem::invalid("The content type is not valid in a header."))?;
            if content_type == JSON {
                json("body", &self.body)?;
            }
            response.headers_mut().insert(CONTENT_TYPE, content_type);
        }
        Ok(response)
    }
}

fn json<'a>(field: &str, text: &'a str) -> Result<&'a RawValue, Problem> {
    serde_json::from_str(text).map_err(|error| {
        Problem::invalid(format!(
            "The {field} is not JSON: {error}. A text needs its quotes, as in \"ch_1\"."
        ))
    })
}
