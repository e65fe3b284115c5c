//! Joins a `Steps` that was extracted before the claim to the owner that runs its handler.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::{dry_run::DryRun, handle::Steps, injector::CrashInjector, session::Session};
use crate::{refusal::Refusal, telemetry};

pub(crate) struct StepsSlot {
    /// The method and the route's pattern, or `once` and a name.
    pub(crate) route: Arc<str>,
    /// Its request's trace, until the operation takes that.
    pub(crate) traceparent: Mutex<Option<String>>,
    context: OnceLock<Context>,
    /// Once this is set, no step goes on, and the owner drops the handler.
    stop: SetOnce<Stop>,
    is_lent: AtomicBool,
    has_default_then: AtomicBool,
    pub(super) injector: Option<CrashInjector>,
}

/// What a `Steps` works on.
pub(super) enum Context {
    Owner(Arc<Session>),
    /// Its saga has an answer, and the handler only makes a response of that.
    Rendering(Arc<Rendering>),
    /// An operator wants to know where its saga stands.
    DryRun(Arc<DryRun>),
}

pub(super) struct Rendering {
    pub(super) seed: [u8; 16],
    pub(super) json: Bytes,
    /// The handler has been given the answer.
    pub(super) is_read: AtomicBool,
}

/// Why a handler's steps cannot go on.
#[derive(Clone, Debug)]
pub(super) enum Stop {
    Failed(Refusal),
    OutOfTime,
    /// A step is still running long after the deadline.
    Hung,
    /// An operator or a cancel has asked for the undo.
    UndoRequested,
    /// The key has an unfinished operation, and this record of it is to be written again.
    KeyWasLost(Arc<[u8]>),
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Failed(refusal)
    }
}

impl StepsSlot {
    pub(crate) fn new(route: Arc<str>, injector: Option<CrashInjector>) -> Arc<Self> {
        Arc::new(Self {
            route,
            traceparent: None.into(),
            context: OnceLock::new(),
            stop: SetOnce::new(),
            is_lent: false.into(),
            has_default_then: false.into(),
            injector,
        })
    }

    /// A slot for one try without a client.
    pub(super) fn owned_by(session: &Arc<Session>, route: &Arc<str>) -> Arc<Self> {
        let slot = Self::new(Arc::clone(route), None);
        slot.bind(Context::Owner(Arc::clone(session)));
        slot
    }

    /// A slot serves one try, so it is bound once.
    pub(super) fn bind(&self, context: Context) {
        let _ = self.context.set(context);
    }

    /// `None` while another `Steps` has the slot.
    pub(crate) fn lend(self: &Arc<Self>) -> Option<Steps> {
        (!self.is_lent.swap(true, SeqCst)).then(|| Steps(Arc::clone(self)))
    }

    pub(super) fn give_back(&self) {
        self.is_lent.store(false, SeqCst);
    }

    pub(super) fn context(&self) -> &Context {
        self.context.get().expect("`Steps` was used before the handler started; use it in the body")
    }

    /// `None` if the handler only renders an answer, and in a dry run.
    pub(super) fn session(&self) -> Option<&Session> {
        match self.context() {
            Context::Owner(session) => Some(session),
            Context::Rendering(_) | Context::DryRun(_) => None,
        }
    }

    pub(super) fn note_default_then(&self) {
        self.has_default_then.store(true, SeqCst);
    }

    /// Whether a default `then` has been called since this was last asked.
    pub(super) fn take_default_then(&self) -> bool {
        self.has_default_then.swap(false, SeqCst)
    }

    /// Runs a handler or a saga's method until it returns, one of its steps cannot go on, or it is
    /// far past its deadline.
    pub(super) async fn until_stopped<T>(&self, work: impl Future<Output = T>) -> Result<T, Stop> {
        // If this future is dropped, the key is released, so a `Steps` in another task must stop too.
        let _open = self.close_on_drop();
        let overrun = async {
            match self.session() {
                Some(session) => session.overrun().await,
                None => std::future::pending().await,
            }
        };
        let output = tokio::select! {
            biased;
            _ = self.stop.wait() => None,
            output = work => Some(output),
            () = overrun => {
                let _ = self.stop.set(Stop::Hung);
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

    fn close_on_drop(&self) -> impl Sized {
        struct Open<'a>(&'a StepsSlot);

        impl Drop for Open<'_> {
            fn drop(&mut self) {
                self.0.close();
            }
        }

        Open(self)
    }

    /// Runs `action`, whose error stops the operation. Once that has stopped, this never returns.
    pub(super) async fn or_stop<T, E: Into<Stop>>(
        &self,
        action: impl Future<Output = Result<T, E>>,
    ) -> T {
        if !self.stop.initialized() {
            match action.await {
                Ok(value) if !self.stop.initialized() => return value,
                // This `Steps` is in another task, and its handler has ended meanwhile.
                Ok(_) => {}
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
}
