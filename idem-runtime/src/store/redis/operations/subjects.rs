//! Lets one operation at most hold a subject, though the two are on different shards.
//!
//! A subject names the last operation that began with it, and only that one can hold it. A `begin`
//! first reserves the subject, which needs the last one to hold it no longer. A subject has one
//! reservation at a time. That is concluded only once its ticket has been used or cancelled, so a
//! `begin` that has stalled cannot happen after it has lost its reservation.

use std::time::Duration;

use redis::{FromRedisValue, ParsingError, Value};
use tokio::time::{Instant, sleep};

use super::{
    call::Call,
    change::Change,
    names::{self, Subject},
    reply::{Head, Row, Ticket},
};
use crate::{
    background::Backoff,
    identity::RecordId,
    store::{
        Source,
        operations::OperationId,
        redis::{RedisStore, errors::Failure, node::Lane, parse},
    },
};

/// How long a `begin` waits for another's reservation before it cancels that.
const GRACE: Duration = Duration::from_millis(500);
const POLL: Backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(50));

/// One try to begin an operation.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Entry {
    pub(super) id: OperationId,
    pub(super) ticket: Ticket,
}

impl Entry {
    fn encode(self) -> Vec<u8> {
        [names::encode(self.id), self.ticket.to_string().into_bytes()].concat()
    }

    fn has_begun(self, head: &Head) -> bool {
        head.began_with == self.ticket
    }

    /// Makes sure that the try is over, and returns its operation as the replicas have it too.
    async fn cancel(self, store: &RedisStore) -> Result<Option<Head>, Failure> {
        let sent = Change::look(self.id).send(store, Some(self.ticket)).await?;
        if sent.is_confirmed { Ok(sent.head) } else { Err(Failure::Unconfirmed) }
    }
}

impl FromRedisValue for Entry {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        let bytes = Vec::<u8>::from_redis_value(value)?;
        let entry = names::decode(&bytes).and_then(|(id, ticket)| {
            Some(Self { id, ticket: str::from_utf8(ticket).ok()?.parse().ok()? })
        });
        entry.ok_or("a subject's entry cannot be read".into())
    }
}

fn call(step: &'static str, subject: Subject) -> Call<'static> {
    Call::new(step).keys(subject.keys()).text("subject", subject)
}

/// Reserves the subject for `own`, or says false if an operation holds it.
pub(super) async fn reserve(
    store: &RedisStore,
    subject: Subject,
    own: Entry,
) -> Result<bool, Failure> {
    let (mut released, mut poll) = (None::<Entry>, POLL);
    let mut awaited = None::<(Entry, Instant)>;
    loop {
        let mut reserve = call("reserve", subject).bytes("entry", own.encode());
        if let Some(released) = released {
            reserve = reserve.bytes("last", released.encode());
        }
        let reply = reserve.write(store, Lane::Small).await?.confirmed()?;
        match parse::<(Option<Entry>, Option<Entry>)>(reply)? {
            (_, Some(reservation)) if reservation == own => return Ok(true),
            (_, Some(other)) => match awaited.filter(|(awaited, _)| *awaited == other) {
                Some((_, since)) if since.elapsed() >= GRACE => end(store, subject, other).await?,
                Some(_) => sleep(poll.pause()).await,
                None => awaited = Some((other, Instant::now())),
            },
            (last, None) => {
                if let Some(last) = last
                    && let Some(head) = last.cancel(store).await?
                    && last.has_begun(&head)
                    && head.holds_subject
                {
                    return Ok(false);
                }
                released = last;
            }
        }
    }
}

/// Removes a reservation whose try is over. `head` is its operation, as it has been since.
pub(super) async fn conclude(
    store: &RedisStore,
    subject: Subject,
    reservation: Entry,
    head: Option<&Head>,
) -> Result<(), Failure> {
    let has_begun = head.is_some_and(|head| reservation.has_begun(head));
    let call = call("conclude", subject).bytes("entry", reservation.encode());
    call.flag("has_begun", has_begun).write(store, Lane::Plain).await.map(drop)
}

/// Concludes the reservation of a `begin` that has died or stalled.
pub(super) async fn end(
    store: &RedisStore,
    subject: Subject,
    reservation: Entry,
) -> Result<(), Failure> {
    let head = reservation.cancel(store).await?;
    conclude(store, subject, reservation, head.as_ref()).await
}

/// Removes an operation from a subject, now that a write with this ticket has found it without that.
pub(super) async fn forget(
    store: &RedisStore,
    subject: Subject,
    Entry { id, ticket }: Entry,
) -> Result<(), Failure> {
    let call = call("forget", subject).id(id).text("ticket", ticket);
    call.write(store, Lane::Small).await?.confirmed().map(drop)
}

/// The last operation that has begun with the subject.
pub(super) async fn load(
    store: &RedisStore,
    subject: RecordId,
    source: Source,
) -> Result<Option<Row>, Failure> {
    let subject = Subject(subject);
    let at_once = call("load_subject_at_once", subject).in_any_slots().text("parts", "all");
    if let Some((row,)) = at_once.read_at_once(store, source).await? {
        return Ok(row);
    }
    let (last, reservation): (Option<Entry>, Option<Entry>) =
        call("subject", subject).read(store, source).await?;
    for entry in reservation.into_iter().chain(last) {
        let load = Call::on("load", entry.id).text("parts", "all");
        let row: Option<Row> = load.read(store, source).await?;
        if row.as_ref().is_some_and(|row| entry.has_begun(&row.head)) {
            return Ok(row);
        }
    }
    Ok(None)
}
