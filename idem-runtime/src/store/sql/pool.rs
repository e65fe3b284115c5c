//! The store's own connections, which serve everything but handlers' transactions.
//!
//! The engine's admission queue keeps the wait here short. One place is reserved for renewals, so
//! that no other call can cost a handler its lease.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use super::driver::Session;

/// A connection that has been idle for longer is tested before its use.
const TEST_AFTER: Duration = Duration::from_millis(500);
/// Firewalls forget a quiet connection without telling either end.
const MAX_IDLE: Duration = Duration::from_secs(120);
/// This makes the pool follow a host name that has moved.
const MAX_AGE: Duration = Duration::from_secs(30 * 60);

/// Which places a call may take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lane {
    Shared,
    /// The reserved place, or a shared one if that is free first.
    Renewal,
}

pub(super) struct Pool<S> {
    shared: Arc<Semaphore>,
    reserved: Arc<Semaphore>,
    /// The one that was used last is at the end.
    idle: Arc<Mutex<Vec<Idle<S>>>>,
}

struct Idle<S> {
    session: S,
    opened: Instant,
    returned: Instant,
}

/// The right to have one connection open.
pub(super) struct Place<S> {
    idle: Arc<Mutex<Vec<Idle<S>>>>,
    /// When the connection in this place was opened.
    opened: Instant,
    _permit: OwnedSemaphorePermit,
}

impl<S: Session> Pool<S> {
    /// A pool with so many `shared` places, and the reserved one.
    pub(super) fn new(shared: usize) -> Self {
        let places = |count| Arc::new(Semaphore::new(count));
        Self { shared: places(shared), reserved: places(1), idle: Arc::default() }
    }

    pub(super) async fn place(&self, lane: Lane) -> Place<S> {
        let permit = tokio::select! {
            biased;
            permit = Arc::clone(&self.reserved).acquire_owned(), if lane == Lane::Renewal => permit,
            permit = Arc::clone(&self.shared).acquire_owned() => permit,
        };
        let _permit = permit.expect("the semaphores are never closed");
        Place { idle: Arc::clone(&self.idle), opened: Instant::now(), _permit }
    }

    pub(super) fn close_idle(&self) {
        self.idle.lock().clear();
    }
}

impl<S: Session> Place<S> {
    /// An idle connection that still works, if there is one.
    pub(super) async fn reuse(&mut self) -> Option<S> {
        let mut idle = {
            let mut all = self.idle.lock();
            all.retain(|it| it.returned.elapsed() < MAX_IDLE && it.opened.elapsed() < MAX_AGE);
            all.pop()?
        };
        if idle.returned.elapsed() > TEST_AFTER
            && idle.session.run_script("SELECT 1").await.is_err()
        {
            self.close_idle();
            return None;
        }
        self.opened = idle.opened;
        Some(idle.session)
    }

    pub(super) fn give_back(self, session: S) {
        if !session.is_borrowed() {
            self.idle.lock().push(Idle { session, opened: self.opened, returned: Instant::now() });
        }
    }

    /// For when one connection has failed. The others lead to the same server.
    pub(super) fn close_idle(&self) {
        self.idle.lock().clear();
    }
}
