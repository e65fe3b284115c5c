//! Each release's real server runs beside today's library. It may answer 503, but never runs a step
//! again. `scripts/check-release` builds those servers, and runs these tests.

mod pair;
#[path = "../../../released/peer/plain.rs"]
mod plain;
#[path = "../../../released/peer/saga.rs"]
mod saga;
#[path = "../../../released/peer/steps.rs"]
mod steps;

use axum::http::StatusCode;
use futures_util::future::join_all;
use idem_runtime::{KeyState, Scope};
use idem_tests::{AllUnfinished, eventually};

use self::pair::{Pair, Reply, Trouble};
use super::{FIRST, FOURTH, SECOND, THIRD, payments::Kind, site::Site};

/// Runs `test` on a store with the release's schema, without and with encryption and a secret.
async fn beside(
    release: &'static str,
    kind: Kind,
    path: &'static str,
    test: impl AsyncFn(Pair<'_>),
) {
    let written = match release {
        "4bd1617" => FIRST,
        "4a2913d" => SECOND,
        "87d5b05" => THIRD,
        _ => FOURTH,
    };
    let site = Site::new(written, kind).await;
    site.add_table_of_shipments().await;
    let run = async |setup: &str| test(Pair::new(&site, release, setup.into(), path).await).await;
    // A transaction that hangs has SQLite's only write lock, so these take turns there.
    if kind == Kind::Sqlite {
        run("plain").await;
        run("sealed secret").await;
    } else {
        join_all(["plain", "sealed secret"].map(run)).await;
    }
}

fn ok(body: &str) -> Reply {
    (200, body.into())
}

async fn has_shipped_once(pair: &Pair<'_>) {
    assert!(pair.site.take_shipments(&pair.name).await.is_none_or(|it| it == 1), "{}", pair.name);
}

async fn a_plain_handler_runs_once(release: &'static str, kind: Kind) {
    beside(release, kind, "/plain", async |mut pair| {
        pair.set("old charge", Trouble::Hangs);
        let first = pair.send_to_old();
        pair.key_of("old charge").await;
        pair.start_new().await;
        assert_eq!(pair.send_to_new().await.unwrap().0, 409);
        pair.mend("old charge");
        assert_eq!((first.await.unwrap(), pair.ask_new().await), (ok("old"), ok("old")));

        let done = KeyState::Done(StatusCode::OK);
        assert!(pair.idempotency.forget(&pair.operation(), done).await.unwrap());
        assert_eq!(pair.ask_new().await, ok("new"));
        pair.old_runs_nothing(Some("new")).await;
        assert_eq!(pair.ran(), ["old charge", "new charge"]);
    })
    .await;
}

async fn an_old_owner_keeps_its_operation(release: &'static str, kind: Kind) {
    beside(release, kind, "/patient", async |mut pair| {
        pair.set("old charge", Trouble::Hangs);
        let first = pair.send_to_old();
        pair.key_of("old charge").await;
        pair.start_new().await;
        let (idempotency, operation) = (&pair.idempotency, pair.operation());
        assert_eq!(pair.send_to_new().await.unwrap().0, 409);
        // This moves all that can be moved.
        idempotency.overview().await.unwrap();
        assert_eq!(
            idempotency.inspect(&operation).await.unwrap().unwrap().state,
            KeyState::Running
        );
        assert!(idempotency.forget(&operation, KeyState::Running).await.is_err());

        pair.mend("old charge");
        assert_eq!(first.await.unwrap(), ok("old old old"));
        assert_eq!(pair.ask_new().await, ok("old old old"));
        assert_eq!(pair.ran(), ["old order", "old charge", "old ship"]);
        assert_eq!(idempotency.unfinished().await.unwrap(), []);
        let ended = idempotency.inspect(&operation).await.unwrap().unwrap();
        assert_eq!(ended.steps, ["order", "charge", "ship"]);

        // Format 1 does not say whose a record is.
        if release != "4a2913d" {
            assert_eq!(idempotency.erase(Scope::custom(("user", "ada"))).await.unwrap().erased, 1);
            assert_eq!((pair.ask_new().await.0, pair.ask_old().await.0), (410, 410));
        }
        let state = idempotency.inspect(&operation).await.unwrap().unwrap().state;
        assert!(idempotency.forget(&operation, state).await.unwrap());
        assert_eq!(pair.ask_new().await, ok("new new new"));
        assert_ne!(pair.key_of("new charge").await, pair.key_of("old charge").await);
    })
    .await;
}

async fn an_old_server_leaves_a_new_operation_alone(release: &'static str, kind: Kind) {
    beside(release, kind, "/patient", async |mut pair| {
        pair.start_new().await;
        pair.set("new charge", Trouble::Hangs);
        let first = pair.send_to_new();
        pair.key_of("new charge").await;
        pair.old_runs_nothing(None).await;
        pair.set("new charge", Trouble::Fails);
        assert_eq!(first.await.unwrap().0, 502);
        // As after a rollback, it starts on today's schema.
        pair.start_old().await;
        pair.old_runs_nothing(None).await;
        pair.mend("new charge");
        assert_eq!(pair.ask_new().await, ok("new new new"));
        pair.old_runs_nothing(Some("new new new")).await;
    })
    .await;
}

async fn a_crashed_operation_is_moved_for_good(release: &'static str, kind: Kind) {
    beside(release, kind, "/pay", async |mut pair| {
        pair.set("old charge", Trouble::Hangs);
        pair.send_to_old();
        let key = pair.key_of("old charge").await;
        pair.start_old().await;
        pair.start_new().await;
        pair.set("new pack", Trouble::Fails);
        assert_eq!(pair.ask_new().await.0, 502);
        pair.old_runs_nothing(None).await;
        pair.mend("new pack");
        assert_eq!(pair.ask_new().await, ok("old new new"));
        pair.old_runs_nothing(Some("old new new")).await;
        assert_eq!(pair.ran(), ["old order", "old charge", "new charge", "new ship"]);
        assert_eq!(pair.key_of("new charge").await, key);
        has_shipped_once(&pair).await;
    })
    .await;
}

async fn a_late_old_owner_records_nothing(release: &'static str, kind: Kind) {
    // It stands still within a call, before a transaction, and within one.
    let stops =
        [("old charge", "old new new"), ("old pack", "old old new"), ("old ship", "old old new")];
    let stops = stops.into_iter().filter(|(call, _)| (*call, kind) != ("old ship", Kind::Sqlite));
    join_all(stops.map(|(call, response)| {
        beside(release, kind, "/pay", async move |mut pair| {
            pair.set(call, Trouble::Hangs);
            let late = pair.send_to_old();
            pair.key_of(call).await;
            pair.old.as_ref().unwrap().freeze();
            pair.start_new().await;
            pair.set("new pack", Trouble::Fails);
            assert_eq!(pair.ask_new().await.0, 502);

            pair.mend(call);
            pair.old.as_ref().unwrap().thaw();
            assert_ne!(late.await.unwrap().0, 200, "{call}");
            pair.mend("new pack");
            assert_eq!(pair.ask_new().await, ok(response), "{call}");
            has_shipped_once(&pair).await;
        })
    }))
    .await;
}

async fn a_key_has_other_downstream_keys_after_its_ttl(release: &'static str, kind: Kind) {
    beside(release, kind, "/brief", async |mut pair| {
        assert_eq!(pair.ask_old().await, ok("old old old"));
        pair.start_new().await;
        let operation = pair.operation();
        let is_gone = async || pair.idempotency.inspect(&operation).await.unwrap().is_none();
        eventually("the answer has expired", async || is_gone().await.then_some(())).await;
        assert_eq!(pair.ask_new().await, ok("new new new"));
        assert_ne!(pair.key_of("new charge").await, pair.key_of("old charge").await);
    })
    .await;
}

async fn an_old_recovery_lets_go_of_a_saga_that_has_moved(release: &'static str, kind: Kind) {
    beside(release, kind, "/saga", async |mut pair| {
        pair.set("old charge", Trouble::Fails);
        pair.set("new charge", Trouble::Fails);
        assert_eq!(pair.ask_old().await.0, 503);
        let ran = |call| pair.ran().iter().filter(|it| *it == call).count();
        eventually("it tries again", async || (ran("old charge") > 1).then_some(())).await;

        pair.start_new().await;
        let key = pair.key_of("new charge").await;
        assert_eq!(key, pair.key_of("old charge").await);
        pair.mend("old charge");
        // Today's tries come at the pauses that the old ones would have had.
        let ran = |call| pair.ran().iter().filter(|it| *it == call).count();
        eventually("it tries again", async || (ran("new charge") > 1).then_some(())).await;
        assert_eq!(pair.ask_old().await.0, 503);
        pair.mend("new charge");
        assert_eq!(pair.ask_new().await, ok("old new new"));
        let mut ran = pair.ran();
        ran.dedup();
        assert_eq!(ran, ["old order", "old charge", "new charge", "new ship"]);
        has_shipped_once(&pair).await;
    })
    .await;
}

macro_rules! beside {
    ($($module:ident $release:literal $stores:tt: $($test:ident)+;)+) => {$(
        mod $module {$(
            beside!($release $test $stores);
        )+}
    )+};
    ($release:literal $test:ident [every_store]) => {
        beside!($release $test [redis Redis, postgres Postgres, mysql MySql, sqlite Sqlite]);
    };
    ($release:literal $test:ident [$($store:ident $kind:ident),+]) => {
        mod $test {$(
            #[tokio::test]
            #[ignore = "scripts/check-release builds the release's server, and runs this"]
            async fn $store() {
                super::super::$test($release, super::super::Kind::$kind).await;
            }
        )+}
    };
}

beside! {
    first "4bd1617" [redis Redis, postgres Postgres]:
        a_plain_handler_runs_once;
    second "4a2913d" [every_store]:
        a_plain_handler_runs_once
        an_old_owner_keeps_its_operation
        an_old_server_leaves_a_new_operation_alone
        a_crashed_operation_is_moved_for_good
        a_late_old_owner_records_nothing
        a_key_has_other_downstream_keys_after_its_ttl;
    third "87d5b05" [every_store]:
        a_plain_handler_runs_once
        an_old_owner_keeps_its_operation
        an_old_server_leaves_a_new_operation_alone
        a_crashed_operation_is_moved_for_good
        a_late_old_owner_records_nothing
        a_key_has_other_downstream_keys_after_its_ttl;
    fourth "5ecb7d0" [every_store]:
        a_plain_handler_runs_once
        an_old_owner_keeps_its_operation
        an_old_server_leaves_a_new_operation_alone
        a_crashed_operation_is_moved_for_good
        a_late_old_owner_records_nothing
        a_key_has_other_downstream_keys_after_its_ttl
        an_old_recovery_lets_go_of_a_saga_that_has_moved;
}
