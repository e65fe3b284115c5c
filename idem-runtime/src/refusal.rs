//! Every reason not to run a handler, each declared once with its status, code and advice.

use std::time::Duration;

use http::StatusCode;

/// Why a request, or a call of [`once`](crate::Idempotency::once), got no answer from its handler.
///
/// Its `Display` text says what the caller should do. As a response it is an RFC 9457 problem; see
/// [`render_refusals`](crate::Idempotency::render_refusals) for another format.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// 400: the request has no key.
    #[error("{}", missing_key(*.header))]
    #[non_exhaustive]
    KeyMissing {
        /// The header that should carry it, unless the key is computed from the request.
        header: Option<&'static str>,
    },

    /// 400: the key breaks a rule.
    #[error(
        "The idempotency key is invalid: {reason}. Send one key of 1 to 255 printable ASCII \
         characters, such as a UUID."
    )]
    #[non_exhaustive]
    KeyInvalid {
        /// The rule that it breaks. This never quotes the key.
        reason: &'static str,
    },

    /// 400: the request's body broke off.
    #[error("The request's body could not be read. Send the request again with the same key.")]
    BodyUnreadable,

    /// 401: the scope's id is missing or empty.
    #[error("The request does not say who is calling. Authenticate, then send it again.")]
    ScopeMissing,

    /// 409: another copy is running.
    #[error("A request with this key is still running. Wait, then retry with the same key.")]
    InProgress,

    /// 409: another operation of the same [`Saga`](crate::Saga) holds this one's
    /// [subject](crate::Saga::subject). Nothing has happened, and the key can be sent again.
    #[error(
        "Another request has already begun or finished this work, so this one has done nothing. \
         Look up where that stands. If it is cancelled, this request can be sent again."
    )]
    SubjectTaken,

    /// 410: the handler ran, but its response was too large, too slow, broke off or was erased. For
    /// [`once`](crate::Idempotency::once), the value may also have changed its type.
    #[error(
        "A request with this key already ran and was answered with status {}{}, but the response \
         could not be stored. Do not send it again: look up its result instead.",
        .status.as_u16(),
        .location.as_ref().map(|at| format!(" and Location {at}")).unwrap_or_default()
    )]
    #[non_exhaustive]
    ResponseNotStored {
        /// The status of the original response.
        status: StatusCode,
        /// Its `Location` header.
        location: Option<String>,
    },

    /// 410: the [`Saga`](crate::Saga) was cancelled, or undone at a time limit or by an operator. For
    /// [`once`](crate::Idempotency::once), an operator may also have closed it as a failure.
    #[error("The work under this key was undone. Use a new key to do it anew.")]
    Undone,

    /// 409: [`forget`](crate::Idempotency::forget) was called on an operation that has begun its
    /// steps and not ended.
    #[error(
        "This operation has begun its steps, and forgetting it would repeat them. Settle it with \
         `Idempotency::operator`: resume, undo or close it."
    )]
    Unfinished,

    /// 413: the body is past axum's `DefaultBodyLimit`.
    #[error("The request's body is larger than this route accepts. Send a smaller one.")]
    BodyTooLarge,

    /// 422: the key is bound to a different request.
    #[error(
        "This key was already used for a different request. Repeat that request exactly, or use \
         a new key for a new one."
    )]
    KeyReused,

    /// 424: an earlier copy crashed, and `on_crash` is `"refuse"`.
    #[error(
        "A request with this key was interrupted, and may or may not have taken effect. Find out \
         which before you send it with a new key."
    )]
    OutcomeUnknown,

    /// 424: the operation began its steps and cannot go on by itself. It waits for a person.
    #[error(
        "A request with this key could not be finished, and may have taken effect in part. \
         Do not send it with a new key: it waits for the service's staff to settle it."
    )]
    Parked,

    /// 500: the database refused to commit the handler's writes. The log has its own words.
    #[error(
        "The database refused to commit the writes, because they break a constraint. Nothing was \
         saved, and the same request would fail again."
    )]
    WritesRejected,

    /// 500: the server's own set-up is wrong. Its log names the fix.
    #[error("The server's idempotency set-up is faulty. Its log names the fix.")]
    Misconfigured,

    /// 503: the store is down, is full or refuses writes, or the key's record cannot be read.
    #[error("The idempotency store is unavailable. Wait, then retry with the same key.")]
    StoreUnavailable,

    /// 503: the queue for the store is full or too slow, too many handlers run without a client,
    /// or too many outcomes wait for the store.
    #[error("The server has too much unfinished work. Wait, then retry with the same key.")]
    Overloaded,

    /// 503: a try of the [`Saga`](crate::Saga) has failed. It goes on by itself, or with a retry.
    #[error("The work under this key has not finished yet. Wait, then retry with the same key.")]
    #[non_exhaustive]
    TryAgain {
        /// The pause before its next try.
        after: Duration,
    },
}

fn missing_key(header: Option<&str>) -> String {
    match header {
        Some(header) => format!(
            "This request needs the {header} header. Send a unique value, such as a UUID, and \
             repeat it on every retry."
        ),
        None => "The value that identifies this request is missing or empty. Include it.".into(),
    }
}

impl Refusal {
    /// The HTTP status.
    pub fn status(&self) -> StatusCode {
        self.declaration().0
    }

    /// The stable name that clients match on, such as `idempotency_key_reused`.
    pub fn code(&self) -> &'static str {
        self.declaration().1
    }

    /// Whether the same request can succeed shortly. Such a response carries `Retry-After`.
    pub fn is_temporary(&self) -> bool {
        self.retry_after().is_some()
    }

    /// How long to wait before the same request, if this refusal is temporary.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::InProgress | Self::StoreUnavailable | Self::Overloaded => {
                Some(Duration::from_secs(1))
            }
            Self::TryAgain { after } => Some(*after),
            _ => None,
        }
    }

    fn declaration(&self) -> (StatusCode, &'static str) {
        use StatusCode as S;
        match self {
            Self::KeyMissing { .. } => (S::BAD_REQUEST, "idempotency_key_missing"),
            Self::KeyInvalid { .. } => (S::BAD_REQUEST, "idempotency_key_invalid"),
            Self::BodyUnreadable => (S::BAD_REQUEST, "idempotency_body_unreadable"),
            Self::ScopeMissing => (S::UNAUTHORIZED, "idempotency_scope_missing"),
            Self::InProgress => (S::CONFLICT, "idempotency_in_progress"),
            Self::SubjectTaken => (S::CONFLICT, "idempotency_subject_taken"),
            Self::ResponseNotStored { .. } => (S::GONE, "idempotency_response_not_stored"),
            Self::BodyTooLarge => (S::PAYLOAD_TOO_LARGE, "idempotency_body_too_large"),
            Self::KeyReused => (S::UNPROCESSABLE_ENTITY, "idempotency_key_reused"),
            Self::OutcomeUnknown => (S::FAILED_DEPENDENCY, "idempotency_outcome_unknown"),
            Self::Parked => (S::FAILED_DEPENDENCY, "idempotency_parked"),
            Self::Undone => (S::GONE, "idempotency_undone"),
            Self::Unfinished => (S::CONFLICT, "idempotency_unfinished"),
            Self::WritesRejected => (S::INTERNAL_SERVER_ERROR, "idempotency_writes_rejected"),
            Self::Misconfigured => (S::INTERNAL_SERVER_ERROR, "idempotency_misconfigured"),
            Self::StoreUnavailable => (S::SERVICE_UNAVAILABLE, "idempotency_store_unavailable"),
            Self::Overloaded => (S::SERVICE_UNAVAILABLE, "idempotency_overloaded"),
            Self::TryAgain { .. } => (S::SERVICE_UNAVAILABLE, "idempotency_try_again"),
        }
    }
}
