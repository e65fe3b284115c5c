//! The recipes of `docs/queues.md`.

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use idem_runtime::{Failure, Idempotency, OnceError, Outcome, Refusal, Saga, Steps, Store, Tx};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The longest that the queue keeps a message, dead letters included.
const RETENTION: Duration = Duration::from_secs(14 * 24 * 60 * 60);

struct Deposit {
    /// Chosen by the producer, so that every copy of the message has the same one.
    id: String,
    account: i64,
    cents: i64,
}

fn for_this_service(store: impl Store) -> Idempotency {
    Idempotency::new(store).namespace("ledger").default_ttl(RETENTION)
}

async fn consume(idempotency: &Idempotency, deposit: Deposit) -> Verdict {
    let Deposit { id, account, cents } = deposit;
    let once = idempotency.once("deposit", id).fingerprint((account, cents));
    let booked = once.run_with_tx(async move |mut tx: Tx| {
        let add = sqlx::query("UPDATE balances SET cents = cents + $1 WHERE account = $2");
        add.bind(cents).bind(account).execute(&mut *tx).await.map(drop)
    });
    verdict(booked.await)
}

/// What to tell the queue.
#[derive(Debug, PartialEq)]
enum Verdict {
    Acknowledge,
    DeliverAgain,
    DeadLetter,
}

fn verdict<T, E>(result: Result<T, OnceError<E>>) -> Verdict {
    match result {
        Ok(_) | Err(OnceError::Refused(Refusal::ResponseNotStored { .. })) => Verdict::Acknowledge,
        Err(OnceError::Refused(refusal)) if !refusal.is_temporary() => Verdict::DeadLetter,
        Err(_) => Verdict::DeliverAgain,
    }
}

#[derive(Serialize, Deserialize)]
struct Payout {
    id: String,
    cents: u64,
}

impl Saga for Payout {
    const NAME: &'static str = "payout";
    type State = Bank;
    type Answer = ();

    async fn run(&self, bank: &Bank, steps: &mut Steps) -> Result<Outcome<()>, Failure> {
        steps.run("transfer", async move |key| bank.transfer(key, self.cents).await).await?;
        Ok(Outcome::Finished(()))
    }

    async fn then(&self, bank: &Bank, steps: &mut Steps) -> Result<(), Failure> {
        Ok(steps.run("advice", async move |key| bank.send_advice(key, &self.id).await).await?)
    }

    async fn undo(&self, _: &Bank, _: &mut Steps) -> Result<(), Failure> {
        Err(Failure::park("A transfer cannot be recalled. Ask the bank whether it was made."))
    }
}

fn with_payouts(idempotency: Idempotency, bank: Bank) -> Idempotency {
    idempotency.saga::<Payout>(bank)
}

async fn consume_payout(idempotency: &Idempotency, payout: Payout) -> Verdict {
    let once = idempotency.once("payout", &payout.id);
    verdict(once.run_with_steps(|steps| steps.start(payout)).await)
}

/// Ignores its idempotency keys, so that a step which ran again would show.
#[derive(Clone, Default)]
struct Bank {
    transfers: Arc<Mutex<Vec<u64>>>,
    advices: Arc<Mutex<Vec<String>>>,
    is_open: Arc<AtomicBool>,
}

impl Bank {
    async fn transfer(&self, _key: Uuid, cents: u64) -> io::Result<()> {
        self.is_open.load(SeqCst).then_some(()).ok_or(io::ErrorKind::TimedOut)?;
        self.transfers.lock().unwrap().push(cents);
        Ok(())
    }

    async fn send_advice(&self, _key: Uuid, payout: &str) -> io::Result<()> {
        self.advices.lock().unwrap().push(payout.to_owned());
        Ok(())
    }
}

mod tests {
    use futures_util::future::join_all;
    use idem_runtime::{MemoryStore, PostgresStore};
    use idem_tests::Postgres;
    use sqlx::Executor;
    use tokio::time::sleep;

    use super::*;
    use crate::harness::pool;

    #[tokio::test]
    async fn a_message_that_fails_and_then_comes_many_times_is_booked_once() {
        let pool = pool(&Postgres::shared_database().await);
        let store = PostgresStore::new(pool.clone());
        store.migrate().await.unwrap();
        let idempotency = for_this_service(store);
        let deliver = |cents| consume(&idempotency, Deposit { id: "m1".into(), account: 7, cents });

        assert_eq!(deliver(500).await, Verdict::DeliverAgain);
        pool.execute("CREATE TABLE balances AS SELECT 7 AS account, 0 AS cents").await.unwrap();
        assert!(join_all([500; 4].map(deliver)).await.contains(&Verdict::Acknowledge));
        assert_eq!(deliver(500).await, Verdict::Acknowledge);
        assert_eq!(deliver(900).await, Verdict::DeadLetter);
        let nameless = Deposit { id: String::new(), account: 7, cents: 1 };
        assert_eq!(consume(&idempotency, nameless).await, Verdict::DeadLetter);
        pool.fetch_one("SELECT FROM balances WHERE cents = 500").await.unwrap();
    }

    async fn never_runs<T>() -> io::Result<T> {
        panic!("a finished message ran again")
    }

    #[tokio::test]
    async fn a_finished_message_whose_value_cannot_be_replayed_is_acknowledged() {
        let idempotency = for_this_service(MemoryStore::new());
        let once = |key| idempotency.once("report", key);

        once("large").run(async { io::Result::Ok("x".repeat(1_200_000)) }).await.unwrap();
        assert_eq!(verdict(once("large").run(never_runs::<String>()).await), Verdict::Acknowledge);

        once("retyped").run(async { io::Result::Ok(7) }).await.unwrap();
        assert_eq!(
            verdict(once("retyped").run(never_runs::<String>()).await),
            Verdict::Acknowledge
        );
    }

    #[tokio::test]
    async fn two_services_on_one_store_each_handle_a_message() {
        let store = MemoryStore::new();
        for (service, value) in [(Idempotency::new(store.clone()), 1), (for_this_service(store), 2)]
        {
            let handled = service.once("deposit", "m1").run(async move { io::Result::Ok(value) });
            assert_eq!(handled.await.unwrap(), value);
        }
    }

    /// Delivers a payout whose transfer fails.
    async fn stuck_payout() -> (Bank, impl AsyncFn() -> Verdict) {
        let bank = Bank::default();
        let idempotency = with_payouts(for_this_service(MemoryStore::new()), bank.clone());
        let deliver = async move || {
            consume_payout(&idempotency, Payout { id: "p1".into(), cents: 500 }).await
        };
        assert_eq!(deliver().await, Verdict::DeliverAgain);
        (bank, deliver)
    }

    #[tokio::test(start_paused = true)]
    async fn a_payout_is_finished_by_its_next_delivery_or_by_recovery() {
        for (pause, transfers_before) in [(0, 0), (120, 1)] {
            let (bank, deliver) = stuck_payout().await;
            bank.is_open.store(true, SeqCst);
            sleep(Duration::from_secs(pause)).await;
            assert_eq!(bank.transfers.lock().unwrap().len(), transfers_before);
            assert_eq!(deliver().await, Verdict::Acknowledge);
            sleep(Duration::from_secs(60)).await;
            assert_eq!(*bank.transfers.lock().unwrap(), [500]);
            assert_eq!(*bank.advices.lock().unwrap(), ["p1"]);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_payout_that_is_parked_goes_to_the_dead_letters() {
        let (bank, deliver) = stuck_payout().await;
        sleep(Duration::from_hours(4)).await;
        bank.is_open.store(true, SeqCst);
        assert_eq!(deliver().await, Verdict::DeadLetter);
        assert!(bank.transfers.lock().unwrap().is_empty());
        assert!(bank.advices.lock().unwrap().is_empty());
    }
}
