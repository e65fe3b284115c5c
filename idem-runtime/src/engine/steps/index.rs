//! Keeps the index of unfinished operations.
//!
//! An operation is listed before its first step can have an effect. Its entry is removed only
//! when it can never be needed again, so a removal may come late or twice. One that is lost is
//! made up for by the next survey.

use std::{collections::HashSet, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tracing::Instrument;

use crate::{
    engine::{Engine, decide},
    record::{self, State, Vacancy, step::Listing},
    refusal::Refusal,
    store::{Index, Source},
    telemetry,
};

/// How many keys a survey reads at once.
const AT_ONCE: usize = 16;

/// An operation that has begun its steps and has no answer.
pub(crate) struct Sighting {
    pub(crate) listing: Listing,
    /// `None` while it has an owner.
    pub(crate) idle: Option<Idle>,
}

pub(crate) struct Idle {
    pub(crate) vacancy: Vacancy,
    /// Since its last owner's last write of the key, by the store's clock.
    pub(super) duration: Duration,
    pub(super) record: Bytes,
}

impl Engine {
    pub(super) fn index(&self) -> Result<&dyn Index, Refusal> {
        self.store.index().ok_or_else(|| {
            telemetry::misconfigured(
                "the store has no index of unfinished operations: implement `Store::index`, or \
                 pass it on in a store that wraps another",
            )
        })
    }

    pub(super) async fn list(&self, listing: &Listing, lifetime: Duration) -> Result<(), Refusal> {
        let Some(index) = self.store.index() else { return Ok(()) };
        let (list, entry) = (Listing::list(&self.namespace), listing.encode());
        let put = || index.put(list, listing.origin.index_key, Arc::clone(&entry), lifetime);
        self.call("index", put).await.map_err(|error| telemetry::unavailable(listing.id, error))
    }

    pub(super) async fn unlist(&self, key: u64) {
        let Some(index) = self.store.index() else { return };
        let list = Listing::list(&self.namespace);
        if let Err(error) = self.call("index", || index.delete(list, key)).await {
            tracing::debug!(%error, "could not remove an entry from the index");
        }
    }

    pub(super) fn unlist_later(self: &Arc<Self>, key: u64) {
        if let Some(ticket) = self.jobs.unlistings.try_admit(0) {
            let engine = Arc::clone(self);
            let job = async move { engine.unlist(key).await }.in_current_span();
            ticket.spawn(self.jobs.in_flight.track_future(job));
        }
    }

    /// The unfinished operations, oldest first. It removes the entries of all others.
    ///
    /// An operation whose first owner died before its first checkpoint may be there twice.
    pub(crate) async fn survey(&self) -> Result<Vec<Sighting>, Refusal> {
        let (index, list) = (self.index()?, Listing::list(&self.namespace));
        let (mut sightings, mut seen, mut next) = (Vec::new(), HashSet::new(), Some(0));
        while let Some(cursor) = next {
            let page = self.call("index", || index.scan(list, cursor)).await;
            let page = page.map_err(|error| telemetry::unavailable("index", error))?;
            next = page.next;
            // An entry that does not read is left to the release that wrote it.
            let listings = page.entries.into_iter().filter_map(|entry| Listing::decode(entry).ok());
            let mut listings: Vec<_> = listings.collect();
            listings.retain(|listing| seen.insert(listing.origin.index_key));
            let sights = stream::iter(listings).map(|listing| self.sight(listing));
            let found: Vec<_> = sights.buffered(AT_ONCE).try_collect().await?;
            sightings.extend(found.into_iter().flatten());
        }
        sightings.sort_by_key(|sighting| sighting.listing.origin.began_at);
        Ok(sightings)
    }

    /// `None` for an operation that has finished, has expired or was forgotten.
    pub(super) async fn sight(&self, listing: Listing) -> Result<Option<Sighting>, Refusal> {
        let found = self.read(listing.id, Source::Any).await;
        let found = found.map_err(|error| telemetry::unavailable(listing.id, error))?;
        let is_listed = |record: &[u8]| {
            record::owner(record).is_some_and(|by| by.generation() == listing.generation)
        };
        let Some(entry) = found.filter(|entry| is_listed(&entry.record)) else {
            // A standby may not have the key yet, and nothing would list it again.
            let confirmed = self.read(listing.id, Source::Primary).await;
            if confirmed.is_ok_and(|found| !found.is_some_and(|entry| is_listed(&entry.record))) {
                self.unlist(listing.origin.index_key).await;
            }
            return Ok(None);
        };
        let (vacancy, lifetime) = match record::decode(entry.record.clone()).map(|r| r.state) {
            Ok(State::Vacant(vacancy)) => (vacancy, listing.ttl),
            Ok(State::Running { ttl, .. }) if !decide::is_leased(ttl, entry.remaining) => {
                (Vacancy::Crashed, ttl + listing.lease)
            }
            _ => return Ok(Some(Sighting { listing, idle: None })),
        };
        let duration = lifetime.saturating_sub(entry.remaining);
        Ok(Some(Sighting { listing, idle: Some(Idle { vacancy, duration, record: entry.record }) }))
    }
}
