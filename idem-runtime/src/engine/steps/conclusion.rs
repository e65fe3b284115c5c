//! What a response means for its operation. Nothing here does I/O.

use http::StatusCode;

use crate::record::status::Phase;

/// What an output says beyond whether `keep` would store it.
#[derive(Clone, Debug)]
pub(crate) struct Remarks {
    pub(crate) status: StatusCode,
    /// It leaves the rest of the work to the recovery function.
    pub(crate) continues: bool,
    /// It is a 4xx that tells the client to send the same request again.
    pub(crate) asks_for_retry: bool,
    /// The app's own words for a failure.
    pub(crate) message: Option<String>,
}

impl Remarks {
    pub(crate) fn of(status: StatusCode) -> Self {
        let asks_for_retry = matches!(status.as_u16(), 408 | 425 | 429);
        Self { status, continues: false, asks_for_retry, message: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Conclusion {
    /// The operation ends, and its key gets its response for good.
    Finish,
    /// The response is stored, and the operation goes on in this phase without its client.
    GoOn(Phase),
    /// Only the client's retry may take the operation forward.
    AwaitClient,
    /// A retry or a recovery tries again.
    Fail,
}

/// One run of a handler, a recovery function or an undo function.
#[derive(Clone, Copy)]
pub(super) struct Try {
    pub(super) phase: Phase,
    /// A step has had an effect, or may have.
    pub(super) has_effects: bool,
    pub(super) has_undo: bool,
    /// A client sent it, and gets its response.
    pub(super) has_client: bool,
    /// `keep` would store its response.
    pub(super) is_kept: bool,
}

impl Try {
    pub(super) fn conclusion(self, remarks: &Remarks) -> Conclusion {
        let finished = |is_over| if is_over { Conclusion::Finish } else { Conclusion::Fail };
        let (is_refusal, is_failure) =
            (remarks.status.is_client_error(), remarks.status.as_u16() >= 500);
        match self.phase {
            Phase::Undoing => finished(!is_failure),
            Phase::Continuing => finished(!is_failure && !remarks.asks_for_retry),
            Phase::Forward if remarks.continues && !is_refusal && !is_failure => {
                Conclusion::GoOn(Phase::Continuing)
            }
            Phase::Forward if !is_refusal || !self.has_effects => finished(self.is_kept),
            Phase::Forward => match (remarks.asks_for_retry, self.has_client, self.has_undo) {
                (true, true, _) => Conclusion::AwaitClient,
                (true, false, _) => Conclusion::Fail,
                (false, _, true) => Conclusion::GoOn(Phase::Undoing),
                (false, _, false) => Conclusion::Finish,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Conclusion::*, *};

    const CLIENT: Try = Try {
        phase: Phase::Forward,
        has_effects: true,
        has_undo: true,
        has_client: true,
        is_kept: true,
    };
    const UNKEPT: Try = Try { is_kept: false, ..CLIENT };
    const UNDO: Conclusion = GoOn(Phase::Undoing);

    /// What follows a success, a final refusal, a request to retry and a failure.
    fn conclusions(of: Try, continues: bool) -> [Conclusion; 4] {
        [200, 402, 429, 500].map(|status| {
            let remarks = Remarks::of(StatusCode::from_u16(status).unwrap());
            of.conclusion(&Remarks { continues, ..remarks })
        })
    }

    #[test]
    fn a_refusal_after_an_effect_is_final_whatever_keep_says() {
        assert_eq!(conclusions(CLIENT, false), [Finish, UNDO, AwaitClient, Finish]);
        assert_eq!(conclusions(UNKEPT, false), [Fail, UNDO, AwaitClient, Fail]);
        let without_undo = Try { has_undo: false, ..UNKEPT };
        assert_eq!(conclusions(without_undo, false), [Fail, Finish, AwaitClient, Fail]);
    }

    #[test]
    fn before_any_effect_keep_alone_decides() {
        assert_eq!(conclusions(Try { has_effects: false, ..CLIENT }, false), [Finish; 4]);
        assert_eq!(conclusions(Try { has_effects: false, ..UNKEPT }, false), [Fail; 4]);
    }

    #[test]
    fn recovery_waits_for_no_client() {
        let recovery = Try { has_client: false, ..UNKEPT };
        assert_eq!(conclusions(recovery, false), [Fail, UNDO, Fail, Fail]);
    }

    #[test]
    fn only_a_success_continues() {
        assert_eq!(conclusions(UNKEPT, true), [GoOn(Phase::Continuing), UNDO, AwaitClient, Fail]);
    }

    #[test]
    fn after_the_response_only_the_status_decides() {
        for (before, continues) in [(CLIENT, false), (UNKEPT, true)] {
            let within = |phase| conclusions(Try { phase, ..before }, continues);
            assert_eq!(within(Phase::Continuing), [Finish, Finish, Fail, Fail]);
            assert_eq!(within(Phase::Undoing), [Finish, Finish, Finish, Fail]);
        }
    }
}
