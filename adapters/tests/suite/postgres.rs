//! What only PostgreSQL can do to a transaction, on each of its drivers.

use std::time::Duration;

use idem_runtime::{Isolation, StoreError, store::sql::SqlStore};
use idem_tests::{Link, PgBouncer, Postgres};

use crate::{
    bank::{App, Bank, Gate},
    drivers::{Pool, Step},
    pools::outlast_a_taken_pool,
};

fn database_name(bank: &Bank) -> &str {
    bank.url.rsplit('/').next().unwrap().split('?').next().unwrap()
}

async fn end_sessions(bank: &Bank) {
    let others = "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity
                  WHERE datname = current_database() AND pid <> pg_backend_pid()";
    bank.execute(others).await;
}

pub async fn success_is_never_reported_for_writes_that_did_not_commit<P: Pool>(bank: Bank) {
    bank.execute("ALTER TABLE ledger ADD UNIQUE (entry) DEFERRABLE INITIALLY DEFERRED").await;
    let app = bank.app::<P>();
    for (key, trouble) in
        ["SELECT 1/0", "ROLLBACK", "SELECT pg_terminate_backend(pg_backend_pid())"]
            .into_iter()
            .enumerate()
    {
        for call in [app.post("/orders").key(key), app.post("/orders").keyless()] {
            call.then([Step::Sql(trouble)]).await.refused(503, "store_unavailable");
        }
    }
    let deferred = app.post("/orders").then([Step::Sql("INSERT INTO ledger VALUES (1), (1)")]);
    assert_eq!((deferred.await.status, bank.entries().await), (500, 0));
    app.post("/orders").key(0).until_answered().await.ran(201);
}

pub async fn a_client_that_falls_silent_in_a_large_result_frees_its_key<P: Pool>(bank: Bank) {
    let (silent, link) = bank.app_behind_proxy::<P>().await;
    let gate = Gate::new();
    // A driver that prepares a statement first sends its text and the order to run it apart. So the
    // link is stalled only once the statement runs, and this lock holds its result back until then.
    bank.execute("SELECT pg_advisory_lock(1, 1)").await;
    let large = "SELECT pg_advisory_xact_lock(1, 1) || repeat('x', 1000000)
                 UNION ALL SELECT repeat('x', 1000000) FROM generate_series(1, 200)";
    let _stuck = silent.post("/long-leased").then([Step::Sql(large)]).held_by(&gate).spawn();
    let waits_for = async |event: &str| {
        let sessions = format!(
            "SELECT count(*) FROM pg_stat_activity
             WHERE datname = current_database() AND wait_event = '{event}'"
        );
        idem_tests::eventually(event, async || (bank.number(&sessions).await > 0).then_some(()))
            .await;
    };
    waits_for("advisory").await;
    link.set(Link::Stalled);
    bank.execute("SELECT pg_advisory_unlock(1, 1)").await;
    waits_for("ClientWrite").await;
    let retry = bank.app::<P>().post("/long-leased").until_answered();
    let retry = tokio::time::timeout(Duration::from_secs(40), retry).await;
    retry.expect("the key stayed locked for five leases").ran(201);
    assert_eq!(bank.entries().await, 1);
}

pub async fn a_handler_may_change_its_role_and_search_path<P: Pool>(bank: Bank) {
    bank.execute("CREATE SCHEMA acme; CREATE TABLE acme.ledger (entry int)").await;
    let call = bank.app::<P>().post("/orders").then([
        Step::Sql("SET LOCAL search_path TO acme"),
        Step::Sql("INSERT INTO ledger VALUES (1)"),
        Step::Sql("SET LOCAL ROLE pg_monitor"),
    ]);
    let first = call.clone().await.ran(201);
    call.await.replays(&first);
    assert_eq!(bank.number("SELECT count(*) FROM acme.ledger").await, 1);
}

pub async fn the_chosen_level_applies<P: Pool>(bank: Bank) {
    let serializable = |store: SqlStore| store.isolation(Isolation::Serializable);
    let note = "INSERT INTO ledger SELECT 1
                WHERE current_setting('transaction_isolation') = 'serializable'";
    let app = App::on(P::open(&bank.url, 1, None), serializable);
    app.post("/orders").then([Step::Sql(note)]).await.ran(201);
    assert!(app.execute(note).await);
    assert_eq!(bank.number("SELECT count(entry) FROM ledger").await, 1);
}

pub async fn own_connections_reach_the_schema_that_a_hook_chose<P: Pool>(bank: Bank) {
    bank.execute("CREATE SCHEMA acme; CREATE TABLE acme.ledger (entry int)").await;
    let pool = || P::open(&bank.url, 1, Some("SET search_path TO acme"));
    pool().store().migrate().await.unwrap();
    outlast_a_taken_pool(|| App::on(pool(), |store| store)).await;
    assert_eq!(bank.number("SELECT count(*) FROM public.idempotency_records").await, 0);
}

/// A session keeps the default that it started with, as it keeps the standby that it reached.
pub async fn no_handler_starts_on_a_standby_and_its_connections_are_shed<P: Pool>(bank: Bank) {
    let alter = format!("ALTER DATABASE {}", database_name(&bank));
    bank.execute(&format!("{alter} SET default_transaction_read_only = on")).await;
    let app = bank.app::<P>();
    app.post("/orders").answering(418, None).await.refused(503, "store_unavailable");
    bank.execute(&format!("{alter} RESET default_transaction_read_only")).await;
    // One refusal for each connection that the pool may have opened meanwhile.
    for _ in 0..3 {
        app.post("/orders").await;
    }
    assert_eq!(app.post("/orders").await.status, 201);
}

pub async fn a_refused_login_is_no_outage<P: Pool>(bank: Bank) {
    let role = database_name(&bank);
    bank.execute(&format!("CREATE ROLE {role} SUPERUSER LOGIN")).await;
    let url = bank.url.replace("idem@", &format!("{role}@"));
    let mut app = App::on(P::open(&url, 3, None), |store| store);
    app.post("/available").await.ran(201);
    bank.execute(&format!("ALTER ROLE {role} NOLOGIN")).await;
    end_sessions(&bank).await;
    // A link that breaks is an outage, so the pool gets to notice that first.
    let denied = async || {
        let error = app.store.check().await.unwrap_err().to_string();
        (error.contains("refused the login") && error.contains("not permitted")).then_some(())
    };
    idem_tests::eventually("the store names the cause", denied).await;
    app.idempotency = app.idempotency.store_timeout(Duration::from_secs(5));
    app.post("/available").await.refused(503, "store_unavailable");
}

pub async fn a_login_that_the_driver_gives_up_on_is_no_outage<P: Pool>() {
    let mut postgres = Postgres::start().await;
    // No driver speaks GSSAPI, and the URL holds no password.
    let rules = "host all kerberos 127.0.0.1/32 gss
                 host all forgetful 127.0.0.1/32 password
                 host all idem 127.0.0.1/32 trust";
    postgres.write_file("pg_hba.conf", rules);
    postgres.restart().await;
    for user in ["kerberos@", "forgetful@"] {
        let url = postgres.url().replace("idem@", user);
        let app = App::on(P::open(&url, 3, None), |store| store);
        let error = app.store.check().await.unwrap_err().to_string();
        assert!(error.contains("refused the login"), "{user}: {error}");
        app.post("/available").await.refused(503, "store_unavailable");
    }
}

/// Behind a transaction pooler, other clients would get what the store had set.
pub async fn own_connections_set_nothing_in_a_session_without_a_hook<P: Pool>(bank: Bank) {
    let note = "CREATE FUNCTION is_set() RETURNS bool LANGUAGE sql
                AS $$SELECT source = 'session' FROM pg_settings WHERE name = 'search_path'$$;
                ALTER TABLE idempotency_records ADD was_set bool DEFAULT is_set()";
    bank.execute(note).await;
    bank.app::<P>().post("/plain").await.ran(201);
    assert_eq!(bank.number("SELECT count(*) FROM idempotency_records WHERE NOT was_set").await, 1);
}

/// A proxy accepts the connection, and closes it where the answer to the request for TLS is due.
pub async fn a_dead_server_behind_a_proxy_is_an_outage<P: Pool>(_: Bank) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://idem@{}/idem", listener.local_addr().unwrap());
    let proxy = async {
        loop {
            let (mut client, _) = listener.accept().await.unwrap();
            let _ = tokio::io::AsyncReadExt::read(&mut client, &mut [0; 1024]).await;
        }
    };
    let store = P::open(&url, 3, None).store();
    let error = tokio::select! {
        checked = store.check() => checked.unwrap_err(),
        () = proxy => unreachable!(),
    };
    assert!(matches!(error, StoreError::Unreachable(_)), "{error}");
}

pub async fn a_login_that_a_pooler_refuses_is_no_outage<P: Pool>(bank: Bank) {
    let pooler = PgBouncer::start(&bank.url, "").await;
    let app = App::on(P::open(&pooler.url.replace("idem@", "stranger@"), 3, None), |store| store);
    let error = app.store.check().await.unwrap_err();
    assert!(matches!(error, StoreError::Denied(_)), "{error}");
}

pub async fn start_up_fails_behind_a_pooler_that_loses_prepared_statements<P: Pool>(bank: Bank) {
    let untracked = match PgBouncer::tracks_prepared_statements() {
        true => "max_prepared_statements = 0",
        false => "",
    };
    let pooler =
        PgBouncer::start(&bank.url, &format!("pool_mode = transaction\n{untracked}")).await;
    for _ in 0..3 {
        let error = P::open(&pooler.url, 3, None).store().migrate().await.unwrap_err().to_string();
        assert!(error.contains("max_prepared_statements"), "{error}");
    }
}
