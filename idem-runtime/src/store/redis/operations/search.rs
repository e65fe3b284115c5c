//! Reads the parts of the index as one, and checks their hints against the operations.
//!
//! Work goes on without a shard that fails. A listing or a count fails with it, since it would
//! otherwise look whole.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use futures_util::{
    StreamExt,
    future::{join_all, try_join_all},
    stream::FuturesUnordered,
};
use redis::FromRedisValue;
use tokio::time::timeout;

use super::{
    PATIENCE,
    call::Call,
    change::Change,
    names::{self, Part, Place},
    reply::{Id, Outcome, Row},
};
use crate::store::{
    Source,
    operations::{Due, OperationId, Position, Stored},
    redis::{RedisStore, errors::Failure, node::Lane, parse},
};

/// The most hints that one script reads, so that it does not hold up the server.
const MOST_HINTS: usize = 1000;
/// How much further `claim` looks each time that it has found only operations out of reach.
const WIDENING: usize = 8;
/// It then looks at least this far, since each such look waits for a silent shard.
const FIRST_WIDE_LOOK: usize = 512;
/// How many more looks `claim` takes once it has an operation. Other instances race it for the same hints, so
/// it could take many to reach its limit, and what it has would wait meanwhile.
const MOST_FURTHER_LOOKS: usize = 1;

/// The reply to the step `hints`: the time now, the first hints, and those that are unplaced.
type Hints = (i64, Vec<(i64, Id)>, Vec<Id>);

fn on_parts<'a>(call: &Call<'a>, place: &Place, parts: &[Part]) -> Call<'a> {
    call.clone().keys(parts.iter().map(|part| part.key(place)))
}

/// The replies of all the parts: one if the server has them all, and otherwise one for each.
async fn ask_all<T: FromRedisValue>(
    store: &RedisStore,
    call: &Call<'_>,
    place: &Place,
) -> Result<Vec<T>, Failure> {
    let parts = Part::all();
    if let Some(reply) = on_parts(call, place, &parts).read_at_once(store, Source::Any).await? {
        return Ok(vec![reply]);
    }
    let ask = |part| read_in_turn(store, on_parts(call, place, &[part]));
    try_join_all(parts.into_iter().map(ask)).await
}

/// Sends one of the many reads of a listing or a count.
async fn read_in_turn<T: FromRedisValue>(store: &RedisStore, call: Call<'_>) -> Result<T, Failure> {
    let _turn = store.limits.listing_turns.acquire().await;
    call.read(store, Source::Any).await
}

/// Returns the replies that came, and notes a failure if some did not. Once a reply `is_useful`, or
/// from the start if `is_hurried`, a silence ends the wait.
async fn gather<T>(
    calls: Vec<impl Future<Output = Result<T, Failure>>>,
    mut is_hurried: bool,
    is_useful: fn(&T) -> bool,
    failure: &mut Option<Failure>,
) -> Vec<T> {
    let (mut calls, mut replies) = (FuturesUnordered::from_iter(calls), Vec::new());
    loop {
        match timeout(if is_hurried { PATIENCE } else { Duration::MAX }, calls.next()).await {
            Ok(Some(Ok(reply))) => {
                is_hurried |= is_useful(&reply);
                replies.push(reply);
            }
            Ok(Some(Err(failed))) => *failure = Some(failed),
            Ok(None) => return replies,
            Err(_) => {
                *failure = Some(Failure::lost("a shard is silent"));
                return replies;
            }
        }
    }
}

/// After a write that was cut short, this may be too early. The claim that follows corrects it.
pub(super) async fn next_due(store: &RedisStore, queue: Place) -> Result<Option<Due>, Failure> {
    let (call, parts, mut failure) = (Call::new("hints").text("limit", 1), Part::all(), None);
    let replies = match on_parts(&call, &queue, &parts).read_at_once(store, Source::Any).await? {
        Some(reply) => vec![reply],
        None => {
            let ask = |part| on_parts(&call, &queue, &[part]).read::<Hints>(store, Source::Any);
            let calls = parts.into_iter().map(ask).collect();
            gather(calls, false, |(_, first, _)| !first.is_empty(), &mut failure).await
        }
    };
    let due = |(now, first, _): &Hints| {
        let after = |at: i64| Duration::from_millis(at.saturating_sub(*now).max(0).unsigned_abs());
        first.first().map(|(at, _)| Due { at: *at, after: after(*at) })
    };
    match (replies.iter().filter_map(due).min_by_key(|due| (!due.after.is_zero(), due.at)), failure)
    {
        (None, Some(failure)) => Err(failure),
        (due, _) => Ok(due),
    }
}

pub(super) async fn claim(
    store: &RedisStore,
    queue: Place,
    limit: usize,
    hold: Duration,
) -> Result<Vec<OperationId>, Failure> {
    let limit = limit.min(MOST_HINTS);
    let call = Call::new("claim_at_once").text("timeline", &queue).text("limit", limit);
    let call = on_parts(&call.text("delay", hold.as_millis()), &queue, &Part::all());
    if let Some(reply) = call.write_at_once(store, Lane::Small).await? {
        let ids: Vec<Id> = parse(reply.confirmed()?)?;
        return Ok(ids.into_iter().map(|id| id.0).collect());
    }
    let (parts, tried) = (Part::all(), HashSet::new());
    Claim { store, queue, limit, hold, parts, tried, taken: Vec::new(), failure: None }.run().await
}

/// A claim that takes its operations one by one.
struct Claim<'a> {
    store: &'a RedisStore,
    queue: Place,
    limit: usize,
    hold: Duration,
    /// Those that have not failed, and may have more that is due.
    parts: Vec<Part>,
    tried: HashSet<OperationId>,
    taken: Vec<OperationId>,
    failure: Option<Failure>,
}

impl Claim<'_> {
    async fn run(mut self) -> Result<Vec<OperationId>, Failure> {
        let (mut least_width, mut further_looks) = (0, 0);
        while self.taken.len() < self.limit {
            if !self.taken.is_empty() {
                if self.failure.is_some() || further_looks == MOST_FURTHER_LOOKS {
                    break;
                }
                further_looks += 1;
            }
            let wanted = self.limit - self.taken.len();
            let width = wanted.max(least_width);
            let mut due = self.due(width.min(MOST_HINTS)).await;
            let may_widen = due.len() >= width && width < MOST_HINTS * Part::all().len();
            due.truncate(width);
            let mut reachable = self.reachable(due, may_widen).await;
            if reachable.is_empty() {
                if !may_widen {
                    break;
                }
                least_width = (width * WIDENING).max(FIRST_WIDE_LOOK);
            }
            reachable.truncate(wanted);
            self.take(reachable).await;
        }
        match self.failure {
            Some(failure) if self.taken.is_empty() => Err(failure),
            _ => Ok(self.taken),
        }
    }

    /// At least the first `count` untried operations that are due by their hints, if there are so many.
    async fn due(&mut self, count: usize) -> Vec<OperationId> {
        let (store, queue, tried) = (self.store, &self.queue, &self.tried);
        let ask = |&part: &Part| {
            let skipped = tried.iter().filter(|id| Part::of(id.key) == part).count();
            let call = Call::new("hints").text("limit", count + skipped).flag("only_due", true);
            let read = on_parts(&call, queue, &[part]).read::<Hints>(store, Source::Primary);
            async move { Ok((part, read.await?.1)) }
        };
        let calls = self.parts.iter().map(ask).collect();
        let replies = gather(calls, false, |(_, due)| !due.is_empty(), &mut self.failure).await;
        self.parts = replies.iter().filter(|(_, due)| !due.is_empty()).map(|it| it.0).collect();
        let hints = replies.into_iter().flat_map(|(_, due)| due).map(|(at, id)| (at, id.0));
        let mut hints: Vec<_> = hints.filter(|(_, id)| !self.tried.contains(id)).collect();
        hints.sort_unstable();
        hints.into_iter().map(|(_, id)| id).collect()
    }

    /// Those whose shards answer. A part can have hints for two shards, of which one is dead.
    async fn reachable(&mut self, mut ids: Vec<OperationId>, is_hurried: bool) -> Vec<OperationId> {
        let store = self.store;
        let ask = |&id: &OperationId| async move {
            let load = Call::on("load", id).text("parts", "head");
            load.read::<Option<Row>>(store, Source::Primary).await.map(|_| id)
        };
        let calls = ids.iter().map(ask).collect();
        let answered = gather(calls, is_hurried, |_| true, &mut self.failure).await;
        let answered: HashSet<_> = answered.into_iter().collect();
        ids.retain(|id| answered.contains(id));
        ids
    }

    /// Takes those that are due, and so corrects the hints of the others.
    async fn take(&mut self, ids: Vec<OperationId>) {
        let claims: Vec<_> =
            ids.iter().map(|id| Change::claim(*id, &self.queue, self.hold)).collect();
        let takes: Vec<_> = claims.iter().map(|claim| claim.apply(self.store)).collect();
        for (id, outcome) in ids.into_iter().zip(join_all(takes).await) {
            self.tried.insert(id);
            match outcome {
                Ok(Outcome::Done) => self.taken.push(id),
                Ok(_) => {}
                Err(failure) => {
                    self.parts.retain(|part| *part != Part::of(id.key));
                    self.failure = Some(failure);
                }
            }
        }
    }
}

/// A page of a list or a tag. It starts past the hints that are unplaced, whose score is zero.
fn page(step: &'static str, after: Option<Position>, limit: usize) -> Call<'static> {
    let (score, id) = match after.filter(|after| after.began_at > 0) {
        Some(after) => (after.began_at, names::encode(after.id)),
        None => (1, vec![0; names::ID_BYTES]),
    };
    Call::new(step).text("after_score", score).bytes("after_id", id).text("limit", limit)
}

pub(super) async fn find(
    store: &RedisStore,
    listing: Place,
    mut after: Option<Position>,
    limit: usize,
) -> Result<Vec<Stored>, Failure> {
    let mut found = Vec::new();
    while found.len() < limit {
        let wanted = (limit - found.len()).min(MOST_HINTS);
        let call = page("find_at_once", after, wanted).text("listing", &listing);
        let call = on_parts(&call, &listing, &Part::all());
        let (rows, end) = match call.read_at_once::<Vec<Row>>(store, Source::Any).await? {
            Some(rows) => {
                let end = rows.get(wanted - 1).map(|row| row.head.position);
                (rows, end)
            }
            None => checked_page(store, &listing, after, wanted).await?,
        };
        found.extend(rows.into_iter().map(Row::stored));
        if end.is_none() {
            break;
        }
        after = end;
    }
    found.truncate(limit);
    Ok(found)
}

/// The operations from past `after` up to the last of `count` hints, and that hint if there are so many.
async fn checked_page(
    store: &RedisStore,
    listing: &Place,
    after: Option<Position>,
    count: usize,
) -> Result<(Vec<Row>, Option<Position>), Failure> {
    let (mut placed, mut ids) = (Vec::new(), HashSet::new());
    for (_, hints, unplaced) in
        ask_all::<Hints>(store, &page("hints", after, count), listing).await?
    {
        placed.extend(hints.into_iter().map(|(began_at, id)| Position { began_at, id: id.0 }));
        ids.extend(unplaced.into_iter().map(|id| id.0));
    }
    placed.sort_unstable();
    placed.truncate(count);
    let end = placed.get(count - 1).copied();
    ids.extend(placed.iter().map(|position| position.id));

    let load = |id| read_in_turn::<Option<Row>>(store, Call::on("load", id));
    let mut rows = BTreeMap::new();
    for row in try_join_all(ids.into_iter().map(load)).await?.into_iter().flatten() {
        let position = row.head.position;
        let is_on_page = Some(position) > after && end.is_none_or(|end| position <= end);
        if is_on_page && row.head.listings.contains(listing) {
            rows.insert(position, row);
        }
    }
    Ok((rows.into_values().collect(), end))
}

/// It counts hints, so it is high while a write is under way or has been cut short.
pub(super) async fn count(store: &RedisStore, list: Place) -> Result<u64, Failure> {
    Ok(ask_all::<u64>(store, &Call::new("count"), &list).await?.into_iter().sum())
}
