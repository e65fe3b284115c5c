//! The Rust client that `docs/clients.md` shows, and a job that uses a journal as that page says.

use std::{error::Error, path::Path, time::Duration};

use idem_runtime::client::{FileJournal, Journal, Key, RetryMiddleware};
use reqwest_middleware::ClientWithMiddleware;

fn client() -> reqwest::Result<ClientWithMiddleware> {
    let http = reqwest::Client::builder().timeout(Duration::from_secs(10)).build()?;
    Ok(reqwest_middleware::ClientBuilder::new(http).with(RetryMiddleware::new()).build())
}

/// Your own records.
trait Books {
    fn is_paid(&self, id: u64) -> bool;
    fn mark_paid(&self, id: u64);
}

async fn pay_out(
    api: &str,
    directory: &Path,
    books: &impl Books,
    id: u64,
) -> Result<(), Box<dyn Error>> {
    let journal = FileJournal::open(directory).await?;
    let operation = format!("payout {id}");
    let key = journal.key(&operation).await?;

    if !books.is_paid(id) {
        let request = client()?.post(format!("{api}/payouts/{id}/send"));
        request.header(Key::HEADER, key).send().await?.error_for_status()?;
        books.mark_paid(id);
    }
    Ok(journal.settle(&operation).await?)
}

mod tests {
    use std::{
        cell::Cell,
        panic::AssertUnwindSafe,
        sync::atomic::{AtomicU32, Ordering::SeqCst},
    };

    use axum::{Router, http::StatusCode, routing::post};
    use futures_util::FutureExt;
    use idem_runtime::{Idempotency, idempotent};

    use super::*;
    use crate::support::serve;

    /// The job crashes the first time that it writes to these.
    #[derive(Default)]
    struct Fragile {
        writes: Cell<u32>,
    }

    impl Books for Fragile {
        fn is_paid(&self, _: u64) -> bool {
            self.writes.get() > 1
        }

        fn mark_paid(&self, _: u64) {
            assert_ne!(self.writes.replace(self.writes.get() + 1), 0);
        }
    }

    #[tokio::test]
    async fn a_payout_is_sent_once_through_a_502_a_crash_and_a_rerun() {
        static RUNS: AtomicU32 = AtomicU32::new(0);

        #[idempotent(scope = "global")]
        async fn send() -> StatusCode {
            if RUNS.fetch_add(1, SeqCst) == 0 { StatusCode::BAD_GATEWAY } else { StatusCode::OK }
        }

        let api = Router::new().route("/payouts/7/send", post(send)).layer(Idempotency::default());
        let api = format!("http://127.0.0.1:{}", serve(api).await);
        let (directory, books) = (tempfile::tempdir().unwrap(), Fragile::default());
        let job = || pay_out(&api, directory.path(), &books, 7);
        AssertUnwindSafe(job()).catch_unwind().await.unwrap_err();
        job().await.unwrap();
        job().await.unwrap();
        assert_eq!((RUNS.load(SeqCst), books.writes.get()), (2, 2));
    }
}
