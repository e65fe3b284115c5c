//! Holds what an order's tabs saw against the bank's books and the shop's own.

use std::collections::{HashMap, HashSet};

use super::{
    Commit, RANDOM_BITS,
    bank::{Account, Bank, Standing},
    customers::{Choice, Reply, Visit},
    shop::{DECLINED, SOLD, State, Verb, WAITING},
};
use crate::{
    audit::{Report, those_that_hold},
    stores::Kind,
};

/// All that is known of one order.
struct Order<'a> {
    visits: &'a [Visit],
    account: Account,
    /// How many transactions have committed under each prefix. `None` if the store has none.
    commits: Option<&'a HashMap<i64, usize>>,
}

pub fn audit(kind: Kind, orders: &[Vec<Visit>], bank: &Bank, committed: &HashSet<i64>) -> Report {
    let (mut report, mut commits) = (Report::default(), HashMap::new());
    for mark in committed {
        *commits.entry(mark >> RANDOM_BITS).or_default() += 1;
    }
    for visits in orders {
        let account = bank.account(visits[0].plan.tab.order);
        let order = Order { visits, account, commits: kind.is_sql().then_some(&commits) };
        order.count(&mut report);
        let of_tabs = visits.iter().flat_map(|visit| order.broken_for_tab(visit));
        for promise in order.broken_promises().into_iter().chain(of_tabs) {
            report.violations.push((promise, format!("{visits:?} {:?}", order.account)));
        }
    }
    report
}

fn is_sold(visit: &Visit) -> bool {
    visit.replies.last() == Some(&Reply::Answer(SOLD))
}

impl Order<'_> {
    fn count(&self, report: &mut Report) {
        report.count("checkouts: orders".into(), 1_u32);
        for payment in &self.account.payments {
            report.count(format!("checkouts: payments {:?}", payment.standing), 1_u32);
        }
        for visit in self.visits {
            let has_waited = visit.replies.contains(&Reply::Answer(WAITING));
            report.count("checkouts: tabs".into(), 1_u32);
            let was_hurried = visit.statuses.iter().any(|(verb, _)| *verb == Verb::Hurry);
            report.count("checkouts: tabs hurried".into(), was_hurried);
            report.count(
                "checkouts: tabs refused".into(),
                visit.replies.contains(&Reply::SubjectTaken),
            );
            report.count(format!("checkouts: customer {:?}", visit.plan.choice), has_waited);
            report.count(format!("checkouts: webhook {:?}", visit.plan.webhook), has_waited);
        }
    }

    fn broken_promises(&self) -> Vec<&'static str> {
        let is_stopped = self.statuses().any(|(_, state, _)| state == State::Stopped);
        let sold = self.visits.iter().find(|visit| is_sold(visit));
        // The last thing that the test did was to cancel the order.
        let finished = match self.visits[0].statuses.last() {
            Some((_, Some((State::Finished, id)))) => Some(id),
            _ => None,
        };
        those_that_hold([
            (self.visits.iter().filter(|it| is_sold(it)).count() > 1, "an order was sold twice"),
            (self.account.has_overlapped, "two sagas held one subject"),
            (is_stopped, "a checkout was parked"),
            (finished != sold.map(|it| &it.id), "a subject's status did not agree with its sale"),
        ])
    }

    fn statuses(&self) -> impl Iterator<Item = (Verb, State, &String)> {
        let statuses = self.visits.iter().flat_map(|visit| &visit.statuses);
        statuses.filter_map(|(verb, status)| status.as_ref().map(|(state, id)| (*verb, *state, id)))
    }

    fn broken_for_tab(&self, visit: &Visit) -> Vec<&'static str> {
        let (Visit { plan, replies, .. }, is_sold) = (visit, is_sold(visit));
        let payments = self.account.payments.iter().filter(|it| it.tab == plan.tab);
        let standings: Vec<_> = payments.map(|it| it.standing).collect();
        let is_balanced = match standings[..] {
            [Standing::Approved] => is_sold,
            [] | [Standing::Declined | Standing::Voided | Standing::Refunded] => !is_sold,
            _ => false,
        };
        let is_as_committed = self.commits.is_none_or(|commits| {
            let count = |step: Commit| commits.get(&step.prefix(plan.tab)).copied().unwrap_or(0);
            match [Commit::Reserve, Commit::Sell, Commit::Release].map(count) {
                [1, 1, 0] => is_sold,
                // A cancel may come between the last step and the end.
                [0, 0, 0] | [1, 0 | 1, 1] => !is_sold,
                _ => false,
            }
        });
        let is_final =
            |reply: &&Reply| matches!(reply, Reply::Answer(SOLD | DECLINED) | Reply::Undone);
        let is_cancelled = self.statuses().any(|(verb, state, id)| {
            matches!((verb, state), (Verb::Cancel, State::Undoing | State::Undone))
                && *id == visit.id
        });
        // A cancel that is sent again may reach the order's next saga.
        let may_be_cancelled = (self.visits.iter())
            .any(|it| matches!(it.plan.choice, Choice::Cancels | Choice::ApprovesAndCancels));
        let must_sell = plan.choice == Choice::Approves && !may_be_cancelled;
        let has_waited = replies.contains(&Reply::Answer(WAITING));
        those_that_hold([
            (visit.stuck.is_some() || replies.contains(&Reply::Stuck), "a checkout was stuck"),
            (
                replies.iter().any(|it| matches!(it, Reply::Unexpected(_))),
                "a status was unexpected",
            ),
            (!is_balanced, "the bank's books did not balance against a checkout"),
            (!is_as_committed, "a checkout's writes did not agree with its ending"),
            (is_sold && !visit.has_approved, "an order was sold without an approval"),
            (is_sold && is_cancelled, "a checkout finished after it was cancelled"),
            (must_sell && has_waited && !is_sold, "an approval within the limit was lost"),
            (
                replies.iter().filter(is_final).any(|it| Some(it) != replies.last()),
                "a tab was told of another ending",
            ),
            (
                !standings.is_empty() && replies.last().filter(is_final).is_none(),
                "a checkout had no ending",
            ),
        ])
    }
}
