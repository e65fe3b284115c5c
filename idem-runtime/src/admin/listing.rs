//! Counts, lists and searches the unfinished operations, a page at a time.

use std::{fmt, str::FromStr, time::Duration};

use futures_util::{StreamExt, stream};

use super::unfinished::{AT_ONCE, ParseError, Summary};
use crate::{
    engine::{
        calls::refusal,
        steps::{overview, snapshot::Snapshot},
    },
    record::{
        listing::Listing,
        status::{Stage, Status},
    },
    refusal::Refusal,
    store::{Index, Position, Source, StoreError, Window},
    web::idempotency::Idempotency,
};

const MAX_PAGE_SIZE: usize = 500;

/// Answers "is anything wrong?".
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Overview {
    /// The routes and stages that have any operations, with the parked ones first.
    pub counts: Vec<Count>,
    /// The oldest operation. Of a route and stage that has more than 512, only those are compared
    /// that are due first, or were parked first.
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
    /// It includes those that have ended within the last moments.
    pub count: u64,
}

/// Which operations [`Idempotency::list`] returns. By default, the first 50 of all.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Filter {
    route: Option<String>,
    stage: Option<Stage>,
    label: Option<String>,
    after: Option<Cursor>,
    limit: usize,
}

impl Default for Filter {
    fn default() -> Self {
        Self { route: None, stage: None, label: None, after: None, limit: 50 }
    }
}

impl Filter {
    /// Only those of this route, as [`Summary::route`] spells it, in any letter case.
    pub fn route(self, route: &str) -> Self {
        Self { route: Some(route.trim().to_owned()), ..self }
    }

    /// Only those at this stage.
    pub fn stage(self, stage: Stage) -> Self {
        Self { stage: Some(stage), ..self }
    }

    /// Only those with a label whose value is `text`, or whose name and value are `name=value` or
    /// `name value`. Letter case and surrounding spaces do not count. This reads the whole index.
    pub fn label(self, text: &str) -> Self {
        Self { label: Some(text.trim().to_lowercase()), ..self }
    }

    /// Goes on from the [`next`](Listed::next) of a page with the same filter.
    pub fn after(self, cursor: Cursor) -> Self {
        Self { after: Some(cursor), ..self }
    }

    /// How many operations a page has at most, from 1 to 500.
    pub fn limit(self, limit: usize) -> Self {
        Self { limit: limit.clamp(1, MAX_PAGE_SIZE), ..self }
    }

    fn has_label(text: &str, status: &Status) -> bool {
        status.labels.iter().any(|(name, value)| {
            let (name, value) = (name.trim().to_lowercase(), value.trim().to_lowercase());
            let after_name = text.strip_prefix(&name).and_then(|rest| {
                rest.trim_start().strip_prefix('=').or_else(|| rest.strip_prefix(' '))
            });
            text == value || after_name.is_some_and(|rest| rest.trim() == value)
        })
    }
}

/// One page of operations: by stage with the parked ones first, then by route, and then by when
/// they are due. A search by label gives those of one route and stage in no order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listed {
    /// The operations. There may be fewer than the limit even though another page follows.
    pub operations: Vec<Summary>,
    /// Where the next page starts, unless this is the last.
    pub next: Option<Cursor>,
}

/// Where a page starts. It prints as text that parses again, so it can travel in a URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    list: u64,
    /// A position by time. In a search, the cursor of a scan and how many of its matches to skip.
    place: (u64, u64),
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}.{:x}.{:x}", self.list, self.place.0, self.place.1)
    }
}

impl FromStr for Cursor {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let numbers: Result<Vec<_>, _> =
            text.trim().split('.').map(|it| u64::from_str_radix(it, 16)).collect();
        let Ok(&[list, first, second]) = numbers.as_deref() else { return Err(ParseError) };
        Ok(Self { list, place: (first, second) })
    }
}

/// Some entries of one list, and where that goes on if it has more.
type Part = (Vec<Listing>, Option<(u64, u64)>);

impl Idempotency {
    /// Counts the namespace's unfinished operations by route and stage, and finds the oldest.
    pub async fn overview(&self) -> Result<Overview, Refusal> {
        let (calls, index) = (self.calls(), self.engine.index()?);
        let tally = async { overview::tally(calls, index, &calls.routes(index).await?).await };
        let tallies = tally.await.map_err(|error| refusal("index", error))?;
        let counts = tallies
            .iter()
            .map(|it| Count { route: it.route.clone(), stage: it.stage, count: it.count })
            .collect();
        let oldest =
            self.summaries(tallies.into_iter().filter_map(|tally| tally.oldest).collect()).await;
        Ok(Overview { counts, oldest: oldest.into_iter().min_by_key(|summary| summary.began_at) })
    }

    /// The routes that have had [`Steps`](crate::Steps), in order, as [`Filter::route`] takes them.
    pub async fn routes(&self) -> Result<Vec<String>, Refusal> {
        self.calls().routes(self.engine.index()?).await.map_err(|error| refusal("index", error))
    }

    /// One page of the namespace's unfinished operations.
    ///
    /// ```
    /// # async fn example(idempotency: idem_runtime::Idempotency) -> Result<(), idem_runtime::Refusal> {
    /// use idem_runtime::operations::{Filter, Stage};
    ///
    /// let page = idempotency.list(&Filter::default().stage(Stage::Parked).label("order=1042")).await?;
    /// # Ok(()) }
    /// ```
    pub async fn list(&self, filter: &Filter) -> Result<Listed, Refusal> {
        let (index, failed) = (self.engine.index()?, |error| refusal("index", error));
        let mut routes = self.routes().await?;
        routes.retain(|route| {
            filter.route.as_ref().is_none_or(|wanted| wanted.eq_ignore_ascii_case(route))
        });
        let mut lists = Vec::new();
        for stage in
            Stage::ALL.iter().filter(|stage| filter.stage.is_none_or(|wanted| wanted == **stage))
        {
            lists.extend(
                routes.iter().map(|route| Listing::list(&self.engine.namespace, route, *stage)),
            );
        }
        lists.drain(
            ..filter
                .after
                .map_or(0, |cursor| lists.iter().take_while(|list| **list != cursor.list).count()),
        );
        let (mut listings, mut start, mut next) =
            (Vec::new(), filter.after.map(|cursor| cursor.place), None);
        for list in lists {
            let room = filter.limit - listings.len();
            let part = match &filter.label {
                None => self.by_time(index, list, start.take(), room).await,
                Some(label) => self.search(index, list, start.take(), room, label).await,
            };
            let (found, rest) = part.map_err(failed)?;
            listings.extend(found);
            next = rest.map(|place| Cursor { list, place });
            if next.is_some() {
                break;
            }
        }
        Ok(Listed { operations: self.summaries(listings).await, next })
    }

    async fn by_time(
        &self,
        index: &dyn Index,
        list: u64,
        start: Option<(u64, u64)>,
        room: usize,
    ) -> Result<Part, StoreError> {
        let after =
            start.filter(|place| *place != (0, 0)).map(|(due_at, key)| Position { due_at, key });
        let window = Window { after, only_due: false, limit: room + 1 };
        let mut entries = self.calls().send("index", || index.by_time(list, window)).await?;
        let has_more = entries.len() > room;
        entries.truncate(room);
        let last = entries
            .last()
            .map_or(start.unwrap_or_default(), |last| (last.position.due_at, last.position.key));
        let listings =
            entries.into_iter().filter_map(|it| Listing::open(&self.engine.codec, it.entry));
        Ok((listings.collect(), has_more.then_some(last)))
    }

    async fn search(
        &self,
        index: &dyn Index,
        list: u64,
        start: Option<(u64, u64)>,
        room: usize,
        label: &str,
    ) -> Result<Part, StoreError> {
        let ((mut cursor, mut skip), mut found) = (start.unwrap_or_default(), Vec::new());
        loop {
            let page = self.calls().send("index", || index.scan(list, cursor)).await?;
            let listings = page
                .entries
                .into_iter()
                .filter_map(|entry| Listing::open(&self.engine.codec, entry));
            for (at, listing) in (0..)
                .zip(listings.filter(|it| Filter::has_label(label, &it.status)))
                .skip(skip as usize)
            {
                if found.len() == room {
                    return Ok((found, Some((cursor, at))));
                }
                found.push(listing);
            }
            let Some(next) = page.next else { return Ok((found, None)) };
            (cursor, skip) = (next, 0);
        }
    }

    /// The operations as their keys now have them. An entry that is out of date is left out.
    async fn summaries(&self, listings: Vec<Listing>) -> Vec<Summary> {
        let current = |listing: Listing| async move {
            // One dead shard must not hide the operations of the others.
            let Ok(found) = self.calls().try_load(listing.id, Source::Any).await else {
                return Some(self.summary(&Snapshot::as_listed(&self.engine, listing)));
            };
            let snapshot = found.and_then(|found| found.ok()?.snapshot(&self.engine));
            let snapshot = snapshot.filter(|it| it.status.entry == listing.status.entry);
            // A write that landed late can bring back a parked entry, which would count as one for
            // months. Once it is due, recovery asks the primary and removes it.
            if snapshot.is_none() && listing.status.parked.is_some() {
                let Listing { id, due, status } = &listing;
                let _ = self.calls().list(*id, status, *due, Duration::ZERO).await;
            }
            snapshot.map(|it| self.summary(&it))
        };
        let summaries: Vec<_> =
            stream::iter(listings).map(current).buffered(AT_ONCE).collect().await;
        summaries.into_iter().flatten().collect()
    }
}
