//! The write of a running record, which is seen through even if its client leaves.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::time::timeout;
use tracing::Instrument;

use crate::{
    engine::{
        lease::Lease,
        withdraw::{withdraw, withdraw_answered},
    },
    store::{Condition, Priority, Put, StoreError, Write, memory::MemoryStore},
    telemetry::StoreTimer,
};

/// If it is dropped in the queue, that is the end of it. If it is dropped in flight, it waits for
/// its reply in the background and gives the key back. That takes one more call, whereas a claim in
/// doubt has to be watched for a whole lease.
pub(super) struct Sending {
    lease: Arc<Lease>,
    /// `None` once it has ended.
    call: Option<BoxFuture<'static, Result<Write, StoreError>>>,
}

impl Sending {
    pub(super) fn new(
        lease: &Arc<Lease>,
        replaces: Option<Bytes>,
        priority: Priority,
        has_peeked: bool,
    ) -> Self {
        let own = Arc::clone(lease);
        let call = Box::pin(async move {
            let calls = own.engine.calls(priority, own.task.caller());
            let calls = if has_peeked { calls } else { calls.without_resend_to_a_standby() };
            calls.send("write", || send(&own, replaces.as_deref(), priority)).await
        });
        Self { lease: Arc::clone(lease), call: Some(call) }
    }

    pub(super) async fn reply(&mut self) -> Result<Write, StoreError> {
        let written = self.call.as_mut().expect("it is awaited only once").await;
        self.call = None;
        written
    }

    /// Whether a send has had no reply, and so may have landed or may land yet.
    pub(super) fn is_in_doubt(&self) -> bool {
        self.lease.unanswered.lock().is_some()
    }
}

async fn send(
    lease: &Lease,
    replaces: Option<&[u8]>,
    priority: Priority,
) -> Result<Write, StoreError> {
    let unanswered = &lease.unanswered;
    // A resend has the same bytes, by which a store knows to make the first send durable.
    let earlier = unanswered.lock().clone();
    let (record, lifetime) = earlier.clone().unwrap_or_else(|| lease.running());
    // Set first, since a deadline drops this future without a reply.
    *unanswered.lock() = Some((Arc::clone(&record), lifetime));
    let written = lease.engine.store.write(put(lease, &record, lifetime, replaces, priority)).await;
    if !written.as_ref().is_err_and(StoreError::may_have_taken_effect) {
        *unanswered.lock() = earlier;
    }
    written
}

/// The same write to a store that leaves no doubt.
pub(super) fn write_at_once(
    memory: &MemoryStore,
    lease: &Lease,
    replaces: Option<&[u8]>,
    priority: Priority,
) -> Result<Write, StoreError> {
    let (_timer, (record, lifetime)) = (StoreTimer::start("write"), lease.running());
    memory.write_at_once(put(lease, &record, lifetime, replaces, priority))
}

fn put<'a>(
    lease: &Lease,
    record: &'a Arc<[u8]>,
    lifetime: Duration,
    replaces: Option<&'a [u8]>,
    priority: Priority,
) -> Put<'a> {
    let put = Put::new(lease.task.id(), record, lifetime);
    match replaces {
        Some(vacant) => put.condition(Condition::Prefix(vacant)).priority(priority),
        // A full store may refuse only a key that it does not have.
        None => put.condition(Condition::Absent).priority(Priority::New),
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        let Some(call) = self.call.take().filter(|_| self.is_in_doubt()) else { return };
        let lease = Arc::clone(&self.lease);
        // A call that has panicked must not be polled again.
        if std::thread::panicking() {
            return withdraw(lease);
        }
        let give_back = async move {
            let reply = timeout(lease.engine.store_timeout, call).await;
            if lease.unanswered.lock().is_some() {
                withdraw(lease);
            } else if let Ok(Ok(_)) = reply {
                withdraw_answered(lease).await;
            }
        };
        let Lease { engine, task, .. } = &*self.lease;
        let job = engine.jobs.in_flight.track_future(give_back.in_current_span());
        engine.jobs.pending_writes.admit().charged_to(task.caller().0).spawn(job);
    }
}
