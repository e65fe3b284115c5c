//! What follows from how a try has returned. Nothing here does I/O.
//!
//! One rule holds throughout: no operation ends on a step that has no value.

use bytes::Bytes;
use http::StatusCode;

use super::{saga::Failure, sagas::Returned};
use crate::{
    engine::policy::KeepRule,
    record::{ending::Ending, status::Phase},
};

/// What an output says beyond whether `keep` would store it.
#[derive(Clone, Debug)]
pub(crate) struct ResponseInfo {
    pub(crate) status: StatusCode,
    /// It is a 4xx that tells the client to send the same request again.
    pub(crate) asks_for_retry: bool,
    /// The app's own words for a failure.
    pub(crate) message: Option<String>,
}

impl ResponseInfo {
    pub(crate) fn of(status: StatusCode) -> Self {
        let asks_for_retry = matches!(status.as_u16(), 408 | 425 | 429);
        Self { status, asks_for_retry, message: None }
    }

    pub(super) fn is_success(&self) -> bool {
        self.status.as_u16() < 400
    }

    /// Whether it tells the client that the same request will never succeed.
    pub(super) fn is_refusal(&self) -> bool {
        self.status.is_client_error() && !self.asks_for_retry
    }
}

/// A step that has no value when its try returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Gap {
    /// It has had no effect: a `commit` that has rolled back, or a `wait`.
    RolledBack,
    /// It is a call, which may have landed.
    InDoubt,
}

/// What follows a call of a saga's method, unless that has failed.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Conclusion {
    /// `run` has its answer, which is stored for every retry.
    Answer(Answer),
    /// `run` has finished while a step has no value. This answer is sent but not stored, and the operation
    /// stays unfinished.
    Promise(Bytes),
    /// The operation waits for its next check. Any answer is sent but not stored.
    Wait(Option<Bytes>),
    /// `then` or `undo` has succeeded.
    Done,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Answer {
    pub(super) json: Bytes,
    /// How the operation ends if nobody steps in.
    pub(super) ending: Ending,
    /// The phase that must come before that end, if any must.
    pub(super) next: Option<Phase>,
}

/// Why a call of a saga's method has failed.
#[derive(Debug, PartialEq)]
pub(super) enum Setback {
    Failed(Failure),
    /// It has returned `Ok` while a step had no value.
    Gap,
    /// Its code does not fit the operation, in the way that this sentence says.
    Strayed(String),
}

/// What follows the response of a handler that calls its steps itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HandlerConclusion {
    /// The operation ends, and the response is stored.
    End,
    /// The response is a refusal, and is stored. A call is in doubt, so the operation needs an undo.
    Undo,
    /// The response is a success. It is not stored, and the operation stays unfinished.
    Promise,
    /// The same for any other response.
    Fail,
}

/// What is known of an operation when a try returns.
#[derive(Clone, Copy)]
pub(super) struct Try {
    /// It has a saga or a step, or may have.
    pub(super) has_begun: bool,
    /// A step has had an effect, or may have.
    pub(super) has_effects: bool,
    pub(super) gap: Option<Gap>,
    /// Its last step is a `wait` that has said "not yet".
    pub(super) is_waiting: bool,
    /// A `wait` has started and has no value, whether its check has said "not yet" or has failed.
    pub(super) has_open_wait: bool,
    /// An earlier try has crashed, and no call has been recorded since.
    pub(super) has_crashed: bool,
    /// A client gets this try's answer.
    pub(super) has_client: bool,
    /// An earlier try has told its client of a success.
    pub(super) is_promised: bool,
}

impl Try {
    /// For a handler that calls its steps itself. `is_kept` says what `keep` makes of its response.
    pub(super) fn of_handler(
        self,
        info: &ResponseInfo,
        keep: KeepRule,
        is_kept: bool,
    ) -> HandlerConclusion {
        // A caller such as a webhook's sender takes a 4xx for a failure, and comes back.
        let is_final = info.is_refusal() && self.has_begun && keep != KeepRule::Only2xx;
        match self.gap {
            Some(Gap::InDoubt) if is_final => HandlerConclusion::Undo,
            _ if is_final && self.has_crashed => HandlerConclusion::Undo,
            _ if is_final => HandlerConclusion::End,
            Some(_) if info.is_success() && self.has_begun => HandlerConclusion::Promise,
            Some(Gap::RolledBack) if info.is_refusal() && is_kept => HandlerConclusion::End,
            None if is_kept && !(info.asks_for_retry && self.has_begun) => HandlerConclusion::End,
            _ => HandlerConclusion::Fail,
        }
    }

    pub(super) fn of_saga(self, returned: Returned) -> Result<Conclusion, Setback> {
        let answered = |json, ending, next| Ok(Conclusion::Answer(Answer { json, ending, next }));
        match returned {
            Returned::Finished { answer, has_then } => match self.gap {
                // Nothing has shown that what it waits for has happened.
                Some(_) if self.has_open_wait => Err(Setback::Gap),
                None => answered(answer, Ending::Finished, has_then.then_some(Phase::Continuing)),
                Some(_) if self.has_client => Ok(Conclusion::Promise(answer)),
                Some(_) => Err(Setback::Gap),
            },
            // Only a person can tell the client that its success no longer holds.
            Returned::Refused { .. } if self.is_promised && !self.has_client => {
                Err(Setback::Failed(Failure::park(
                    "The saga has refused, but its client was told of success before.",
                )))
            }
            Returned::Refused { answer } => {
                answered(answer, Ending::Undone, self.has_effects.then_some(Phase::Undoing))
            }
            Returned::Waiting { answer } if self.is_waiting => Ok(Conclusion::Wait(Some(answer))),
            Returned::Waiting { .. } => Err(Setback::Strayed(
                "The saga returned `Waiting`, but its last step was no `wait` that gave `None`."
                    .into(),
            )),
            Returned::Done if self.is_waiting => Ok(Conclusion::Wait(None)),
            Returned::Done if self.gap.is_some() => Err(Setback::Gap),
            Returned::Done => Ok(Conclusion::Done),
            Returned::Failed(failure) => Err(Setback::Failed(failure)),
            Returned::Unreadable(fault) => Err(Setback::Strayed(fault)),
        }
    }
}

impl Conclusion {
    /// What `Steps::start` gives its handler.
    pub(super) fn json(&self) -> Option<&Bytes> {
        match self {
            Self::Answer(Answer { json, .. }) | Self::Promise(json) => Some(json),
            Self::Wait(json) => json.as_ref(),
            Self::Done => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{HandlerConclusion::*, *};
    use crate::engine::steps::saga::Remedy;

    const WHOLE: Try = Try {
        has_begun: true,
        has_effects: true,
        gap: None,
        is_waiting: false,
        has_open_wait: false,
        has_crashed: false,
        has_client: true,
        is_promised: false,
    };
    const IN_DOUBT: Try = Try { gap: Some(Gap::InDoubt), ..WHOLE };
    const ROLLED_BACK: Try = Try { gap: Some(Gap::RolledBack), ..WHOLE };

    /// What follows a success, a final refusal, a request to retry and a failure.
    fn of_handler(of: Try, keep: KeepRule, is_kept: bool) -> [HandlerConclusion; 4] {
        [200, 402, 429, 500].map(|status| {
            of.of_handler(&ResponseInfo::of(StatusCode::from_u16(status).unwrap()), keep, is_kept)
        })
    }

    fn what_follows(of: Try, returned: Returned) -> &'static str {
        match of.of_saga(returned) {
            Ok(Conclusion::Answer(Answer { ending, next, .. })) => match (ending, next) {
                (Ending::Finished, None) => "finish",
                (Ending::Finished, Some(Phase::Continuing)) => "then",
                (Ending::Undone, None) => "refuse",
                (Ending::Undone, Some(Phase::Undoing)) => "undo",
                other => panic!("{other:?}"),
            },
            Ok(Conclusion::Promise(_)) => "promise",
            Ok(Conclusion::Wait(_)) => "wait",
            Ok(Conclusion::Done) => "done",
            Err(Setback::Failed(Failure { remedy: Remedy::Park, .. })) => "park",
            Err(_) => "fail",
        }
    }

    /// What follows `Finished` without and with a `then`, `Refused`, `Ok(())` and a failure.
    fn of_saga(of: Try) -> [&'static str; 5] {
        let finished = |has_then| Returned::Finished { answer: Bytes::new(), has_then };
        let refused = Returned::Refused { answer: Bytes::new() };
        [finished(false), finished(true), refused, Returned::Done, Returned::Failed("".into())]
            .map(|returned| what_follows(of, returned))
    }

    #[test]
    fn a_handlers_refusal_after_an_effect_is_final_unless_its_caller_takes_it_for_a_failure() {
        assert_eq!(of_handler(WHOLE, KeepRule::All, true), [End, End, Fail, End]);
        assert_eq!(of_handler(WHOLE, KeepRule::Success, false), [Fail, End, Fail, Fail]);
        assert_eq!(of_handler(WHOLE, KeepRule::Only2xx, false), [Fail; 4]);
    }

    #[test]
    fn before_any_effect_keep_alone_decides() {
        let nothing = Try { has_begun: false, ..WHOLE };
        assert_eq!(of_handler(nothing, KeepRule::All, true), [End; 4]);
        assert_eq!(of_handler(nothing, KeepRule::Success, false), [Fail; 4]);
    }

    #[test]
    fn a_handler_ends_on_a_step_without_a_value_only_by_refusing_after_a_rollback() {
        assert_eq!(of_handler(IN_DOUBT, KeepRule::All, true), [Promise, Undo, Fail, Fail]);
        assert_eq!(of_handler(ROLLED_BACK, KeepRule::All, true), [Promise, End, Fail, Fail]);
        let first = Try { has_begun: false, ..ROLLED_BACK };
        assert_eq!(of_handler(first, KeepRule::All, true), [Fail, End, Fail, Fail]);
    }

    #[test]
    fn a_handlers_refusal_after_a_crash_leaves_a_doubt() {
        let crashed = Try { has_crashed: true, ..WHOLE };
        assert_eq!(of_handler(crashed, KeepRule::All, true), [End, Undo, Fail, End]);
    }

    #[test]
    fn a_saga_ends_on_a_step_without_a_value_only_through_its_undo() {
        assert_eq!(of_saga(WHOLE), ["finish", "then", "undo", "done", "fail"]);
        for gap in [IN_DOUBT, ROLLED_BACK] {
            assert_eq!(of_saga(gap), ["promise", "promise", "undo", "fail", "fail"]);
            assert_eq!(
                of_saga(Try { has_client: false, ..gap }),
                ["fail", "fail", "undo", "fail", "fail"]
            );
        }
    }

    #[test]
    fn a_refusal_needs_no_undo_before_any_effect() {
        assert_eq!(of_saga(Try { has_effects: false, ..WHOLE })[2], "refuse");
    }

    #[test]
    fn a_promise_is_taken_back_only_by_telling_the_client() {
        let promised = Try { is_promised: true, ..WHOLE };
        assert_eq!(of_saga(promised)[2], "undo");
        assert_eq!(of_saga(Try { has_client: false, ..promised })[2], "park");
    }

    #[test]
    fn only_a_try_that_ends_on_a_wait_can_wait_and_it_can_still_refuse() {
        let (waits, waiting) = (
            Try { is_waiting: true, has_open_wait: true, ..ROLLED_BACK },
            Returned::Waiting { answer: Bytes::new() },
        );
        assert_eq!(
            [waits, ROLLED_BACK, WHOLE].map(|it| what_follows(it, waiting.clone())),
            ["wait", "fail", "fail"]
        );
        assert_eq!(of_saga(waits), ["fail", "fail", "undo", "wait", "fail"]);
    }

    #[test]
    fn no_success_is_promised_while_a_wait_is_open() {
        for gap in [IN_DOUBT, ROLLED_BACK] {
            assert_eq!(of_saga(Try { has_open_wait: true, ..gap })[0], "fail");
        }
    }

    #[test]
    fn a_failure_can_ask_for_a_person() {
        assert_eq!(what_follows(WHOLE, Returned::Failed(Failure::park("disputed"))), "park");
    }
}
