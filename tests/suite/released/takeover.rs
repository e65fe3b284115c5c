//! A saga takes over the sales that 87d5b05 left, in every phase. Until one does, none is lost.

use std::time::Duration;

use axum::{Json, response::IntoResponse};
use futures_util::future::join_all;
use idem_runtime::{
    Failure, Idempotency, Outcome, Saga, Steps, Unfinished,
    operations::{MendError, Stage},
};
use idem_tests::{AllUnfinished, eventually};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    THIRD,
    payments::{Kind, RELEASE, Setup, TODAY},
    sales::{AFTERWARDS, Call, Code, FORWARD, Fate, Provider, Reply, SETUPS, Shop, UNDO},
    site::Site,
};
use crate::harness::Logs;

const HOUR: Duration = Duration::from_hours(1);
/// Every lease is over, and every try that the release had planned is due.
const LATER: Duration = Duration::from_hours(2);

/// It reads the value of the step `order`.
#[derive(Serialize, Deserialize)]
struct Sale {
    fate: Fate,
}

impl Saga for Sale {
    const NAME: &'static str = "sale";
    const TAKES_OVER: &'static [&'static str] = Fate::ROUTES;
    type State = Provider;
    type Answer = Value;

    async fn run(&self, provider: &Provider, steps: &mut Steps) -> Result<Outcome<Value>, Failure> {
        Ok(Outcome::Finished(json!(provider.take(steps, self.fate, &FORWARD).await?)))
    }

    async fn then(&self, provider: &Provider, steps: &mut Steps) -> Result<(), Failure> {
        provider.take(steps, self.fate, &AFTERWARDS).await?;
        Ok(())
    }

    async fn undo(&self, provider: &Provider, steps: &mut Steps) -> Result<(), Failure> {
        Ok(provider.undo(steps, self.fate).await?)
    }
}

const STARTS_THE_SAGA: Code = Code {
    handler: |_, fate, steps| {
        Box::pin(async move { steps.start(Sale { fate }).await.map(Json).into_response() })
    },
    consumer: |_, fate, steps| {
        Box::pin(async move { steps.start(Sale { fate }).await.map_err(|it| it.to_string()) })
    },
};

const CALLS_ITS_STEPS: Code = Code {
    handler: |provider, fate, mut steps| {
        Box::pin(async move {
            provider.take(&mut steps, fate, &FORWARD).await.map(Json).into_response()
        })
    },
    consumer: |provider, fate, mut steps| {
        Box::pin(async move {
            let values = provider.take(&mut steps, fate, &FORWARD).await;
            values.map(|values| json!(values)).map_err(|it| it.to_string())
        })
    },
};

/// One sale, as its client, its provider and an operator saw it under the release.
#[derive(Deserialize)]
pub struct Left {
    /// The provider's key for each step.
    pub keys: Value,
    /// The final response that its client has had.
    pub answer: Option<Reply>,
    pub unfinished: Option<Progress>,
}

#[derive(Deserialize)]
pub struct Progress {
    pub stage: String,
    pub phase: String,
    pub steps: Vec<String>,
}

/// The release's data for one setup, and all that today's deploys have done about it.
struct Upgrade<'a> {
    site: &'a Site,
    setup: Setup,
    provider: Provider,
}

impl<'a> Upgrade<'a> {
    async fn after(age: Duration, site: &'a Site, kind: Kind) -> [Self; 3] {
        site.plant(age).await;
        SETUPS.map(|setup| Self { site, setup, provider: Provider::new(kind, TODAY) })
    }

    async fn deploy(&self, code: Code, add: impl FnOnce(Idempotency) -> Idempotency) -> Shop {
        let idempotency = add(self.setup.apply(self.site.connect().await));
        Shop { idempotency, provider: self.provider.clone(), code }
    }

    async fn with_saga(&self) -> Shop {
        self.deploy(STARTS_THE_SAGA, |it| it.saga::<Sale>(self.provider.clone())).await
    }

    async fn without_saga(&self) -> Shop {
        self.deploy(CALLS_ITS_STEPS, |it| it.on_parked(async |_| Ok::<_, String>(()))).await
    }

    fn left(&self, fate: Fate) -> Left {
        Left::deserialize(&self.site.written["shops"][self.setup.name()][fate.name()]).unwrap()
    }

    fn unfinished(&self) -> impl Iterator<Item = (Fate, Progress)> {
        Fate::ALL.iter().filter_map(|fate| Some((*fate, self.left(*fate).unfinished?)))
    }

    /// Asserts that each client that has had its answer gets it again.
    async fn replays_every_answer(&self, shop: &Shop) {
        for fate in Fate::ALL {
            if let Some(answer) = self.left(*fate).answer {
                assert_eq!(shop.clone().send(*fate).await, answer, "{:?} {fate:?}", self.setup);
            }
        }
    }

    #[track_caller]
    fn has_made_no_call(&self, fate: Fate) {
        assert_eq!(self.provider.calls(fate), [], "{:?} {fate:?}", self.setup);
    }

    /// Asserts that each step without a value has run once, with the release's key, and no other.
    async fn has_ended(&self, shop: &Shop, fate: Fate) {
        let (Left { keys, answer, unfinished }, case) = (self.left(fate), (self.setup, fate));
        let Some(Progress { phase, steps, .. }) = unfinished else {
            return self.has_made_no_call(fate);
        };
        ends(shop, fate).await;
        let is_recorded = |name: &str| steps.iter().any(|step| step == name);
        let (names, reply) = match &*phase {
            "forward" => {
                let by = |name| match (fate, name) {
                    (Fate::Resolved, "charge") => "an operator",
                    _ if is_recorded(name) => RELEASE,
                    _ => TODAY,
                };
                let values = FORWARD.map(|name| json!({ "fate": fate, "by": by(name) }));
                ([&FORWARD[..], &AFTERWARDS].concat(), Some((200, json!(values))))
            }
            "continuing" => (AFTERWARDS.to_vec(), answer),
            _ => ([&["lookup"][..], &UNDO].concat(), answer),
        };
        let call = |name: &str| -> Call {
            let key = keys[if name == "lookup" { "charge" } else { name }].as_str().unwrap();
            (name.into(), (!self.provider.commits(fate, name)).then(|| key.into()))
        };
        let calls: Vec<_> = names.into_iter().filter(|name| !is_recorded(name)).map(call).collect();
        let got = shop.clone().send(fate).await;
        match reply {
            Some(reply) => assert_eq!(got, reply, "{case:?}"),
            None => assert_eq!(got.0, 410, "{case:?}"),
        }
        assert_eq!(self.provider.calls(fate), calls, "{case:?}");
    }

    /// The end of a test. Two sales have no step with a value, so their saga has no value either.
    async fn every_sale_ends(&self, shop: &Shop) {
        // Its client's retry gives it one.
        assert_eq!(retry(shop, Fate::FirstInDoubt).await.0, 200, "{:?}", self.setup);
        for fate in Fate::ALL.iter().filter(|fate| **fate != Fate::Acknowledged) {
            self.has_ended(shop, *fate).await;
        }
        self.replays_every_answer(shop).await;
        self.has_made_no_call(Fate::Acknowledged);
        let waits_for_a_person = examine(shop, Fate::Acknowledged).await.unwrap();
        let is_alone =
            async || Some(shop.idempotency.unfinished().await.unwrap()).filter(|it| it.len() == 1);
        assert_eq!(
            eventually("one is left", is_alone).await[0].summary.id,
            waits_for_a_person.summary.id
        );
    }

    /// An operator resumes each sale that is still unfinished.
    async fn resume_all(&self, shop: &Shop) {
        let operator = shop.idempotency.operator("grace", "The saga is there.");
        for (fate, _) in self.unfinished() {
            let resume = async || match examine(shop, fate).await {
                Some(sale) => Some(operator.resume(sale.summary.seen).await)
                    .filter(|it| !matches!(it, Err(MendError::Changed | MendError::Running))),
                None => Some(Ok(())),
            };
            eventually("it is resumed", resume).await.unwrap();
        }
    }
}

pub async fn examine(shop: &Shop, fate: Fate) -> Option<Unfinished> {
    shop.idempotency.examine(&fate.operation()).await.unwrap()
}

pub async fn ends(shop: &Shop, fate: Fate) {
    let has_ended = async || examine(shop, fate).await.is_none().then_some(());
    eventually(&format!("{fate:?} has ended"), has_ended).await;
}

pub async fn is_parked(shop: &Shop, fate: Fate) -> Unfinished {
    let parked = async || examine(shop, fate).await.filter(|it| it.summary.stage == Stage::Parked);
    eventually(&format!("{fate:?} is parked"), parked).await
}

pub async fn retry(shop: &Shop, fate: Fate) -> Reply {
    let send = async || Some(shop.clone().send(fate).await).filter(|reply| reply.0 != 409);
    eventually("the key is free", send).await
}

pub async fn a_saga_ends_each_sale_without_its_client(kind: Kind) {
    let site = Site::new(THIRD, kind).await;
    join_all(Upgrade::after(LATER, &site, kind).await.map(async |upgrade| {
        let shop = upgrade.with_saga().await;
        let waits = [Fate::FirstInDoubt, Fate::Acknowledged, Fate::ToldToWait];
        for (fate, left) in upgrade.unfinished().filter(|(fate, _)| !waits.contains(fate)) {
            if left.stage != "parked" {
                upgrade.has_ended(&shop, fate).await;
            }
        }
        for (fate, _) in upgrade.unfinished().filter(|(_, left)| left.stage == "parked") {
            let answer = upgrade.left(fate).answer.map_or(424, |answer| answer.0);
            assert_eq!(shop.clone().send(fate).await.0, answer, "{fate:?}");
            upgrade.has_made_no_call(fate);
        }
        upgrade.resume_all(&shop).await;
        upgrade.every_sale_ends(&shop).await;
    }))
    .await;
}

pub async fn a_retry_goes_on_in_the_saga(kind: Kind) {
    let site = Site::new(THIRD, kind).await;
    join_all(Upgrade::after(HOUR / 4, &site, kind).await.map(async |upgrade| {
        let serving = upgrade.with_saga().await;
        serving.idempotency.drain().await;
        upgrade.replays_every_answer(&serving).await;
        for (fate, _) in upgrade.unfinished().filter(|(_, left)| left.stage == "forward") {
            assert_eq!(retry(&serving, fate).await.0, 200, "{:?} {fate:?}", upgrade.setup);
        }
        for fate in [Fate::Expired, Fate::OnceExpired] {
            assert_eq!(serving.clone().send(fate).await.0, 409, "{fate:?}");
        }
        let shop = upgrade.with_saga().await;
        upgrade.resume_all(&shop).await;
        upgrade.every_sale_ends(&shop).await;
    }))
    .await;
}

pub async fn past_its_deadline_a_saga_undoes_a_sale_by_its_key(kind: Kind) {
    let site = Site::new(THIRD, kind).await;
    join_all(Upgrade::after(21 * HOUR, &site, kind).await.map(async |upgrade| {
        let shop = upgrade.with_saga().await;
        let late = upgrade.unfinished().filter(|(_, left)| left.stage == "forward");
        for (fate, _) in late.filter(|(fate, _)| *fate != Fate::FirstInDoubt) {
            ends(&shop, fate).await;
            assert_eq!(shop.clone().send(fate).await.0, 410, "{fate:?}");
            let calls = upgrade.provider.calls(fate);
            let names: Vec<_> = calls.iter().map(|call| &*call.0).collect();
            assert_eq!(names, ["lookup", "restock", "refund"], "{fate:?}");
            assert_eq!(json!(calls[0].1), upgrade.left(fate).keys["charge"], "{fate:?}");
        }
        // The release gave an undo until three hours past the deadline.
        upgrade.has_ended(&shop, Fate::Refused).await;
        for fate in [Fate::Continuing, Fate::Expired, Fate::OnceExpired] {
            is_parked(&shop, fate).await;
            upgrade.has_made_no_call(fate);
        }
        upgrade.replays_every_answer(&shop).await;
    }))
    .await;
}

pub async fn without_a_saga_each_sale_waits_for_one(kind: Kind) {
    let site = Site::new(THIRD, kind).await;
    for upgrade in Upgrade::after(LATER, &site, kind).await {
        let (logs, shop) = (Logs::capture(), upgrade.without_saga().await);
        for fate in [Fate::Recovering, Fate::Continuing, Fate::Refused, Fate::OnceExpired] {
            let warns = |line: &str| line.contains("TAKES_OVER") && line.contains(fate.route());
            eventually(fate.route(), async || logs.text().lines().any(warns).then_some(())).await;
        }
        upgrade.replays_every_answer(&shop).await;
        // Its recovery function may have taken another way than the handler would.
        assert_eq!(retry(&shop, Fate::Recovering).await.0, 500);
        shop.idempotency.drain().await;
        for (fate, left) in upgrade.unfinished() {
            let sale = examine(&shop, fate).await.unwrap();
            let steps: Vec<_> = sale.steps.iter().map(|step| step.name.clone()).collect();
            assert_eq!(
                (sale.summary.stage.as_str(), steps),
                (&*left.stage, left.steps),
                "{fate:?}"
            );
            upgrade.has_made_no_call(fate);
        }
        assert_eq!(
            shop.idempotency.unfinished().await.unwrap().len(),
            upgrade.unfinished().count()
        );

        let shop = upgrade.with_saga().await;
        upgrade.resume_all(&shop).await;
        upgrade.every_sale_ends(&shop).await;
    }
}

pub async fn without_a_saga_each_sale_is_parked_and_can_be_taken_over_later(kind: Kind) {
    let site = Site::new(THIRD, kind).await;
    join_all(Upgrade::after(24 * HOUR, &site, kind).await.map(async |upgrade| {
        let shop = upgrade.without_saga().await;
        for (fate, left) in upgrade.unfinished() {
            let sale = is_parked(&shop, fate).await;
            let steps: Vec<_> = sale.steps.iter().map(|step| step.name.clone()).collect();
            assert_eq!(
                (sale.summary.resumes_as.as_str(), steps),
                (&*left.phase, left.steps),
                "{fate:?}"
            );
            let answer = upgrade.left(fate).answer.map_or(424, |answer| answer.0);
            assert_eq!(shop.clone().send(fate).await.0, answer, "{fate:?}");
            upgrade.has_made_no_call(fate);
        }
        shop.idempotency.drain().await;

        let shop = upgrade.with_saga().await;
        upgrade.resume_all(&shop).await;
        upgrade.every_sale_ends(&shop).await;
    }))
    .await;
}
