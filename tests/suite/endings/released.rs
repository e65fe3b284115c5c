//! The operations that the last release left unfinished get the default deadline.

use std::time::Duration;

use axum::http::{Method, StatusCode};
use idem_runtime::{KeyState, Operation, Steps, operations::Stage};
use idem_tests::eventually;
use serde_json::json;

use super::{HOUR, MINUTE};
use crate::released::{
    SECOND as LAST_RELEASE,
    payments::{Fate, Kind, Setup, Shop, TODAY},
    site::Site,
};

/// Answers with the provider's key for each step, as a refund would need it.
async fn undo(steps: Steps) -> (StatusCode, String) {
    let keys =
        ["order", "charge", "ship", "notify"].map(|name| (name, steps.key(name).to_string()));
    (StatusCode::GONE, json!(std::collections::BTreeMap::from(keys)).to_string())
}

async fn they_are_finished_undone_or_parked(kind: Kind) {
    let site = Site::new(LAST_RELEASE, kind).await;
    let cases: [(Duration, _, _); 4] = [
        (19 * HOUR, true, 200),
        (20 * HOUR + MINUTE, true, 410),
        (20 * HOUR + MINUTE, false, 424),
        (23 * HOUR + MINUTE, true, 424),
    ];
    for (age, has_undo, status) in cases {
        site.plant(age).await;
        let mut idempotency = site.connect().await;
        for fate in Fate::UNFINISHED.into_iter().filter(|_| has_undo) {
            idempotency = idempotency.undo(Method::POST, &fate.path(), undo);
        }
        let shops =
            Setup::ALL.map(|it| (it, Shop::new(idempotency.clone(), kind, it, TODAY, |_| true)));
        for (setup, shop) in &shops {
            let has_ended = async || {
                let unfinished = shop.idempotency.unfinished().await.unwrap();
                unfinished.iter().all(|it| it.stage == Stage::Parked).then_some(unfinished.len())
            };
            let parked = eventually("every payment has ended", has_ended).await;
            assert_eq!(parked, if status == 424 { Fate::UNFINISHED.len() } else { 0 }, "{setup:?}");
            for fate in Fate::UNFINISHED {
                let (got, _, body) = shop.send(fate).await;
                let case = format!("{age:?} {setup:?} {fate:?}: {body}");
                assert_eq!((got, shop.calls(fate).is_empty()), (status, status != 200), "{case}");
                if status == 410 {
                    let (seen, step) =
                        (&site.written["shops"][setup.name()], fate.unfinished_step());
                    let step = step.unwrap();
                    assert_eq!(body[step], seen["keys"][fate.name()][step], "{case}");
                }
            }
        }
        // No instance may write while the next case is planted.
        idempotency.drain().await;
    }
}

#[tokio::test]
async fn they_get_the_default_deadline_that_the_app_has_set() {
    let site = Site::new(LAST_RELEASE, Kind::Sqlite).await;
    site.plant(2 * HOUR).await;
    let idempotency = site.connect().await.default_deadline(HOUR);
    let shop = Shop::new(idempotency, Kind::Sqlite, Setup::ALL[0], TODAY, |_| true);
    let parked = async || {
        let unfinished = shop.idempotency.unfinished().await.unwrap();
        unfinished.iter().all(|it| it.stage == Stage::Parked).then_some(unfinished.len())
    };
    assert_eq!(eventually("every payment has ended", parked).await, Fate::UNFINISHED.len());
}

#[tokio::test]
async fn they_keep_their_state_and_their_ttl() {
    let site = Site::new(LAST_RELEASE, Kind::Sqlite).await;
    site.plant(15 * MINUTE).await;
    let shop = Shop::new(site.connect().await, Kind::Sqlite, Setup::DerivedKey, TODAY, |_| false);
    let idempotency = &shop.idempotency;
    let adopted = async || {
        let unfinished = idempotency.list(&Default::default()).await.unwrap().operations;
        let is_left = unfinished.iter().all(|it| it.state != KeyState::Running);
        (is_left && unfinished.len() == Fate::UNFINISHED.len()).then_some(unfinished)
    };
    for payment in eventually("every payment is in today's format", adopted).await {
        let was_released = payment.route.ends_with(&Fate::Released.path());
        let state = if was_released { KeyState::Released } else { KeyState::Crashed };
        assert_eq!(payment.state, state, "{}", payment.route);

        let operator = idempotency.operator("grace", "Refunded by hand.");
        operator.close(payment.seen, axum::http::Response::new("")).await.unwrap();
        let closed = idempotency.inspect(&Operation::with_id(payment.id)).await.unwrap().unwrap();
        assert!((HOUR / 2..=HOUR).contains(&closed.expires_in), "{closed:?}");
    }
}

macro_rules! on_its_stores {
    ($($store:ident: $kind:ident),+) => {
        mod they_are_finished_undone_or_parked {$(
            #[tokio::test]
            async fn $store() {
                super::they_are_finished_undone_or_parked(super::Kind::$kind).await;
            }
        )+}
    };
}

on_its_stores!(redis: Redis, postgres: Postgres, mysql: MySql, sqlite: Sqlite);
