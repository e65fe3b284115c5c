//! Keys that share a subject, and cancels.

use super::{Judge, Promise, require};
use crate::{
    engine::simulation::{
        Time,
        history::Request,
        ledger::{Ledger, Step},
        operator::Choice,
        plan::NEVER,
    },
    record::{stage::Stage, status::Phase},
};

impl Judge<'_> {
    fn rival(&self) -> Option<&Ledger> {
        let mut others = self.plan.stepped_keys().filter(|key| *key != self.key);
        others.next().map(|key| &self.history.ledgers[key])
    }

    /// A step has an effect only once all that the other key has begun has been undone.
    pub(super) fn holds_the_subject(&self, step: &Step) -> Result<(), Promise> {
        let rival =
            self.rival().and_then(|rival| rival.saves.iter().rfind(|it| it.at < step.started));
        let is_freed_now = self.rival().is_some_and(|rival| {
            rival.saves.iter().any(|it| it.at == step.started && !it.holds_subject())
        });
        let is_taken_now = || self.ledger.saves.iter().any(|it| it.at == step.started);
        require(
            Promise::OneHoldsASubject,
            rival.is_none_or(|it| !it.holds_subject()) || is_freed_now && is_taken_now(),
        )
    }

    /// Whether the other key held the subject at some time during the request.
    pub(super) fn may_find_subject_taken(&self, request: &Request) -> bool {
        self.rival().is_some_and(|rival| {
            let before = rival.saves.iter().rfind(|it| it.at < request.sent);
            let during =
                rival.saves.iter().filter(|it| (request.sent..=request.ended).contains(&it.at));
            before.into_iter().chain(during).any(|it| it.holds_subject())
        })
    }

    /// When a cancel was first known to be accepted. If the try that it met asks for a person, that
    /// person decides instead.
    pub(super) fn cancelled_at(&self) -> Time {
        let is_left_to_a_person = |began: Time| {
            let is_parked = |stage, phase| (stage, phase) == (Stage::Parked, Phase::Forward);
            self.ledger.saves.iter().any(|it| it.at >= began && is_parked(it.stage, it.phase))
        };
        let accepted = self.mends(Choice::Cancel).filter(|it| it.is_done == Some(true));
        accepted
            .filter(|it| !is_left_to_a_person(it.began))
            .map(|it| it.ended)
            .min()
            .unwrap_or(NEVER)
    }

    /// An owner learns of a request to undo with its next write. So it may still make the one call that
    /// it has come to, and that is then undone.
    pub(super) fn was_under_way(&self, step: &Step, asked: Time) -> bool {
        let owner = |at| self.ledger.saved_at(at).filter(|it| it.has_owner).map(|it| it.tries);
        let goes_forward = |it: &&Step| self.history.runs[it.run].method != Phase::Undoing;
        let mut since = self.effects().filter(goes_forward).filter(|it| it.started > asked);
        step.provider_key.is_some()
            && owner(asked).is_some()
            && owner(asked) == owner(step.started - 1)
            && since.all(|it| (it.run, it.name) == (step.run, step.name))
            && !self.ledger.checkpoints.iter().any(|(_, at)| asked < *at && *at < step.started)
    }
}
