//! What follows from how a try has returned. Nothing here does I/O.
//!
//! One rule holds throughout: no operation ends on a step that has no value.

use http::StatusCode;

use super::{saga::Remedy, sagas::Returned};
use crate::{engine::policy::KeepRule, record::status::Phase};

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Conclusion {
    /// The operation ends, and its key gets its answer for good.
    End,
    /// The answer is stored, and the operation goes on in this phase without its client.
    GoOn(Phase),
    /// The client is told of a success. That is not stored, and the operation stays unfinished.
    Promise,
    /// The operation waits for its next check.
    Wait,
    /// The operation stays unfinished.
    Fail,
    /// The operation waits for a person.
    Park,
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
    ) -> Conclusion {
        // A caller such as a webhook's sender takes a 4xx for a failure, and comes back.
        let is_final = info.is_refusal() && self.has_begun && keep != KeepRule::Only2xx;
        match self.gap {
            Some(Gap::InDoubt) if is_final => Conclusion::GoOn(Phase::Undoing),
            _ if is_final && self.has_crashed => Conclusion::GoOn(Phase::Undoing),
            _ if is_final => Conclusion::End,
            Some(_) if info.is_success() && self.has_begun => Conclusion::Promise,
            Some(Gap::RolledBack) if info.is_refusal() && is_kept => Conclusion::End,
            None if is_kept && !(info.asks_for_retry && self.has_begun) => Conclusion::End,
            _ => Conclusion::Fail,
        }
    }

    pub(super) fn of_saga(self, returned: &Returned) -> Conclusion {
        match (returned, self.gap) {
            (Returned::Waiting { .. } | Returned::Done, _) if self.is_waiting => Conclusion::Wait,
            // Its own check has just said that this success has not happened.
            (Returned::Finished { .. }, _) if self.is_waiting => Conclusion::Fail,
            (Returned::Finished { has_then: true, .. }, None) => {
                Conclusion::GoOn(Phase::Continuing)
            }
            (Returned::Finished { .. } | Returned::Done, None) => Conclusion::End,
            (Returned::Finished { .. }, Some(_)) if self.has_client => Conclusion::Promise,
            // Only a person can tell the client that its success no longer holds.
            (Returned::Refused { .. }, _) if self.is_promised && !self.has_client => {
                Conclusion::Park
            }
            (Returned::Refused { .. }, _) if self.has_effects => Conclusion::GoOn(Phase::Undoing),
            (Returned::Refused { .. }, _) => Conclusion::End,
            (Returned::Failed(failure), _) if failure.remedy == Remedy::Park => Conclusion::Park,
            _ => Conclusion::Fail,
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::{Conclusion::*, *};
    use crate::engine::steps::saga::Failure;

    const WHOLE: Try = Try {
        has_begun: true,
        has_effects: true,
        gap: None,
        is_waiting: false,
        has_crashed: false,
        has_client: true,
        is_promised: false,
    };
    const IN_DOUBT: Try = Try { gap: Some(Gap::InDoubt), ..WHOLE };
    const ROLLED_BACK: Try = Try { gap: Some(Gap::RolledBack), ..WHOLE };
    const UNDO: Conclusion = GoOn(Phase::Undoing);
    const THEN: Conclusion = GoOn(Phase::Continuing);

    /// What follows a success, a final refusal, a request to retry and a failure.
    fn of_handler(of: Try, keep: KeepRule, is_kept: bool) -> [Conclusion; 4] {
        [200, 402, 429, 500].map(|status| {
            of.of_handler(&ResponseInfo::of(StatusCode::from_u16(status).unwrap()), keep, is_kept)
        })
    }

    /// What follows `Finished` without and with a `then`, `Refused`, `Ok(())` and a failure.
    fn of_saga(of: Try) -> [Conclusion; 5] {
        let finished = |has_then| Returned::Finished { answer: Bytes::new(), has_then };
        let refused = Returned::Refused { answer: Bytes::new() };
        [finished(false), finished(true), refused, Returned::Done, Returned::Failed("".into())]
            .map(|returned| of.of_saga(&returned))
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
        assert_eq!(of_handler(IN_DOUBT, KeepRule::All, true), [Promise, UNDO, Fail, Fail]);
        assert_eq!(of_handler(ROLLED_BACK, KeepRule::All, true), [Promise, End, Fail, Fail]);
        let first = Try { has_begun: false, ..ROLLED_BACK };
        assert_eq!(of_handler(first, KeepRule::All, true), [Fail, End, Fail, Fail]);
    }

    #[test]
    fn a_handlers_refusal_after_a_crash_leaves_a_doubt() {
        let crashed = Try { has_crashed: true, ..WHOLE };
        assert_eq!(of_handler(crashed, KeepRule::All, true), [End, UNDO, Fail, End]);
    }

    #[test]
    fn a_saga_ends_on_a_step_without_a_value_only_through_its_undo() {
        assert_eq!(of_saga(WHOLE), [End, THEN, UNDO, End, Fail]);
        for gap in [IN_DOUBT, ROLLED_BACK] {
            assert_eq!(of_saga(gap), [Promise, Promise, UNDO, Fail, Fail]);
            assert_eq!(of_saga(Try { has_client: false, ..gap }), [Fail, Fail, UNDO, Fail, Fail]);
        }
    }

    #[test]
    fn a_refusal_needs_no_undo_before_any_effect() {
        assert_eq!(of_saga(Try { has_effects: false, ..WHOLE })[2], End);
    }

    #[test]
    fn a_promise_is_taken_back_only_by_telling_the_client() {
        let promised = Try { is_promised: true, ..WHOLE };
        assert_eq!(of_saga(promised)[2], UNDO);
        assert_eq!(of_saga(Try { has_client: false, ..promised })[2], Park);
    }

    #[test]
    fn only_a_try_that_ends_on_a_wait_can_wait_and_it_can_still_refuse() {
        let (waits, waiting) =
            (Try { is_waiting: true, ..ROLLED_BACK }, Returned::Waiting { answer: Bytes::new() });
        assert_eq!([waits, ROLLED_BACK, WHOLE].map(|it| it.of_saga(&waiting)), [Wait, Fail, Fail]);
        assert_eq!(of_saga(waits), [Fail, Fail, UNDO, Wait, Fail]);
    }

    #[test]
    fn a_failure_can_ask_for_a_person() {
        assert_eq!(WHOLE.of_saga(&Returned::Failed(Failure::park("disputed"))), Park);
    }
}
