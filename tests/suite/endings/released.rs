//! The operations that 4a2913d left unfinished get the default deadline.

use std::time::Duration;

use idem_runtime::{KeyState, Operation, Unfinished, operations::Stage, testing::pass_deadline};
use idem_tests::{AllUnfinished, eventually};

use super::{HOUR, MINUTE};
use crate::released::{
    SECOND as RELEASE,
    payments::{Fate, Kind, Setup, Shop},
    sagas::{WITH_SAGAS, WITHOUT_SAGAS},
    site::Site,
};

async fn they_are_finished_undone_or_parked(kind: Kind) {
    let cases: [(Duration, _, _); 4] = [
        (2 * HOUR, WITH_SAGAS, 200),
        (3 * HOUR + MINUTE, WITH_SAGAS, 410),
        (3 * HOUR + MINUTE, WITHOUT_SAGAS, 424),
        (23 * HOUR + MINUTE, WITH_SAGAS, 410),
    ];
    for (age, build, status) in cases {
        let site = Site::new(RELEASE, kind).await;
        site.plant(age).await;
        let idempotency = site.connect().await.settle_time(Duration::ZERO);
        let shops = Setup::ALL.map(|it| (it, Shop::new(idempotency.clone(), kind, it, build)));
        // A saga has no value if its first step has none. So that payment takes its client's retry to
        // finish it, and a person to undo it.
        let left = if status == 424 { Fate::UNFINISHED.len() } else { 1 };
        for (setup, shop) in &shops {
            let has_ended = async || {
                let unfinished = shop.idempotency.unfinished().await.unwrap();
                let waits = |it: &Unfinished| {
                    it.summary.stage == Stage::Parked
                        || it.summary.last_failure.as_ref().is_some_and(|it| it.status.is_some())
                };
                (unfinished.len() == left && unfinished.iter().all(waits)).then_some(())
            };
            eventually("every payment has ended", has_ended).await;
            for fate in Fate::UNFINISHED {
                if (status, fate) == (410, Fate::Begun) {
                    let [payment] = &shop.idempotency.unfinished().await.unwrap()[..] else {
                        panic!("{setup:?}")
                    };
                    assert_eq!(
                        (&*payment.summary.route, payment.summary.stage),
                        ("saga Begun", Stage::Undoing)
                    );
                    pass_deadline(&shop.idempotency, &Operation::with_id(payment.summary.id)).await;
                    let is_parked = async || (shop.send(fate).await.0 == 424).then_some(());
                    eventually("it is parked", is_parked).await;
                    assert_eq!(shop.calls(fate), [], "{age:?} {setup:?}");
                    continue;
                }
                let retry = async || Some(shop.send(fate).await).filter(|reply| reply.0 != 409);
                let (got, _, body) = eventually("the key is free", retry).await;
                let (case, calls) =
                    (format!("{age:?} {setup:?} {fate:?}: {body}"), shop.calls(fate));
                assert_eq!((got, calls.is_empty()), (status, status == 424), "{case}");
                if status == 410 {
                    let keys = &site.written["shops"][setup.name()]["keys"][fate.name()];
                    let key = keys[fate.unfinished_step().unwrap()].as_str().unwrap();
                    assert_eq!(calls, [("undo", key.to_owned())], "{case}");
                }
            }
        }
        idempotency.drain().await;
    }
}

#[tokio::test]
async fn they_get_the_default_deadline_that_the_app_has_set() {
    let site = Site::new(RELEASE, Kind::Sqlite).await;
    site.plant(2 * HOUR).await;
    let idempotency = site.connect().await.default_deadline(HOUR);
    let shop = Shop::new(idempotency, Kind::Sqlite, Setup::ALL[0], WITHOUT_SAGAS);
    let parked = async || {
        let unfinished = shop.idempotency.unfinished().await.unwrap();
        unfinished.iter().all(|it| it.summary.stage == Stage::Parked).then_some(unfinished.len())
    };
    assert_eq!(eventually("every payment has ended", parked).await, Fate::UNFINISHED.len());
}

#[tokio::test]
async fn they_keep_their_state_and_their_ttl() {
    let site = Site::new(RELEASE, Kind::Sqlite).await;
    site.plant(15 * MINUTE).await;
    let shop = Shop::new(site.connect().await, Kind::Sqlite, Setup::DerivedKey, WITHOUT_SAGAS);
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
