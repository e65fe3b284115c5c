//! The recipe in `docs/payments.md` for a timeout on a step.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use idem_runtime::{Failure, Outcome, Saga, Steps};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};
use uuid::Uuid;

#[derive(Serialize, Deserialize)]
struct Sale {
    /// Makes the mistake that the page warns of.
    has_timeout_around_the_step: bool,
}

impl Saga for Sale {
    const NAME: &'static str = "sale";
    type State = Provider;
    type Answer = ();

    async fn run(&self, provider: &Provider, steps: &mut Steps) -> Result<Outcome<()>, Failure> {
        if self.has_timeout_around_the_step {
            let step = steps.run("charge", async move |key| provider.charge(key).await);
            timeout(Duration::from_secs(10), step).await??;
            return Ok(Outcome::Finished(()));
        }
        let charge = async move |key| {
            // Both the timeout and the provider's error become the step's `Err`.
            let charge = timeout(Duration::from_secs(10), provider.charge(key)).await??;
            Ok::<_, Failure>(charge)
        };
        steps.run("charge", charge).await?;
        Ok(Outcome::Finished(()))
    }

    async fn undo(&self, provider: &Provider, steps: &mut Steps) -> Result<(), Failure> {
        let key = steps.key("charge");
        Ok(steps.run("refund", async move |_| provider.refund_if_found(key).await).await?)
    }
}

/// A charge shows in the provider's search this long after the call that made it.
const SEARCH_LAG: Duration = Duration::from_secs(60);

/// It makes a charge as soon as it is called, however long its answer takes.
#[derive(Clone, Default)]
struct Provider {
    answer_time: Arc<Mutex<Duration>>,
    calls: Arc<Mutex<Vec<(Uuid, Instant)>>>,
    refunds: Arc<Mutex<Vec<Uuid>>>,
}

impl Provider {
    async fn charge(&self, key: Uuid) -> io::Result<String> {
        self.calls.lock().unwrap().push((key, Instant::now()));
        let answer_time = *self.answer_time.lock().unwrap();
        sleep(answer_time).await;
        Ok(format!("ch_{key}"))
    }

    async fn refund_if_found(&self, key: Uuid) -> io::Result<()> {
        let calls = self.calls.lock().unwrap();
        if calls.iter().any(|(called, at)| *called == key && at.elapsed() >= SEARCH_LAG) {
            self.refunds.lock().unwrap().push(key);
        }
        Ok(())
    }
}

mod tests {
    use axum::{
        Json, Router,
        body::{Body, to_bytes},
        http::Request,
        routing::post,
    };
    use idem_runtime::{Idempotency, Refusal, idempotent};
    use serde_json::Value;
    use tower::ServiceExt;

    use super::*;
    use crate::engine::scripted::{Fault, Scripted};

    const INSIDE: Sale = Sale { has_timeout_around_the_step: false };
    const AROUND: Sale = Sale { has_timeout_around_the_step: true };
    const NEVER: Duration = Duration::from_hours(24);

    #[idempotent(scope = "global")]
    async fn sell(steps: Steps, Json(sale): Json<Sale>) -> Result<(), Refusal> {
        steps.start(sale).await
    }

    fn open(idempotency: Idempotency, answer_time: Duration) -> (Router, Provider) {
        let provider = Provider::default();
        *provider.answer_time.lock().unwrap() = answer_time;
        let idempotency = idempotency.saga::<Sale>(provider.clone());
        (Router::new().route("/", post(sell)).layer(idempotency), provider)
    }

    /// Gives the status, and then the code if it is a refusal.
    async fn pay(app: &Router, sale: Sale) -> String {
        let body = Body::from(serde_json::to_vec(&sale).unwrap());
        let request = Request::post("/").header("content-type", "application/json");
        let request = request.header("idempotency-key", "1").body(body).unwrap();
        let response = app.clone().oneshot(request).await.unwrap();
        let status = response.status().as_u16();
        let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
        let problem: Value = serde_json::from_slice(&body).unwrap_or_default();
        match problem["error"].as_str() {
            Some(code) => format!("{status} {code}"),
            None => status.to_string(),
        }
    }

    fn keys(provider: &Provider) -> Vec<Uuid> {
        provider.calls.lock().unwrap().iter().map(|(key, _)| *key).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_that_times_out_is_made_again_under_the_same_key() {
        let (app, provider) = open(Idempotency::default(), NEVER);
        let start = Instant::now();
        assert_eq!(pay(&app, INSIDE).await, "503 idempotency_try_again");
        assert_eq!(start.elapsed().as_secs(), 10);

        *provider.answer_time.lock().unwrap() = Duration::ZERO;
        sleep(Duration::from_secs(60)).await;
        let key = keys(&provider)[0];
        assert_eq!(keys(&provider), [key, key]);
        assert_eq!(pay(&app, INSIDE).await, "200");
    }

    #[tokio::test(start_paused = true)]
    async fn a_charge_that_always_times_out_is_refunded_once_it_can_be_found() {
        let idempotency = Idempotency::default().default_deadline(Duration::from_secs(15));
        let (app, provider) = open(idempotency, NEVER);
        assert_eq!(pay(&app, INSIDE).await, "503 idempotency_try_again");

        sleep(Duration::from_secs(600)).await;
        let refunds = provider.refunds.lock().unwrap().clone();
        assert_eq!(refunds, [keys(&provider)[0]]);
        assert_eq!(pay(&app, INSIDE).await, "410 idempotency_undone");
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_timeout_around_the_step_fails_a_call_that_was_answered_in_time() {
        for (sale, expected) in [(INSIDE, "200"), (AROUND, "503 idempotency_store_unavailable")] {
            let (store, idempotency) = Scripted::new();
            // The provider leaves half a second, and the step's checkpoint takes a whole one.
            let slow = Fault::DelayReply(1000);
            store.on_writes(move |sent| if sent.is(b'K') { slow } else { Fault::None });
            let (app, _) = open(idempotency, Duration::from_millis(9500));
            assert_eq!(pay(&app, sale).await, expected);
        }
    }
}
