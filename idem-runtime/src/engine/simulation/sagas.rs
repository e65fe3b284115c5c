//! The payment as a saga, with and without a `then`, and the handler that starts it.

use std::{panic::resume_unwind, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    handler::{Handled, Running},
    history::{End, Reply, Request},
    payment::Payment,
    plan::{CALM_FROM, Form, PARKED_FOR, Route, SETTLE_TIME},
    sabotage::Sabotage,
    world::{State, World, identity_of, key_of},
};
use crate::{
    engine::{
        Task,
        attempt::Start,
        operations::setup::Setup,
        policy::Policy,
        steps::{
            handle::Steps,
            saga::{Failure, Outcome, Saga},
        },
    },
    identity::Fingerprint,
    record::status::Phase,
};

/// The one subject that sagas have.
pub(super) const ORDER: &str = "order 7";

tokio::task_local! {
    /// The request whose handler has called the saga's `run`.
    static CLIENT: usize;
}

#[derive(Clone)]
pub(super) struct Shop {
    pub(super) world: Arc<World>,
    pub(super) process: usize,
    pub(super) route: Route,
}

/// Each request would start the saga with another value.
#[derive(Serialize, Deserialize)]
pub(super) struct Sale {
    request: usize,
    key: usize,
    has_subject: bool,
}

impl Saga for Sale {
    const NAME: &'static str = "sale";
    type State = Shop;
    /// The number of the run that gave it.
    type Answer = usize;

    fn subject(&self) -> Option<String> {
        self.has_subject.then(|| ORDER.into())
    }

    async fn run(&self, shop: &Shop, steps: &mut Steps) -> Result<Outcome<usize>, Failure> {
        let Handled { run, end } = self.try_once(shop, steps, Phase::Forward).await?;
        Ok(match end {
            End::Waiting => Outcome::Waiting(run),
            end if end.is_final_refusal() => Outcome::Refused(run),
            _ => Outcome::Finished(run),
        })
    }

    async fn undo(&self, shop: &Shop, steps: &mut Steps) -> Result<(), Failure> {
        self.try_once(shop, steps, Phase::Undoing).await.map(drop)
    }
}

#[derive(Serialize, Deserialize)]
struct SaleWithReceipt(Sale);

impl Saga for SaleWithReceipt {
    const NAME: &'static str = Sale::NAME;
    type State = Shop;
    type Answer = usize;

    fn subject(&self) -> Option<String> {
        self.0.subject()
    }

    async fn run(&self, shop: &Shop, steps: &mut Steps) -> Result<Outcome<usize>, Failure> {
        self.0.run(shop, steps).await
    }

    async fn undo(&self, shop: &Shop, steps: &mut Steps) -> Result<(), Failure> {
        self.0.undo(shop, steps).await
    }

    async fn then(&self, shop: &Shop, steps: &mut Steps) -> Result<(), Failure> {
        self.0.try_once(shop, steps, Phase::Continuing).await.map(drop)
    }
}

impl Sale {
    async fn try_once(
        &self,
        shop: &Shop,
        steps: &mut Steps,
        method: Phase,
    ) -> Result<Handled, Failure> {
        let Shop { world, process, route } = shop;
        world.awake(*process).await;
        let request = CLIENT.try_get().unwrap_or_else(|_| self.without_a_client(shop));
        // A start without a key would give the history a random downstream key.
        let (secrets, identity) = (Default::default(), identity_of(self.key));
        let task = Task::new(&secrets, identity, Fingerprint::NONE, Policy::DEFAULT);
        let run = Running::start(Arc::clone(world), request, Start::keyed(&task, true));
        world.with(|state| {
            let noted = &mut state.history.runs[run.number];
            (noted.method, noted.saga_value) = (method, Some(self.request));
        });
        let mut payment = Payment { run: &run, steps, route: *route };
        let early_end = match method {
            Phase::Forward => payment.pay().await,
            Phase::Continuing => payment.send_receipt().await,
            Phase::Undoing => payment.undo().await,
        };
        let handled = run.finish(early_end.err());
        match handled.end {
            End::Failed { .. } => Err("it has failed".into()),
            End::Paused(pause) => Err(Failure::retry_after(Duration::from_millis(pause), "wait")),
            End::Parked => Err(Failure::park("it needs a person")),
            _ => Ok(handled),
        }
    }

    fn without_a_client(&self, shop: &Shop) -> usize {
        shop.world.with(|State { history, now, .. }| {
            history.requests.push(Request {
                key: self.key,
                content: history.requests[self.request].content,
                process: shop.process,
                // Its claim was made at some time before.
                sent: 0,
                ended: *now,
                reply: Some(Reply::NoClient),
                met_cap: false,
            });
            history.requests.len() - 1
        })
    }
}

impl Shop {
    /// Starts the saga, and makes a response of its answer. That may fail too.
    pub(super) async fn handle(&self, request: usize, steps: Steps) -> Handled {
        let key = self.world.with(|state| state.history.requests[request].key);
        let sale = Sale { request, key, has_subject: self.route.has_subject };
        let failed = End::Failed { cleanly: false };
        let start = async {
            match self.route.form {
                Form::SagaWithThen => steps.start(SaleWithReceipt(sale)).await,
                _ => steps.start(sale).await,
            }
        };
        let Ok(run) = CLIENT.scope(request, start).await else {
            return Handled { run: 0, end: failed };
        };
        let end = self.world.with(|State { history, dice, now, .. }| match dice.below(100) {
            0..10 if *now < CALM_FROM => failed,
            10..14 if history.runs[run].request == request && *now < CALM_FROM => End::Panicked,
            _ => history.runs[run].end,
        });
        if end == End::Panicked {
            resume_unwind(Box::new(()));
        }
        Handled { run, end }
    }

    pub(super) fn into_functions(self, sabotage: Option<Sabotage>) -> Setup {
        let (world, usual) = (Arc::clone(&self.world), Setup::default());
        let settle_time = if sabotage == Some(Sabotage::NeverSettles) { 0 } else { SETTLE_TIME };
        Setup {
            sagas: match self.route.form {
                Form::Simple => usual.sagas.clone(),
                Form::Saga => usual.sagas.with::<Sale>(self),
                Form::SagaWithThen => usual.sagas.with::<SaleWithReceipt>(self),
            },
            on_parked: Some(Arc::new(move |_, parked| {
                let key = key_of(parked.id.key).expect("an operation has a client's key");
                world.with(|state| state.history.ledgers[key].alerts += 1);
                Box::pin(async { true })
            })),
            parked_for: Some(Duration::from_millis(PARKED_FOR)),
            settle_time: Duration::from_millis(settle_time),
            ..usual
        }
    }
}
