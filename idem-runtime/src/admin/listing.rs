//! Lists and searches operations, a page at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    mem::take,
    str::FromStr,
};

use futures_util::future::try_join_all;

use super::{
    filter::{Filter, possible_values},
    summary::{ParseError, Summary},
};
use crate::{
    engine::{Engine, calls::refusal, legacy, operations::state::OperationState},
    record::{ending::Ending, stage::Stage},
    refusal::Refusal,
    store::operations::{Among, OperationId, Position, Stored},
    web::idempotency::Idempotency,
};

pub(super) const MAX_PAGE_SIZE: usize = 500;
/// An operation that an earlier release holds has no position in the store. It counts as begun at this
/// time, which is before all others.
const HELD_AT: i64 = -(1 << 44);

/// Of an operation that was `found` more than once, the last copy counts.
fn first_in_order(found: impl Iterator<Item = Stored>, limit: usize) -> Vec<Stored> {
    let mut in_order = BTreeMap::new();
    in_order.extend(found.map(|it| (it.position, it)));
    in_order.into_values().take(limit).collect()
}

/// One page of operations, with the oldest first. An operation keeps its place whatever happens to it
/// or to the others, so the next page skips none.
///
/// During an upgrade, those that an earlier release still holds come first. A later page may have them again.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listed {
    /// The operations.
    pub operations: Vec<Summary>,
    /// Where the next page starts, unless this is the last.
    pub next: Option<Cursor>,
}

/// Where a page starts. It prints as text that parses again, so it can travel in a URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor(Position);

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Position { began_at, id } = self.0;
        write!(f, "{began_at}.{}.{}", id.key, id.number)
    }
}

impl FromStr for Cursor {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let [began_at, key, number] = text.trim().split('.').collect::<Vec<_>>()[..] else {
            return Err(ParseError);
        };
        match (began_at.parse::<i64>(), key.parse(), number.parse()) {
            // A store must be able to take these for a time and a number.
            (Ok(began_at), Ok(key), Ok(number @ ..0x8000_0000))
                if began_at.unsigned_abs() < 1 << 45 =>
            {
                Ok(Self(Position { began_at, id: OperationId { key, number } }))
            }
            _ => Err(ParseError),
        }
    }
}

/// A page that is being filled.
#[derive(Default)]
struct Page {
    operations: Vec<Summary>,
    /// The position of the last of them.
    last: Option<Cursor>,
}

impl Page {
    /// Adds those of `found` that the filter admits, up to its limit. Says whether one did not fit.
    fn fill(
        &mut self,
        engine: &Engine,
        filter: &Filter,
        found: impl Iterator<Item = (Position, OperationState)>,
    ) -> bool {
        for (position, state) in found.filter(|(_, state)| filter.admits(state)) {
            if self.operations.len() == filter.limit {
                return true;
            }
            self.operations.push(Summary::of(engine, &state));
            self.last = Some(Cursor(position));
        }
        false
    }
}

impl Idempotency {
    /// The routes that have had [`Steps`](crate::Steps), in order, as [`Filter::route`] takes them.
    pub async fn routes(&self) -> Result<Vec<String>, Refusal> {
        self.engine.index()?;
        self.calls().routes().await.map_err(|error| refusal("index", error))
    }

    /// One page of the namespace's operations, oldest first. Those that an instance of an earlier
    /// release still holds come before all others.
    ///
    /// ```
    /// # async fn example(idempotency: idem_runtime::Idempotency) -> Result<(), idem_runtime::Refusal> {
    /// use idem_runtime::operations::{Filter, Stage};
    ///
    /// let page = idempotency.list(&Filter::default().stage(Stage::Parked).label("order=1042")).await?;
    /// # Ok(()) }
    /// ```
    pub async fn list(&self, filter: &Filter) -> Result<Listed, Refusal> {
        let start = filter.after.map(|it| it.0);
        // These are read first, so that one which is moved meanwhile is not missed.
        let mut held = self.held_by_earlier_releases(start).await?;
        let held_ids: BTreeSet<_> = held.keys().map(|it| it.id).collect();
        let places = self.places_to_search(filter).await?;
        let mut after = start.filter(|it| it.began_at != HELD_AT);
        let (mut page, mut batch) = (Page::default(), filter.limit + 1);
        loop {
            let mut found = self.read_batch(filter, &places, after, batch).await?;
            let is_all = found.len() < batch;
            after = found.last().map(|it| it.position);
            found.retain(|it| !held_ids.contains(&it.position.id));
            // One that does not open is left to an instance that has its key.
            let open =
                |it: Stored| Some((it.position, OperationState::listed(&self.engine, it).ok()?));
            let opened = take(&mut held).into_iter().chain(found.into_iter().filter_map(open));
            let has_more = page.fill(&self.engine, filter, opened);
            if has_more || is_all {
                let next = if has_more { page.last } else { None };
                return Ok(Listed { operations: page.operations, next });
            }
            batch = MAX_PAGE_SIZE;
        }
    }

    /// The operations past `start` that an earlier release still holds, each placed at [`HELD_AT`].
    async fn held_by_earlier_releases(
        &self,
        start: Option<Position>,
    ) -> Result<BTreeMap<Position, OperationState>, Refusal> {
        let mut held = BTreeMap::new();
        if self.upgrade_earlier_releases().await? && start.is_none_or(|it| it.began_at == HELD_AT) {
            let placed = |it: OperationState| (Position { began_at: HELD_AT, id: it.id }, it);
            held.extend(Box::pin(legacy::held(self.calls())).await?.into_iter().map(placed));
            held.retain(|position, _| Some(*position) > start);
            // Its owner may have let one go since the first look.
            self.upgrade_earlier_releases().await?;
        }
        Ok(held)
    }

    /// Like [`find_in_order`](Self::find_in_order), but reads twice from the lists of several stages.
    ///
    /// The lists are read at different moments, so an operation that changes its stage can be in none
    /// of the replies. To slip past a second reading, it would have to change again.
    async fn read_batch(
        &self,
        filter: &Filter,
        places: &[Among],
        after: Option<Position>,
        limit: usize,
    ) -> Result<Vec<Stored>, Refusal> {
        let found = self.find_in_order(places, after, limit).await?;
        let is_by_tag = matches!(places.first(), Some(Among::Tag(_)));
        if is_by_tag || filter.standing.lists().nth(1).is_none() {
            return Ok(found);
        }
        let again = self.find_in_order(places, after, limit).await?;
        Ok(first_in_order(found.into_iter().chain(again), limit))
    }

    /// The lists or the tags that have every operation which the filter admits.
    async fn places_to_search(&self, filter: &Filter) -> Result<Vec<Among>, Refusal> {
        if let Some(text) = &filter.label {
            let tags = possible_values(text).into_iter().flat_map(|it| self.engine.tags_for(it));
            let tags: Vec<_> = tags.map(Among::Tag).collect();
            // Most operations have ended, so a common label is no way to those that have not.
            let wants_ended = Ending::ALL.iter().any(|it| filter.standing.has_ended(*it));
            if wants_ended
                || self.find_in_order(&tags, None, MAX_PAGE_SIZE).await?.len() < MAX_PAGE_SIZE
            {
                return Ok(tags);
            }
        }
        let routes = self.routes().await?;
        let lists = routes.iter().filter(|route| filter.has_route(route)).flat_map(|route| {
            // Very many may be waiting, and none of those is in a group.
            let may_have = |name: &&str| filter.group.is_none() || *name != Stage::Waiting.as_str();
            let names = filter.standing.lists().filter(may_have);
            names.map(|name| Among::List(self.engine.list(route, name)))
        });
        Ok(lists.collect())
    }

    /// The first `limit` operations past `after` that are in any of `places`.
    pub(super) async fn find_in_order(
        &self,
        places: &[Among],
        after: Option<Position>,
        limit: usize,
    ) -> Result<Vec<Stored>, Refusal> {
        let (store, mut finds) = (self.engine.operations()?, Vec::new());
        for among in places.iter().copied() {
            finds.push(self.calls().send("find", move || store.find(among, after, limit)));
        }
        let pages = try_join_all(finds).await.map_err(|error| refusal("list", error))?;
        Ok(first_in_order(pages.into_iter().flatten(), limit))
    }

    /// Lets a process that has only just started see the operations of earlier releases. Says whether
    /// those have had any.
    pub(super) async fn upgrade_earlier_releases(&self) -> Result<bool, Refusal> {
        self.engine.index().and(self.engine.operations())?;
        Box::pin(legacy::upgrade_all(self.calls())).await.map_err(|error| refusal("index", error))
    }
}
