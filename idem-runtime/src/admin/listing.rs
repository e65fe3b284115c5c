//! Counts, lists and searches operations, a page at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    mem::take,
    str::FromStr,
};

use futures_util::future::try_join_all;

use super::{
    GroupId,
    summary::{ParseError, Summary},
};
use crate::{
    engine::{
        calls::refusal,
        legacy,
        operations::{
            overview,
            state::OperationState,
            tags::{normalized, search_terms},
        },
    },
    record::{ending::Ending, stage::Stage, status::Status},
    refusal::Refusal,
    store::operations::{Among, OperationId, Position, Stored},
    web::idempotency::Idempotency,
};

/// No label or subject is longer, so neither is a search.
const MAX_SEARCH_BYTES: usize = 1024;
const MAX_PAGE_SIZE: usize = 500;
/// An operation that an earlier release holds has no position in the store. It counts as begun at this
/// time, which is before all others.
const HELD_AT: i64 = -(1 << 44);

/// Answers "is anything wrong?".
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Overview {
    /// The routes and stages that have any operations, with the parked ones first.
    pub counts: Vec<Count>,
    /// The oldest operation that is not waiting.
    pub oldest: Option<Summary>,
}

/// How many operations one route has at one stage.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Count {
    /// As in [`Summary::route`].
    pub route: String,
    /// The stage.
    pub stage: Stage,
    /// How many there are.
    pub count: u64,
}

/// Which operations [`Idempotency::list`] returns. By default, the first 50 that are unfinished.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Filter {
    route: Option<String>,
    standing: Standing,
    label: Option<String>,
    group: Option<GroupId>,
    after: Option<Cursor>,
    limit: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Standing {
    Unfinished,
    At(Stage),
    Ended(Ending),
    Any,
}

impl Standing {
    fn has_ended(self, ending: Ending) -> bool {
        [Self::Any, Self::At(Stage::Ended), Self::Ended(ending)].contains(&self)
    }

    fn has_unfinished(self, stage: Stage) -> bool {
        [Self::Any, Self::Unfinished, Self::At(stage)].contains(&self)
    }

    /// The names of the lists that have such operations.
    fn lists(self) -> impl Iterator<Item = &'static str> {
        let stages =
            Stage::ALL.iter().filter(move |it| self.has_unfinished(**it)).map(|it| it.as_str());
        stages
            .chain(Ending::ALL.iter().filter(move |it| self.has_ended(**it)).map(|it| it.as_str()))
    }
}

impl Default for Filter {
    fn default() -> Self {
        Self {
            route: None,
            standing: Standing::Unfinished,
            label: None,
            group: None,
            after: None,
            limit: 50,
        }
    }
}

impl Filter {
    /// Only those of this route, as [`Summary::route`] spells it, in any letter case.
    pub fn route(self, route: &str) -> Self {
        Self { route: Some(route.trim().to_owned()), ..self }
    }

    /// Only those at this stage.
    pub fn stage(self, stage: Stage) -> Self {
        Self { standing: Standing::At(stage), ..self }
    }

    /// Only those that have ended in this way, and whose history is still kept.
    pub fn ending(self, ending: Ending) -> Self {
        Self { standing: Standing::Ended(ending), ..self }
    }

    /// Those at any stage, even if they have ended.
    pub fn including_ended(self) -> Self {
        Self { standing: Standing::Any, ..self }
    }

    /// Only those whose subject is `text`, or that have a label whose value is `text` or whose name and
    /// value are `name=value` or `name value`. Letter case and surrounding spaces do not count, nor
    /// does a `#` before the value.
    pub fn label(self, text: &str) -> Self {
        Self { label: Some(normalized(text)), ..self }
    }

    /// Only those of this [group](Idempotency::groups).
    pub fn group(self, group: GroupId) -> Self {
        Self { group: Some(group), ..self }
    }

    /// Goes on from the [`next`](Listed::next) of a page with the same filter.
    pub fn after(self, cursor: Cursor) -> Self {
        Self { after: Some(cursor), ..self }
    }

    /// How many operations a page has at most, from 1 to 500.
    pub fn limit(self, limit: usize) -> Self {
        Self { limit: limit.clamp(1, MAX_PAGE_SIZE), ..self }
    }

    fn has_route(&self, route: &str) -> bool {
        self.route.as_ref().is_none_or(|wanted| wanted.eq_ignore_ascii_case(route))
    }

    fn admits(&self, state: &OperationState) -> bool {
        let status = &state.status;
        let is_in_list = match status.history() {
            None => self.standing.has_unfinished(status.stage()),
            Some(it) => {
                it.events.is_some() && it.ending().is_some_and(|it| self.standing.has_ended(it))
            }
        };
        is_in_list
            && self.has_route(&status.route)
            && self.group.is_none_or(|group| GroupId::of(state) == Some(group))
            && self.label.as_ref().is_none_or(|text| has_label(text, status))
    }
}

fn has_label(text: &str, status: &Status) -> bool {
    let is = |typed: &str, value: &str| typed == value || typed.strip_prefix('#') == Some(value);
    let is_named = |(name, value): (&String, &String)| {
        let after_name = text.strip_prefix(&normalized(name)).and_then(|rest| {
            rest.trim_start().strip_prefix('=').or_else(|| rest.strip_prefix(' '))
        });
        after_name.is_some_and(|rest| is(rest.trim(), &normalized(value)))
    };
    search_terms(status).any(|term| is(text, &term)) || status.labels.iter().any(is_named)
}

/// What a label's value may be in `text`: all of it, or what follows a name.
fn possible_values(text: &str) -> Vec<&str> {
    let ends_of_names = text.match_indices(['=', ' ']).take_while(|(at, _)| *at <= 2 * 64);
    let mut values: Vec<_> = ends_of_names.map(|(at, _)| text[at + 1..].trim()).collect();
    values.push(text);
    values.dedup();
    values.extend(values.clone().into_iter().filter_map(|value| value.strip_prefix('#')));
    values.retain(|value| value.len() <= 2 * MAX_SEARCH_BYTES);
    values
}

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

impl Idempotency {
    /// Counts the namespace's unfinished operations by route and stage, and finds the oldest.
    pub async fn overview(&self) -> Result<Overview, Refusal> {
        self.upgrade_earlier_releases().await?;
        let tallies =
            overview::tally(self.calls()).await.map_err(|error| refusal("overview", error))?;
        let counts = tallies
            .iter()
            .map(|it| Count { route: it.route.clone(), stage: it.stage, count: it.count })
            .collect();
        let oldest = tallies
            .into_iter()
            .filter_map(|it| OperationState::listed(&self.engine, it.oldest?).ok());
        let oldest =
            oldest.max_by_key(OperationState::age).map(|it| Summary::of(&self.engine, &it));
        Ok(Overview { counts, oldest })
    }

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
        let mut after = start.filter(|it| it.began_at != HELD_AT);
        // These are read first, so that one which is moved meanwhile is not missed.
        let mut held = BTreeMap::new();
        if self.upgrade_earlier_releases().await? && after.is_none() {
            let placed = |it: OperationState| (Position { began_at: HELD_AT, id: it.id }, it);
            held.extend(Box::pin(legacy::held(self.calls())).await?.into_iter().map(placed));
            held.retain(|position, _| Some(*position) > start);
            // Its owner may have let one go since the first look.
            self.upgrade_earlier_releases().await?;
        }
        let held_ids: BTreeSet<_> = held.keys().map(|it| it.id).collect();
        let places = self.places_to_search(filter).await?;
        let (mut operations, mut last, mut batch) = (Vec::new(), None, filter.limit + 1);
        loop {
            let mut found = self.find_in_order(&places, after, batch).await?;
            // The lists are read at different moments, so one that changes its stage can be in none of
            // the replies. To slip past a second reading, it would have to change again.
            if filter.standing.lists().nth(1).is_some() {
                let again = self.find_in_order(&places, after, batch).await?;
                found = first_in_order(found.into_iter().chain(again), batch);
            }
            let is_all = found.len() < batch;
            after = found.last().map(|it| it.position);
            found.retain(|it| !held_ids.contains(&it.position.id));
            // One that does not open is left to an instance that has its key.
            let open =
                |it: Stored| Some((it.position, OperationState::listed(&self.engine, it).ok()?));
            let opened = take(&mut held).into_iter().chain(found.into_iter().filter_map(open));
            for (position, state) in opened.filter(|(_, state)| filter.admits(state)) {
                if operations.len() == filter.limit {
                    return Ok(Listed { operations, next: last });
                }
                operations.push(Summary::of(&self.engine, &state));
                last = Some(Cursor(position));
            }
            if is_all {
                return Ok(Listed { operations, next: None });
            }
            batch = MAX_PAGE_SIZE;
        }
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
