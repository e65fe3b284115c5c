//! The shop's sagas. Each method follows a plan, which may have these words too:
//!
//! | Word | What it does |
//! |---|---|
//! | `stumble` | Fails on the first try that comes to it. |
//! | `pause` | The same, and asks for a minute's pause. |
//!
//! A 4xx is a refusal, and a 5xx or a step's error is a failure.

use idem_runtime::{Failure, Outcome, Refusal, Saga, Steps};
use serde::{Deserialize, Serialize};

use super::{
    MINUTE,
    app::{App, Planned},
};

/// The code of one deploy.
#[derive(Clone, Default)]
pub struct Plans {
    pub app: App,
    /// It replaces the plan that the saga was started with.
    pub run: Option<&'static str>,
    pub then: &'static str,
    pub undo: &'static str,
}

impl Plans {
    async fn follow(&self, steps: &mut Steps, plan: &str) -> Result<Planned, Failure> {
        let faults =
            [("stumble", "told to".into()), ("pause", Failure::retry_after(MINUTE, "busy"))];
        for (word, failure) in faults {
            if let Some((before, _)) = plan.split_once(word)
                && self.app.is_first_with(steps.key(word))
            {
                self.app.each_word(steps, before).await?;
                return Err(failure);
            }
        }
        let planned = self.app.each_word(steps, plan).await?;
        if planned.status < 500 { Ok(planned) } else { Err(planned.status.into()) }
    }

    async fn forward(&self, steps: &mut Steps, plan: &str) -> Result<Outcome<Planned>, Failure> {
        let planned = self.follow(steps, self.run.unwrap_or(plan)).await?;
        Ok(if planned.status < 400 {
            Outcome::Finished(planned)
        } else {
            Outcome::Refused(planned)
        })
    }
}

/// Starts the saga that `plan` calls for.
pub async fn start(steps: Steps, plan: &str) -> Result<Planned, Refusal> {
    match plan.ends_with("continue") {
        true => steps.start(Booking(plan.into())).await,
        false => steps.start(Order(plan.into())).await,
    }
}

/// It has no `then`.
#[derive(Serialize, Deserialize)]
pub struct Order(String);

impl Saga for Order {
    const NAME: &'static str = "order";
    type State = Plans;
    type Answer = Planned;

    async fn run(&self, plans: &Plans, steps: &mut Steps) -> Result<Outcome<Planned>, Failure> {
        plans.forward(steps, &self.0).await
    }

    async fn undo(&self, plans: &Plans, steps: &mut Steps) -> Result<(), Failure> {
        plans.follow(steps, plans.undo).await.map(drop)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Booking(String);

impl Saga for Booking {
    const NAME: &'static str = "booking";
    type State = Plans;
    type Answer = Planned;

    async fn run(&self, plans: &Plans, steps: &mut Steps) -> Result<Outcome<Planned>, Failure> {
        plans.forward(steps, &self.0).await
    }

    async fn then(&self, plans: &Plans, steps: &mut Steps) -> Result<(), Failure> {
        plans.follow(steps, plans.then).await.map(drop)
    }

    async fn undo(&self, plans: &Plans, steps: &mut Steps) -> Result<(), Failure> {
        plans.follow(steps, plans.undo).await.map(drop)
    }
}
