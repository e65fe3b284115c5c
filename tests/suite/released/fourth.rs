//! The sagas that 5ecb7d0 left, at every stage.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::http::StatusCode;
use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, KeyState, Scope, Unfinished,
    operations::{Cause, Ending, Stage},
};
use idem_tests::{AllUnfinished, eventually};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    FOURTH,
    payments::{Kind, RELEASE, Setup, TODAY},
    saga::{FATES, STARTS_THE_SAGA, Sale, Till},
    sales::{AFTERWARDS, Call, FORWARD, Fate, Fate::*, SETUPS, Shop, UNDO},
    site::Site,
    takeover::{Left, Progress, ends, examine, is_parked, retry},
};

const HOUR: Duration = Duration::from_hours(1);
/// Every lease is over, and every try that the release had planned is due.
const LATER: Duration = Duration::from_hours(2);

/// Today's library on the release's data for one setup.
struct Deploy {
    setup: Setup,
    shop: Shop,
    till: Till,
    written: Value,
    /// The fates that `on_parked` has been called for.
    alerts: Arc<Mutex<Vec<String>>>,
}

async fn after(age: Duration, kind: Kind, test: impl AsyncFn(Deploy)) {
    let site = Site::new(FOURTH, kind).await;
    site.plant(age).await;
    deploy_on(&site, kind, test).await;
}

async fn deploy_on(site: &Site, kind: Kind, test: impl AsyncFn(Deploy)) {
    join_all(SETUPS.map(async |setup| {
        let (till, alerts) = (Till::new(kind, TODAY), Arc::<Mutex<Vec<_>>>::default());
        let noted = Arc::clone(&alerts);
        let alert =
            move |it: Unfinished| noted.lock().unwrap().push(it.summary.labels["fate"].clone());
        let idempotency = setup.apply(site.connect().await).settle_time(Duration::ZERO);
        let idempotency = idempotency.on_parked(alert).saga::<Sale>(till.clone());
        let shop = Shop { idempotency, provider: till.provider.clone(), code: STARTS_THE_SAGA };
        let written = site.written["shops"][setup.name()].clone();
        test(Deploy { setup, shop, till, written, alerts }).await;
    }))
    .await;
}

impl Deploy {
    fn left(&self, fate: Fate) -> Left {
        Left::deserialize(&self.written[fate.name()]).unwrap()
    }

    fn at_stage(&self, is_wanted: fn(&str) -> bool) -> Vec<Fate> {
        let is_there = |it: &Fate| self.left(*it).unfinished.is_some_and(|it| is_wanted(&it.stage));
        FATES.into_iter().filter(is_there).collect()
    }

    /// These calls, with the keys that the release had for them.
    fn calls(&self, fate: Fate, names: impl IntoIterator<Item = &'static str>) -> Vec<Call> {
        let keys = self.left(fate).keys;
        let call = |name: &str| {
            let key = keys[if name == "lookup" { "charge" } else { name }].as_str().unwrap();
            (name.into(), (!self.shop.provider.commits(fate, name)).then(|| key.into()))
        };
        names.into_iter().map(call).collect()
    }

    /// Asserts that each step without a value has run once, with the release's key, and no other.
    async fn has_ended(&self, fate: Fate) {
        let (Left { answer, unfinished, .. }, case) = (self.left(fate), (self.setup, fate));
        let Progress { phase, steps, .. } = unfinished.unwrap();
        ends(&self.shop, fate).await;
        let is_recorded = |name: &str| steps.iter().any(|it| it.rsplit('/').next() == Some(name));
        let by = |name| match (fate, name) {
            (Resolved, "charge") => "an operator",
            _ if is_recorded(name) => RELEASE,
            _ => TODAY,
        };
        let values = FORWARD.map(|name| json!({ "fate": fate, "by": by(name) }));
        let sold = (200, json!({ "values": values, "coupon": { "Err": by("coupon") } }));
        let (names, reply) = match &*phase {
            "forward" => ([&FORWARD[..], &AFTERWARDS].concat(), Some(sold)),
            "continuing" => (AFTERWARDS.to_vec(), answer),
            _ => ([&["lookup"][..], &UNDO].concat(), answer),
        };
        let got = retry(&self.shop, fate).await;
        match reply {
            Some(reply) => assert_eq!(got, reply, "{case:?}"),
            None => assert_eq!(got.0, 410, "{case:?}"),
        }
        let calls = self.calls(fate, names.into_iter().filter(|name| !is_recorded(name)));
        assert_eq!(self.shop.provider.calls(fate), calls, "{case:?}");
    }
}

pub async fn each_saga_goes_on_by_itself_unless_it_is_parked(kind: Kind) {
    after(LATER, kind, async |deploy| {
        let (shop, setup) = (&deploy.shop, deploy.setup);
        for fate in deploy.at_stage(|stage| stage != "parked") {
            deploy.has_ended(fate).await;
        }
        let history = shop.idempotency.history(&Resolved.operation()).await.unwrap();
        assert!(format!("{history:?}").contains("The provider has it."), "{history:?}");

        let alerts = async || Some(deploy.alerts.lock().unwrap().clone()).filter(|it| it.len() > 1);
        eventually("the alerts that had failed are made", alerts).await;
        let operator = shop.idempotency.operator("grace", "The provider is back.");
        for fate in deploy.at_stage(|stage| stage == "parked") {
            let Left { answer, unfinished, .. } = deploy.left(fate);
            let (left, sale) = (unfinished.unwrap(), examine(shop, fate).await.unwrap());
            let steps: Vec<_> = sale.steps.iter().map(|step| step.name.clone()).collect();
            assert_eq!(
                (sale.summary.resumes_as.as_str(), steps),
                (&*left.phase, left.steps),
                "{fate:?}"
            );
            assert_eq!(sale.summary.stage, Stage::Parked, "{setup:?} {fate:?}");
            assert!((LATER..LATER + HOUR).contains(&sale.summary.age), "{sale:?}");
            assert_eq!(retry(shop, fate).await.0, answer.map_or(424, |it| it.0), "{fate:?}");
            assert_eq!(shop.provider.calls(fate), [], "{setup:?} {fate:?}");
            let resume =
                async || operator.resume(examine(shop, fate).await?.summary.seen).await.ok();
            eventually("it is resumed", resume).await;
            deploy.has_ended(fate).await;
        }
        let mut alerts = deploy.alerts.lock().unwrap().clone();
        alerts.sort();
        assert_eq!(alerts, ["OnceParked", "ParkedForward"], "{setup:?}");
        assert_eq!(shop.idempotency.unfinished().await.unwrap(), [], "{setup:?}");
    })
    .await;
}

pub async fn a_saga_keeps_its_owner_and_the_pause_that_it_asked_for(kind: Kind) {
    after(Duration::ZERO, kind, async |Deploy { shop, .. }| {
        for (fate, status) in [(Running, 409), (InDoubt, 503), (FirstInDoubt, 503)] {
            assert_eq!(shop.clone().send(fate).await.0, status, "{fate:?}");
            assert_eq!(shop.provider.calls(fate), [], "{fate:?}");
        }
        let held = examine(&shop, Running).await.unwrap();
        assert_eq!((held.summary.state, held.steps.len()), (KeyState::Running, 3));
        assert!(shop.idempotency.forget(&Running.operation(), KeyState::Running).await.is_err());
        assert!(
            shop.idempotency.operator("grace", "Why not?").undo(held.summary.seen).await.is_err()
        );
    })
    .await;
}

pub async fn past_its_deadline_a_saga_is_undone_with_its_old_keys(kind: Kind) {
    after(21 * HOUR, kind, async |deploy| {
        for fate in deploy.at_stage(|stage| stage == "forward") {
            ends(&deploy.shop, fate).await;
            assert_eq!(retry(&deploy.shop, fate).await.0, 410, "{fate:?}");
            let calls = deploy.calls(fate, ["lookup", "restock", "refund"]);
            assert_eq!(deploy.shop.provider.calls(fate), calls, "{fate:?}");
        }
    })
    .await;
}

pub async fn a_saga_that_has_ended_is_replayed_inspected_erased_and_forgotten(kind: Kind) {
    after(LATER, kind, async |deploy| {
        let (shop, idempotency) = (&deploy.shop, &deploy.shop.idempotency);
        let sold = "order coupon charge ship then/receipt then/notify";
        let undone = "order coupon charge undo/restock undo/refund";
        for (fate, ending, cause, steps) in [
            (Finished, Ending::Finished, None, sold),
            (OnceFinished, Ending::Finished, None, sold),
            (Released, Ending::Finished, None, sold),
            (Refunded, Ending::Undone, Some(Cause::Refused), undone),
            (Undone, Ending::Undone, Some(Cause::Deadline), undone),
        ] {
            let found = idempotency.inspect(&fate.operation()).await.unwrap().unwrap();
            assert_eq!((found.ending, found.cause), (Some(ending), cause), "{fate:?}");
            assert_eq!(found.steps.join(" "), steps, "{fate:?}");
            let reply = shop.clone().send(fate).await;
            match deploy.left(fate).answer {
                Some(answer) => assert_eq!(reply, answer, "{fate:?}"),
                // The release has stored only the saga's own answer.
                None => assert_eq!((reply.0, &reply.1["values"][2]["by"]), (200, &json!(RELEASE))),
            }
            assert_eq!(shop.provider.calls(fate), [], "{fate:?}");
        }

        let done = KeyState::Done(StatusCode::OK);
        assert!(idempotency.forget(&OnceFinished.operation(), done).await.unwrap());
        assert_eq!(shop.clone().send(OnceFinished).await.1["values"][0]["by"], TODAY);
        let keys = deploy.till.keys.lock().unwrap()["OnceFinished"].clone();
        assert_ne!(keys["charge"], deploy.left(OnceFinished).keys["charge"]);

        let erasure = idempotency.erase(Scope::custom(("user", "ada"))).await.unwrap();
        for fate in [Finished, Released, Refunded] {
            assert_eq!(shop.clone().send(fate).await.0, 410, "{fate:?}");
            assert_eq!(shop.provider.calls(fate), [], "{fate:?}");
        }
        let parked = idempotency.record_id(&ParkedForward.operation()).unwrap();
        assert!(erasure.left.contains(&parked), "{erasure:?}");
    })
    .await;
}

pub async fn a_key_gets_other_downstream_keys_after_its_ttl(kind: Kind) {
    after(31 * 24 * HOUR, kind, async |deploy| {
        for fate in [Finished, OnceFinished] {
            assert_eq!(deploy.shop.clone().send(fate).await.1["values"][1]["by"], TODAY);
            let keys = deploy.till.keys.lock().unwrap()[&fate.name()].clone();
            assert_ne!(keys["charge"], deploy.left(fate).keys["charge"], "{fate:?}");
        }
    })
    .await;
}

pub async fn a_saga_whose_key_is_lost_is_parked_with_its_steps(kind: Kind) {
    let (site, lost) = (Site::new(FOURTH, kind).await, [InDoubt, Running, Continuing, Refused]);
    site.plant(LATER).await;
    for setup in SETUPS {
        let namer = setup.apply(Idempotency::default());
        for fate in lost {
            site.lose(namer.record_id(&fate.operation()).unwrap()).await;
        }
    }
    deploy_on(&site, kind, async |deploy| {
        let (shop, operator) = (&deploy.shop, deploy.shop.idempotency.operator("grace", "Go on."));
        for fate in lost {
            // Its retry must not start over, whether or not the loss has been noticed.
            let (status, answer) = (retry(shop, fate).await.0, deploy.left(fate).answer);
            assert!([503, answer.map_or(424, |it| it.0)].contains(&status), "{fate:?} {status}");
            shop.idempotency.overview().await.unwrap();
            let sale = is_parked(shop, fate).await;
            let steps: Vec<_> = sale.steps.iter().map(|step| step.name.clone()).collect();
            assert_eq!(steps, deploy.left(fate).unfinished.unwrap().steps, "{fate:?}");
            assert_eq!(shop.provider.calls(fate), [], "{fate:?}");
            let resume =
                async || operator.resume(examine(shop, fate).await?.summary.seen).await.ok();
            eventually("it is resumed", resume).await;
            deploy.has_ended(fate).await;
        }
    })
    .await;
}
