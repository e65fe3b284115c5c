//! Several drivers on one database, and what only one driver does.

use idem_runtime::{StoreError, testing::check_standby};
use idem_tests::{MySql, Postgres, eventually};

use crate::{
    bank::{App, Bank, Database, Gate, INSERT},
    drivers::{
        Cancel, Pool, Step,
        diesel::{Diesel, DieselBb8},
        sea_orm::SeaOrm,
        sqlx::{v08::Sqlx as Sqlx08, v09::Sqlx as Sqlx09},
        tokio_postgres::TokioPostgres,
    },
};

#[tokio::test]
async fn drivers_on_one_database_block_and_replay_each_other() {
    let bank = Bank::open::<Diesel>(Database::Postgres).await;
    let apps = [
        bank.app::<Diesel>(),
        bank.app::<SeaOrm>(),
        bank.app::<Sqlx08>(),
        bank.app::<Sqlx09>(),
        bank.app::<TokioPostgres>(),
    ];
    for (key, owner) in apps.iter().enumerate() {
        for path in ["/orders", "/plain"] {
            let gate = Gate::new();
            let running = owner.post(path).key(key).held_by(&gate).spawn();
            gate.holds(1).await;
            for app in &apps {
                app.post(path).key(key).await.refused(409, "in_progress");
            }
            gate.open();
            let first = running.await.unwrap().ran(201);
            for app in &apps {
                app.post(path).key(key).await.replays(&first);
            }
        }
    }
    assert_eq!(bank.entries().await, apps.len() as i64);
}

#[tokio::test]
async fn a_claim_does_not_vanish_in_a_transaction_that_sqlx08_leaked() {
    let bank = Bank::open::<Sqlx08>(Database::Postgres).await;
    let pool = Sqlx08::open(&bank.url, 1, None);
    let mut connection = pool.0.acquire().await.unwrap();
    let cancel = Cancel::after(0);
    while !cancel.happened() {
        cancel.run(sqlx::Connection::begin(&mut *connection)).await;
    }
    drop(connection);
    assert!(pool.execute(INSERT).await);
    assert_eq!(bank.entries().await, 0, "sqlx no longer leaks the transaction");

    let app = App::on(pool, |store| store);
    let first = app.post("/plain").await.ran(201);
    bank.app::<Sqlx08>().post("/plain").await.replays(&first);
    app.post("/orders").answering(500, None).await.ran(500);
    assert_eq!(bank.entries().await, 1);
}

#[tokio::test]
async fn sqlx08_lends_its_transaction_to_a_repository() {
    async fn save(transaction: &mut sqlx::Transaction<'_, sqlx::Postgres>) -> sqlx::Result<()> {
        sqlx::query(INSERT).execute(&mut **transaction).await.map(drop)
    }

    let bank = Bank::open::<Sqlx08>(Database::Postgres).await;
    let app = bank.app::<Sqlx08>();
    for _ in 0..2 {
        let work = async |mut tx: idem_sqlx08::Tx| save(tx.as_transaction()).await;
        app.idempotency.once("save", 1).run_with_tx(work).await.unwrap();
    }
    assert_eq!(bank.entries().await, 1);
}

#[tokio::test]
async fn the_tx_of_another_driver_is_refused() {
    let bank = Bank::open::<Diesel>(Database::Postgres).await;
    let mut app = bank.app::<Diesel>();
    app.idempotency = bank.app::<TokioPostgres>().idempotency;
    app.post("/orders").await.refused(500, "misconfigured");
}

#[test]
fn sea_orm_without_a_database_is_refused_with_the_cause() {
    let error = idem_sea_orm::store(sea_orm::DatabaseConnection::default()).unwrap_err();
    assert!(error.to_string().contains("needs a real connection"), "{error}");
}

/// This is how a loco app is tested, and the pool then has one connection.
#[tokio::test]
async fn sea_orm_works_on_sqlite_in_memory() {
    let pool = SeaOrm(sea_orm::Database::connect("sqlite::memory:").await.unwrap());
    assert!(pool.execute("CREATE TABLE ledger (entry int)").await);
    let app = App::on(pool, |store| store);
    app.store.migrate().await.unwrap();
    app.post("/orders").answering(500, None).await.ran(500);
    let first = app.post("/orders").await.ran(201);
    app.post("/orders").await.replays(&first);
    app.post("/plain").await.ran(201);
}

#[tokio::test]
async fn diesel_never_commits_half_of_a_cancelled_nested_transaction() {
    let bank = Bank::open::<Diesel>(Database::Postgres).await;
    let app = bank.app::<Diesel>();
    Cancel::at_each_wait(async |cancel| {
        let before = bank.entries().await;
        let nested = Box::new(Step::Nested(vec![Step::Sql(INSERT), Step::Sql(INSERT)]));
        let reply = app.post("/orders").keyless().then([Step::Cancelled(cancel, nested)]).await;
        let outcome = (reply.status, bank.entries().await - before);
        assert!(matches!(outcome, (201, 1 | 3) | (503, 0)), "{outcome:?}");
    })
    .await;
}

#[tokio::test]
async fn every_driver_keeps_the_contract_on_a_stale_standby() {
    async fn check<P: Pool>(primary: &Postgres, standby: &Postgres) {
        let [store, stale] = [primary, standby].map(|it| P::open(&it.url(), 2, None).store());
        check_standby(store, stale, async || standby.pause_replay(true).await).await;
        standby.pause_replay(false).await;
    }

    let primary = Postgres::start().await;
    Sqlx09::open(&primary.url(), 1, None).store().migrate().await.unwrap();
    let standby = primary.standby().await;
    check::<Diesel>(&primary, &standby).await;
    check::<DieselBb8>(&primary, &standby).await;
    check::<SeaOrm>(&primary, &standby).await;
    check::<Sqlx08>(&primary, &standby).await;
    check::<TokioPostgres>(&primary, &standby).await;

    let writable = format!("{}&target_session_attrs=read-write", standby.url());
    let error = TokioPostgres::open(&writable, 1, None).store().check().await.unwrap_err();
    assert!(matches!(error, StoreError::Denied(_)), "{error}");
}

#[tokio::test]
async fn sea_orm_on_mysql_keeps_the_contract_on_a_stale_replica() {
    let (primary, replica) = MySql::with_replica().await;
    let [pool, stale] = [&primary, &replica].map(|it| SeaOrm::open(&it.url(), 2, None));
    pool.store().migrate().await.unwrap();
    let has_table = async || stale.execute("SELECT 1 FROM idempotency_records").await.then_some(());
    eventually("the replica has the table", has_table).await;
    check_standby(pool.store(), stale.store(), async || replica.run("STOP REPLICA").await).await;
}
