//! The engine's side of the store: one deadline for a call, resends within it, and sealing.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::poll_immediate;
use tokio::time::{Instant, sleep, timeout_at};

use super::Engine;
use crate::{
    background::Backoff,
    identity::RecordId,
    record::{self, Record, Unreadable},
    store::{Entry, Put, Source, StoreError, Write},
    telemetry::StoreTimer,
};

const RESENDS: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(200));

/// Whether the same call may well succeed in a moment.
pub(super) fn is_transient(error: &StoreError) -> bool {
    matches!(
        error,
        StoreError::Unreachable(_)
            | StoreError::Interrupted(_)
            | StoreError::Failed(_)
            | StoreError::Busy(_)
            | StoreError::ReadOnly(_)
    )
}

impl Engine {
    pub(crate) fn write<'a>(
        &'a self,
        put: Put<'a>,
    ) -> impl Future<Output = Result<Write, StoreError>> {
        self.call("write", move || self.store.write(put))
    }

    pub(crate) async fn read(
        &self,
        id: RecordId,
        source: Source,
    ) -> Result<Option<Entry>, StoreError> {
        self.call("read", || self.store.read(id, source)).await
    }

    pub(crate) async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.call("remove", || self.store.remove(id, prefix)).await
    }

    /// Sends a call until it is answered or `store_timeout` has passed. The error is that of the
    /// last send, so an earlier one may have taken effect whatever it says.
    pub(super) async fn call<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        name: &'static str,
        send: impl Fn() -> F,
    ) -> Result<T, StoreError> {
        let _timer = StoreTimer::start(name);
        let mut first = pin!(send());
        // A store that answers at once costs no timer.
        let (error, deadline) = match poll_immediate(&mut first).await {
            Some(Ok(answer)) => return Ok(answer),
            Some(Err(error)) => (error, Instant::now() + self.store_timeout),
            None => {
                let deadline = Instant::now() + self.store_timeout;
                match timeout_at(deadline, first).await.map_err(|_| self.timed_out())? {
                    Ok(answer) => return Ok(answer),
                    Err(error) => (error, deadline),
                }
            }
        };
        Box::pin(self.resend(error, deadline, send)).await
    }

    async fn resend<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        mut error: StoreError,
        deadline: Instant,
        send: impl Fn() -> F,
    ) -> Result<T, StoreError> {
        let mut backoff = RESENDS;
        let mut sent = deadline - self.store_timeout;
        loop {
            // A send that the deadline cuts short leaves a doubt to clear up, and may cost a
            // connection. In a flood, that work would crowd out the calls that could succeed.
            let needed = sent.elapsed() + self.store_timeout / 4;
            let has_time = |wait: Duration| Instant::now() + wait + needed < deadline;
            let pause = backoff.pause();
            if !is_transient(&error) || !has_time(pause) {
                return Err(error);
            }
            sleep(pause).await;
            // Check the deadline again: under load the sleep can overrun it.
            if !has_time(Duration::ZERO) {
                return Err(error);
            }
            sent = Instant::now();
            error = match timeout_at(deadline, send()).await.map_err(|_| self.timed_out())? {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
        }
    }

    pub(super) fn timed_out(&self) -> StoreError {
        StoreError::Interrupted(format!("timed out after {:?}", self.store_timeout).into())
    }

    #[cfg_attr(not(feature = "encryption"), expect(unused_variables))]
    pub(super) fn seal(&self, id: RecordId, finished: Arc<[u8]>) -> Arc<[u8]> {
        #[cfg(feature = "encryption")]
        if let Some(keyring) = &self.keyring {
            return keyring.seal(id, &finished);
        }
        finished
    }

    pub(crate) fn open(&self, id: RecordId, stored: Bytes) -> Result<Record, Unreadable> {
        record::decode(self.unseal(id, stored)?)
    }

    #[cfg_attr(not(feature = "encryption"), expect(unused_variables))]
    pub(super) fn unseal(&self, id: RecordId, stored: Bytes) -> Result<Bytes, Unreadable> {
        #[cfg(feature = "encryption")]
        if let Some(keyring) = &self.keyring
            && stored.starts_with(&record::SEALED_PREFIX)
        {
            return keyring.open(id, &stored).ok_or(Unreadable::Sealed);
        }
        Ok(stored)
    }
}
