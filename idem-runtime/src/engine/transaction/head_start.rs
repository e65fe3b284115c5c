//! Lets a `Tx` request begin its transaction without reading its key first.
//!
//! A transaction looks at its key anyway, so a new key gains nothing from an earlier read. That read
//! is there so that a replay needs no transaction. So it is only put off, and is still made if the
//! transaction is slow to begin or cannot, as when the app holds its whole pool.

use std::time::Duration;

use futures_util::{
    FutureExt,
    future::{BoxFuture, MaybeDone, maybe_done},
};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::Try;
use crate::{
    engine::{Engine, Mode, Task},
    store::{Begun, StoreError},
};

/// The longest that a replay waits for a transaction before it is read without one.
const HEAD_START: Duration = Duration::from_millis(20);

/// A request's first try at its transaction. It keeps its turn while the key is read.
///
/// The mutex is never locked, and only makes the future `Sync`.
pub(in crate::engine) struct HeadStart<'a>(
    Mutex<MaybeDone<BoxFuture<'a, Result<Try, StoreError>>>>,
);

impl<'a> HeadStart<'a> {
    /// `None` if the key is to be read first.
    pub(in crate::engine) fn new(engine: &'a Engine, task: &'a Task) -> Option<Self> {
        let is_wanted = task.mode == Mode::Transaction { binds: false }
            && engine.store.admission()?.expects_a_new_key();
        is_wanted.then(|| Self(maybe_done(engine.try_key(task, None, None).boxed()).into()))
    }

    /// Makes `read`, unless the transaction shows in time what the key holds.
    pub(in crate::engine) async fn or_read<T>(
        &mut self,
        read: impl Future<Output = T>,
    ) -> Option<T> {
        let trying = self.0.get_mut();
        let _ = timeout(HEAD_START, &mut *trying).await;
        if let MaybeDone::Done(Ok((Begun::Open(_) | Begun::Found(_), _))) = trying {
            return None;
        }
        let meanwhile = trying.then(|()| std::future::pending());
        tokio::select! {
            biased;
            reply = read => Some(reply),
            never = meanwhile => never,
        }
    }

    pub(in crate::engine) async fn finish(self) -> Result<Try, StoreError> {
        match self.0.into_inner() {
            MaybeDone::Future(trying) => trying.await,
            MaybeDone::Done(tried) => tried,
            MaybeDone::Gone => unreachable!("nothing else takes the output"),
        }
    }
}
