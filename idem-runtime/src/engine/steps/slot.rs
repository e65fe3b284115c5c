//! Joins a `Steps` that was extracted before the claim to the owner that runs its handler.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use tokio::sync::SetOnce;

use super::{handle::Steps, session::Session};
use crate::{refusal::Refusal, telemetry};

pub(crate) struct StepsSlot {
    /// The method and the route's pattern, or `once` and a name.
    pub(crate) route: Arc<str>,
    pub(super) session: OnceLock<Session>,
    /// Once this is set, no step goes on, and the owner drops the handler.
    stop: SetOnce<Stop>,
    is_lent: AtomicBool,
    pub(super) saboteur: Option<Saboteur>,
}

/// Why a handler's steps cannot go on.
#[derive(Clone, Debug)]
pub(super) enum Stop {
    Failed(Refusal),
    OutOfTime,
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Failed(refusal)
    }
}

/// Says whether a test wants the operation to stop at this moment of this step.
#[derive(Clone)]
pub(crate) struct Saboteur(pub(crate) Arc<Strikes>);

type Strikes = dyn Fn(&str, Moment) -> bool + Send + Sync;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Moment {
    BeforeCheckpoint,
    AfterCheckpoint,
}

impl StepsSlot {
    pub(crate) fn new(route: Arc<str>, saboteur: Option<Saboteur>) -> Arc<Self> {
        let (session, stop, is_lent) = (OnceLock::new(), SetOnce::new(), false.into());
        Arc::new(Self { route, session, stop, is_lent, saboteur })
    }

    /// `None` while another `Steps` has the slot.
    pub(crate) fn lend(self: &Arc<Self>) -> Option<Steps> {
        (!self.is_lent.swap(true, SeqCst)).then(|| Steps(Arc::clone(self)))
    }

    pub(super) fn give_back(&self) {
        self.is_lent.store(false, SeqCst);
    }

    pub(super) fn session(&self) -> &Session {
        self.session.get().expect("`Steps` was used before the handler started; use it in the body")
    }

    /// Runs a handler or a function until it returns, one of its steps cannot go on, or it is far
    /// past its deadline.
    pub(super) async fn until_stopped<T>(&self, work: impl Future<Output = T>) -> Result<T, Stop> {
        let output = tokio::select! {
            biased;
            _ = self.stop.wait() => None,
            output = work => Some(output),
            () = self.session().overrun() => {
                let _ = self.stop.set(Stop::OutOfTime);
                None
            }
        };
        match output.filter(|_| self.close()) {
            None => Err(self.stop.wait().await.clone()),
            Some(_) if self.is_lent.load(SeqCst) => Err(Stop::Failed(telemetry::misconfigured(
                "`Steps` was kept past the handler's end: do not move it into a task or a response",
            ))),
            Some(output) => Ok(output),
        }
    }

    /// Stops every step, even of a `Steps` that has moved to another task. Says whether none had
    /// stopped before.
    fn close(&self) -> bool {
        self.stop.set(Refusal::Misconfigured.into()).is_ok()
    }

    pub(super) fn close_on_drop(&self) -> impl Sized {
        struct Open<'a>(&'a StepsSlot);

        impl Drop for Open<'_> {
            fn drop(&mut self) {
                self.0.close();
            }
        }

        Open(self)
    }

    /// Runs `action`, unless the operation has stopped. An error stops it, and this never returns.
    pub(super) async fn or_stop<T, E: Into<Stop>>(
        &self,
        action: impl Future<Output = Result<T, E>>,
    ) -> T {
        if !self.stop.initialized() {
            match action.await {
                Ok(value) => return value,
                // The first reason stands.
                Err(why) => drop(self.stop.set(why.into())),
            }
        }
        std::future::pending().await
    }

    /// Stops the operation if `write` is dropped, as by a timeout around its step. Nobody would
    /// know whether it has landed.
    pub(super) async fn uncancellable<T>(&self, write: impl Future<Output = T>) -> T {
        struct Unfinished<'a>(&'a StepsSlot);

        impl Drop for Unfinished<'_> {
            fn drop(&mut self) {
                if self.0.stop.set(Refusal::StoreUnavailable.into()).is_ok() {
                    tracing::warn!("a step was dropped while its checkpoint was being written");
                }
            }
        }

        let unfinished = Unfinished(self);
        let written = write.await;
        std::mem::forget(unfinished);
        written
    }

    pub(super) fn pass(&self, name: &str, moment: Moment) -> Result<(), Refusal> {
        match &self.saboteur {
            Some(Saboteur(strikes)) if strikes(name, moment) => Err(Refusal::StoreUnavailable),
            _ => Ok(()),
        }
    }
}
