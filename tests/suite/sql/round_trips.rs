//! How many round trips Idem adds to a transaction. On a hosted database, each takes a millisecond.

macro_rules! counts {
    ($module:ident: $server:ident, $store:ident, $tx:ty, added: $first:literal, added_to_a_step: $step:literal) => {
        mod $module {
            use std::time::Duration;

            use idem_runtime::{Idempotency, Steps, $store};
            use idem_tests::{Proxy, $server};

            use crate::harness::pool_of;

            const WORK: &str = "SELECT 1";

            async fn work(tx: &mut $tx) -> sqlx::Result<()> {
                sqlx::query(WORK).execute(&mut **tx).await.map(drop)
            }

            /// The fewest of several tries, since a first use prepares its statements.
            async fn trips(link: &Proxy, settle: impl AsyncFn(), run: impl AsyncFn(u8)) -> usize {
                let mut fewest = usize::MAX;
                for key in 0..10 {
                    settle().await;
                    let before = link.requests();
                    run(key).await;
                    settle().await;
                    fewest = fewest.min(link.requests() - before);
                }
                fewest
            }

            #[tokio::test]
            async fn round_trips_of_a_first_request_a_replay_and_a_step() {
                let url = $server::shared_database().await;
                let link = Proxy::to(reqwest::Url::parse(&url).unwrap().port().unwrap()).await;
                let pool = pool_of(1, &link.reroute(&url));
                let store = $store::new(pool.clone());
                store.migrate().await.unwrap();
                let idempotency = Idempotency::new(store);
                // The pool pings a connection as it comes back.
                let settle = async || {
                    while pool.num_idle() < pool.size() as usize {
                        tokio::time::sleep(Duration::from_millis(1)).await;
                    }
                };

                let bare = async |_| {
                    let mut transaction = pool.begin().await.unwrap();
                    sqlx::query(WORK).execute(&mut *transaction).await.unwrap();
                    transaction.commit().await.unwrap();
                };
                let protected = async |key: u8| {
                    let once = idempotency.once("work", key);
                    once.run_with_tx(async |mut tx: $tx| work(&mut tx).await).await.unwrap();
                };
                let in_steps = |count: u8| {
                    let idempotency = &idempotency;
                    async move |key: u8| {
                        let once = idempotency.once("steps", format!("{count}-{key}"));
                        let run = once.run_with_steps(async move |mut steps: Steps| {
                            for step in 0..count {
                                steps
                                    .commit(&step.to_string(), async |tx: &mut $tx| work(tx).await)
                                    .await?;
                            }
                            Ok::<_, sqlx::Error>(())
                        });
                        run.await.unwrap();
                    }
                };
                let bare = trips(&link, settle, bare).await;
                let first = trips(&link, settle, protected).await;
                let replay = trips(&link, settle, protected).await;
                // An operation ends with some upkeep, which may fall inside a count or after it.
                let short = trips(&link, settle, in_steps(1)).await;
                let step = (trips(&link, settle, in_steps(21)).await - short + 10) / 20;
                assert_eq!((first - bare, replay, step - bare), ($first, 1, $step));
            }
        }
    };
}

counts!(postgres: Postgres, PostgresStore, idem_runtime::Tx, added: 2, added_to_a_step: 1);
// One of each is the rollback that sqlx sends after the response, which finds nothing to do.
counts!(mysql: MySql, MySqlStore, idem_runtime::mysql::Tx, added: 4, added_to_a_step: 3);
