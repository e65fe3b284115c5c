//! Groups the operations that are stuck by their cause.

use std::{cmp::Reverse, collections::HashMap, fmt, str::FromStr};

use super::{ParseError, Summary};
use crate::{
    engine::{
        Engine,
        operations::{state::OperationState, verbs::has_stale_call},
    },
    record::{lists::hash, stage::Stage, status::Phase},
    refusal::Refusal,
    store::operations::Among,
    web::idempotency::Idempotency,
};

/// Grouping reads no more operations than this, however many there are.
const MOST_READ: usize = 10_000;
const PAGE_SIZE: usize = 1000;

/// What is stuck, from [`Idempotency::groups`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Groups {
    /// The groups, with the most parked operations first, and then the largest.
    pub groups: Vec<Group>,
    /// It is false if over 10,000 operations are unfinished and not waiting. Only so many were
    /// read, with the parked ones first.
    pub is_complete: bool,
}

/// Operations of one route whose last tries have failed at one step, in the same way.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// For [`Filter::group`](super::Filter::group).
    pub id: GroupId,
    /// One of them, which has the route, the step and the failure. The messages of the others differ
    /// from its own only in words that have a digit, such as an order's number.
    pub example: Summary,
    /// How many there are.
    pub count: u64,
    /// How many of them are parked.
    pub parked: u64,
    /// How many of them [have a stale call](Summary::has_stale_call).
    pub stale_calls: u64,
}

/// Names a [`Group`]. It prints as text that parses again, so it can travel in a URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GroupId(u64);

impl GroupId {
    /// `None` unless the operation is parked, or a try of its present phase has failed.
    pub(super) fn of(state: &OperationState) -> Option<Self> {
        let (status, failure) = (&state.status, state.status.failure.as_ref());
        // Going forward, the client's tries are not counted.
        let has_tried =
            status.phase == Phase::Forward || status.in_phase.tries > state.is_leased().into();
        let is_stuck = match status.stage() {
            Stage::Parked => true,
            Stage::Waiting | Stage::Ended => false,
            _ => failure.is_some() && has_tried,
        };
        is_stuck.then(|| {
            let step = failure.and_then(|it| it.step.as_deref()).unwrap_or_default();
            let code = failure.and_then(|it| it.status).unwrap_or_default().to_string();
            let message = failure.and_then(|it| it.message.as_deref()).unwrap_or_default();
            Self(hash(&[&status.route, &without_ids(step), &code, &without_ids(message)]))
        })
    }
}

fn without_ids(text: &str) -> String {
    let words = text.split(|it: char| !it.is_alphanumeric() && !matches!(it, '_' | '-'));
    words
        .filter(|word| !word.contains(|it: char| it.is_ascii_digit()))
        .collect::<Vec<_>>()
        .join(" ")
}

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for GroupId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        u64::from_str_radix(text.trim(), 16).map(Self).or(Err(ParseError))
    }
}

impl Idempotency {
    /// Groups the operations that are parked or failing by their route, their step and their failure.
    pub async fn groups(&self) -> Result<Groups, Refusal> {
        self.upgrade_earlier_releases().await?;
        let routes = self.routes().await?;
        let (mut by_id, mut unread, mut is_complete) = (HashMap::new(), MOST_READ, true);
        for stage in Stage::ALL.iter().filter(|it| **it != Stage::Waiting) {
            let list = |route: &String| Among::List(self.engine.list(route, stage.as_str()));
            let (lists, mut after) = (Vec::from_iter(routes.iter().map(list)), None);
            while is_complete {
                // One more than may be read shows whether there are more.
                let limit = PAGE_SIZE.min(unread + 1);
                let mut page = self.find_in_order(&lists, after, limit).await?;
                let is_last = page.len() < limit;
                is_complete = page.len() <= unread;
                page.truncate(unread);
                (unread, after) = (unread - page.len(), page.last().map(|it| it.position));
                let open = |stored| OperationState::listed(&self.engine, stored).ok();
                page.into_iter().filter_map(open).for_each(|it| add(&mut by_id, &self.engine, &it));
                if is_last {
                    break;
                }
            }
        }
        let mut groups: Vec<_> = by_id.into_values().collect();
        groups.sort_by_key(|it| (Reverse((it.parked, it.count)), it.id.0));
        Ok(Groups { groups, is_complete })
    }
}

/// Counts an operation in its group, if it has one.
fn add(groups: &mut HashMap<GroupId, Group>, engine: &Engine, state: &OperationState) {
    let Some(id) = GroupId::of(state) else { return };
    let group = groups.entry(id).or_insert_with(|| Group {
        id,
        example: Summary::of(engine, state),
        count: 0,
        parked: 0,
        stale_calls: 0,
    });
    group.count += 1;
    group.parked += u64::from(state.status.stage() == Stage::Parked);
    group.stale_calls += u64::from(has_stale_call(state));
}
