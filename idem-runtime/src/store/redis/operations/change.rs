//! Changes an operation, and keeps the index from ever missing it.
//!
//! Where the two may be on different shards, a write takes three steps.
//!
//! 1. `announce` adds the new hints, moves none to a later time, and gives the write a ticket. The
//!    operation is now pending in the index, with that ticket.
//! 2. `change` runs the verb, unless the operation has seen this ticket or a higher one. Either way,
//!    no write with a ticket up to this one can happen afterwards. It replies with the operation.
//! 3. `settle` makes the hints match that reply, if the operation is still pending with this ticket.
//!
//! So a hint is removed or put off only when each write that was announced has either been seen or
//! can no longer happen. A write that stops early leaves extra hints, and the next one or the sweeper
//! settles them. The first two steps wait for the replicas, so a failover undoes neither.

use std::time::Duration;

use super::{
    call::Call,
    names::{Part, Place, Subject},
    reply::{Head, Outcome, Ticket},
    subjects::{self, Entry},
};
use crate::{
    record::millis,
    store::{
        operations::{
            Among, Begin, Checkpoint, Checkpoints, Expects, KeyRecord, Next, OperationId, Save,
            State,
        },
        redis::{RedisStore, errors::Failure, key, node::Lane, parse},
    },
};

/// A write starts again only when another has passed it, so few tries are ever needed.
const MOST_TRIES: usize = 64;

/// A verb of `verbs.lua` with its arguments, and the hints that must come before it.
pub(super) struct Change<'a> {
    id: OperationId,
    call: Call<'a>,
    lane: Lane,
    timeline: Option<(Place, Duration)>,
    listings: Vec<Place>,
    subject: Option<Subject>,
}

/// The reply to the step `change`.
pub(super) struct Sent {
    outcome: Outcome,
    pub(super) head: Option<Head>,
    /// The next ticket must be higher than this.
    above: Ticket,
    pub(super) is_confirmed: bool,
}

impl Sent {
    pub(super) fn outcome(&self) -> Result<Outcome, Failure> {
        self.outcome.confirmed(self.is_confirmed)
    }
}

impl<'a> Change<'a> {
    fn new(verb: &'static str, id: OperationId) -> Self {
        let call = Call::on("change", id).text("verb", verb);
        Self { id, call, lane: Lane::Small, timeline: None, listings: Vec::new(), subject: None }
    }

    pub(super) fn begin(begin: &'a Begin) -> Self {
        let subject = begin.subject.map(Subject);
        let change = Self { subject, ..Self::new("begin", begin.id) };
        change.state(&begin.state, &begin.checkpoints).record(&begin.record).with(|call| {
            let call = call.text("age", begin.age.as_millis()).optional("subject", subject);
            begin.replaces.iter().fold(call, |call, prefix| call.bytes("replaces", &**prefix))
        })
    }

    pub(super) fn append(version: u64, checkpoint: &'a Checkpoint) -> Self {
        let Checkpoint { id, position, body } = checkpoint;
        Self::new("append", *id).with(|call| {
            call.text("expects", version).text("position", position).bytes("checkpoint", &**body)
        })
    }

    pub(super) fn renew(id: OperationId, version: u64, lease: Duration) -> Self {
        let change = Self::new("renew", id).lane(Lane::Renewal);
        change.with(|call| call.text("expects", version).text("delay", lease.as_millis()))
    }

    pub(super) fn save(save: &'a Save) -> Self {
        Self::new("save", save.id).saving(save)
    }

    pub(super) fn finish(save: &'a Save, record: &'a KeyRecord) -> Self {
        Self::new("finish", save.id).saving(save).record(record)
    }

    /// It needs no hint, since it only puts the operation off.
    pub(super) fn claim(id: OperationId, queue: &Place, hold: Duration) -> Self {
        Self::new("claim", id)
            .with(|call| call.text("timeline", queue).text("delay", hold.as_millis()))
    }

    pub(super) fn delete(id: OperationId) -> Self {
        Self::new("delete", id)
    }

    /// Changes nothing. To apply it is to repair the operation's hints.
    pub(super) fn look(id: OperationId) -> Self {
        Self::new("look", id)
    }

    pub(super) fn lane(self, lane: Lane) -> Self {
        Self { lane, ..self }
    }

    pub(super) fn due_in(self, timeline: Place, delay: Duration) -> Self {
        let change =
            self.with(|it| it.text("timeline", &timeline).text("delay", delay.as_millis()));
        Self { timeline: Some((timeline, delay)), ..change }
    }

    fn with(self, add: impl FnOnce(Call<'a>) -> Call<'a>) -> Self {
        Self { call: add(self.call), ..self }
    }

    fn saving(self, save: &'a Save) -> Self {
        self.state(&save.state, &save.checkpoints).with(|call| {
            call.text("expects", save.expects.version())
                .flag("expects_no_lease", matches!(save.expects, Expects::Unleased(_)))
        })
    }

    fn state(mut self, state: &'a State, checkpoints: &'a Checkpoints) -> Self {
        let list = state.list.map(|list| Place::listing(Among::List(list)));
        let tag = |tag: &u64| Place::listing(Among::Tag(*tag));
        let tags: Option<Vec<_>> = state.tags.as_ref().map(|tags| tags.iter().map(tag).collect());
        self.listings = list.iter().chain(tags.iter().flatten()).cloned().collect();
        let change = match state.next {
            Next::Leased { queue, lease: delay } | Next::Due { queue, after: delay } => {
                self.due_in(Place::queue(queue), delay)
            }
            Next::Deleted { after } => self.due_in(Place::deletions(), after),
            Next::Idle => self,
        };
        change.with(|call| {
            let call = call
                .text("version", state.version)
                .bytes("body", &*state.body)
                .flag("has_lease", matches!(state.next, Next::Leased { .. }))
                .optional("list", list)
                .optional("tags", tags.as_deref().map(Place::join))
                .flag("holds_subject", state.holds_subject)
                .text("position", checkpoints.first);
            checkpoints.bodies.iter().fold(call, |call, body| call.bytes("checkpoint", &**body))
        })
    }

    fn record(self, record: &'a KeyRecord) -> Self {
        let (key, lifetime) = (key(self.id.key), millis(record.lifetime));
        self.with(|call| {
            call.keys([key]).bytes("record", &*record.record).text("lifetime", lifetime)
        })
    }

    /// Makes the change, and brings the index up to date.
    pub(super) async fn apply(&self, store: &RedisStore) -> Result<Outcome, Failure> {
        if let Some(outcome) = self.apply_at_once(store).await? {
            return Ok(outcome);
        }
        let mut above = 0;
        for _ in 0..MOST_TRIES {
            let (ticket, places) = self.announce(store, above).await?;
            let sent = match self.subject {
                Some(subject) => self.send_for_subject(store, ticket, subject).await?,
                None => self.send(store, Some(ticket)).await?,
            };
            if sent.outcome == Outcome::Unannounced {
                above = sent.above;
                continue;
            }
            if sent.is_confirmed {
                // The outcome stands whatever becomes of this, which the sweeper can do too.
                let _ = self.settle(store, ticket, &places, sent.head.as_ref()).await;
            }
            return sent.outcome();
        }
        Err(Failure::Contended)
    }

    /// Applies it in one script, or gives `None` if that cannot be done.
    pub(super) async fn apply_at_once(
        &self,
        store: &RedisStore,
    ) -> Result<Option<Outcome>, Failure> {
        let call = self.call.clone().step("change_at_once").in_any_slots();
        let call = call.text("index", Part::of(self.id.key).key(""));
        let Some(reply) = call.write_at_once(store, self.lane).await? else { return Ok(None) };
        let is_confirmed = reply.confirmed;
        parse::<Outcome>(reply)?.confirmed(is_confirmed).map(Some)
    }

    /// The step `change` alone. Without a ticket, it is for a verb that needs no new hint.
    pub(super) async fn send(
        &self,
        store: &RedisStore,
        ticket: Option<Ticket>,
    ) -> Result<Sent, Failure> {
        self.send_call(store, self.call.clone().optional("ticket", ticket)).await
    }

    async fn send_call(&self, store: &RedisStore, call: Call<'_>) -> Result<Sent, Failure> {
        let reply = call.write(store, self.lane).await?;
        let is_confirmed = reply.confirmed;
        let (outcome, head, above) = parse(reply)?;
        Ok(Sent { outcome, head, above, is_confirmed })
    }

    /// A `begin` is sent even if its subject is taken, since it may be a resend or a conflict.
    async fn send_for_subject(
        &self,
        store: &RedisStore,
        ticket: Ticket,
        subject: Subject,
    ) -> Result<Sent, Failure> {
        let entry = Entry { id: self.id, ticket };
        let is_reserved = subjects::reserve(store, subject, entry).await?;
        let call = self.call.clone().text("ticket", ticket).flag("is_subject_taken", !is_reserved);
        let sent = self.send_call(store, call).await?;
        if is_reserved && sent.is_confirmed {
            // If this fails, whoever next needs the subject does it.
            let _ = subjects::conclude(store, subject, entry, sent.head.as_ref()).await;
        }
        Ok(sent)
    }

    fn index_call(&self, step: &'static str, places: impl Iterator<Item = Place>) -> Call<'a> {
        let part = Part::of(self.id.key);
        let call = Call::new(step).id(self.id).text("index", part.key(""));
        call.keys([part.key("pending"), part.key("places")]).keys(places.map(|it| part.key(it)))
    }

    /// Returns the ticket, and the names of all that may now point to the operation.
    async fn announce(
        &self,
        store: &RedisStore,
        above: Ticket,
    ) -> Result<(Ticket, String), Failure> {
        let timeline = self.timeline.as_ref().map(|(timeline, _)| timeline);
        let call = self
            .index_call("announce", timeline.into_iter().chain(&self.listings).cloned())
            .text("above", above)
            .optional("timeline", timeline)
            .optional("delay", self.timeline.as_ref().map(|(_, delay)| delay.as_millis()))
            .text("listings", Place::join(&self.listings))
            .optional("subject", self.subject);
        parse(call.write(store, self.lane).await?.confirmed()?)
    }

    async fn settle(
        &self,
        store: &RedisStore,
        ticket: Ticket,
        places: &str,
        head: Option<&Head>,
    ) -> Result<(), Failure> {
        let kept = head.and_then(|head| head.subject);
        for subject in places.split_whitespace().filter_map(Subject::parse) {
            if Some(subject) != kept {
                subjects::forget(store, subject, Entry { id: self.id, ticket }).await?;
            }
        }
        let present = head.into_iter().flat_map(|it| it.timeline.iter().chain(&it.listings));
        let touched = Place::split(places).chain(present.cloned());
        let mut call = self.index_call("settle", touched).text("ticket", ticket);
        if let Some(head) = head {
            call = call
                .optional("timeline", head.timeline.as_ref())
                .text("due", head.due)
                .text("listings", Place::join(&head.listings))
                .text("began_at", head.position.began_at)
                .optional("subject", head.subject);
        }
        // A failover that undoes this leaves the operation pending, so it waits for no replica.
        let lane = if self.lane == Lane::Renewal { Lane::Renewal } else { Lane::Plain };
        call.write(store, lane).await.map(drop)
    }
}
