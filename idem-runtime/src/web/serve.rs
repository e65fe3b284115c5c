//! Takes a handler through the engine, and turns the outcome into a response.

use std::{future::poll_fn, pin::Pin, sync::Arc};

use axum::response::Response;
use futures_util::future::BoxFuture;
use http::HeaderValue;

use super::{
    REPLAYED,
    exchange::Exchange,
    options::rules::Cookies,
    request::intake::{Action, Plan},
    response::{
        capture::{Early, Handled},
        cookie_layer::Relay,
        early::{self, Settled},
        guarded::Respond,
        problem::{self, Audience},
    },
};
use crate::{
    engine::{
        self, Outcome, Task, Work, attempt::Start, policy::Policy, steps::slot::StepsSlot,
        transaction::slot::TransactionSlot,
    },
    identity::{Caller, Fingerprint, Identity, RecordId},
    record::Answer,
    refusal::Refusal,
    telemetry::{self, Observer},
};

struct Call {
    exchange: Option<Arc<Exchange>>,
    handler: Pin<Box<dyn Respond>>,
    cookies: Cookies,
    early: Option<Box<Early>>,
}

impl Call {
    /// The policy still decides how a `Tx` ends.
    async fn run_keyless(self, policy: Policy, caller: Caller) -> Result<Handled, Refusal> {
        if let Some((slot, exchange)) = self.transaction().zip(self.exchange.clone()) {
            let engine = &exchange.idempotency.engine;
            return Box::pin(engine::transaction::run_keyless(engine, &policy, caller, self, slot))
                .await;
        }
        Ok(self.run(Start::KEYLESS).await)
    }
}

impl Work for Call {
    type Output = Handled;

    async fn run(mut self, start: Start) -> Handled {
        engine::detach::handler_starts();
        if let Some(attempt) = self.exchange.as_ref().and_then(|exchange| exchange.attempt.get()) {
            attempt.begin(start);
        }
        let response = poll_fn(|context| self.handler.as_mut().poll_response(context)).await;
        Handled {
            response,
            took_attempt: self.takes_attempt(),
            cookies: self.cookies,
            early: self.early,
        }
    }

    fn held_bytes(&self) -> usize {
        self.exchange.as_ref().map_or(0, |exchange| exchange.body_bytes())
    }

    fn transaction(&self) -> Option<Arc<TransactionSlot>> {
        self.exchange.as_ref()?.transaction.get().cloned()
    }

    fn steps(&self) -> Option<Arc<StepsSlot>> {
        self.exchange.as_ref()?.steps.get().cloned()
    }

    fn takes_attempt(&self) -> bool {
        self.exchange.as_ref().is_some_and(|exchange| exchange.is_attempt_taken())
    }
}

pub(super) fn serve(
    mut plan: Plan,
    handler: Pin<Box<dyn Respond>>,
) -> BoxFuture<'static, Response> {
    engine::pin_in_place(|| async move {
        // The plan is large, so its parts are borrowed where they lie.
        let Plan { ref exchange, ref observer, is_safe, audience, cookies, .. } = plan;
        let call = Call { exchange: exchange.clone(), handler, cookies, early: None };
        // Steps need a key, and one that nobody else has still lets them be recovered.
        if let (Action::Bypass(policy, caller), Some(exchange)) = (&plan.action, exchange)
            && call.steps().is_some()
        {
            let identity = Identity::keyless(RecordId::random(), *caller);
            let secrets = &exchange.idempotency.engine.secrets;
            let task = Task::new(secrets, identity, Fingerprint::NONE, *policy);
            plan.action = Action::Protect(Task { derived: true, ..task });
        }
        let result = match (&plan.action, exchange) {
            (Action::Protect(task), _)
                if task.policy.stream.is_some() && call.transaction().is_some() =>
            {
                Err(telemetry::misconfigured(
                    "`stream` would report success before `Tx` has committed: remove it, or commit \
                     with `once(..).run_with_tx(..)` before the stream starts",
                ))
            }
            (Action::Protect(task), Some(exchange))
                if task.policy.stream.is_some() || plan.relay.is_some() =>
            {
                return Box::pin(protect_early(
                    Arc::clone(exchange),
                    *task,
                    call,
                    plan.observer,
                    audience,
                    plan.relay,
                ))
                .await;
            }
            (Action::Protect(task), Some(exchange)) => {
                let outcome =
                    engine::execute(&exchange.idempotency.engine, task, call, observer).await;
                return respond(exchange, audience, outcome).into_response();
            }
            (Action::Protect(_), None) => Err(super::exchange::missing_layer()),
            (Action::Refuse(refusal), _) => Err(refusal.clone()),
            (Action::Bypass(policy, caller), Some(exchange)) if !is_safe => {
                let (held_bytes, work) = (call.held_bytes(), call.run_keyless(*policy, *caller));
                Box::pin(engine::execute_keyless(
                    &exchange.idempotency.engine,
                    *caller,
                    held_bytes,
                    work,
                    observer,
                ))
                .await
            }
            (Action::Bypass(policy, caller), _) => call.run_keyless(*policy, *caller).await,
        };
        match result {
            Ok(handled) => {
                observer.ended("bypassed");
                handled.response
            }
            Err(refusal) => {
                observer.refused(&refusal);
                problem::render(exchange.as_deref(), audience, &refusal)
            }
        }
    })
}

/// Serves a request whose response may leave before its record is made.
async fn protect_early(
    exchange: Arc<Exchange>,
    task: Task,
    mut call: Call,
    observer: Observer,
    audience: Audience,
    relay: Option<Relay>,
) -> Response {
    early::serve(
        exchange.idempotency.engine.jobs.recordings.clone(),
        relay.clone(),
        move |handoff| {
            call.early = Some(Box::new(Early { handoff, stream: task.policy.stream }));
            Box::pin(async move {
                let mut outcome =
                    engine::execute(&exchange.idempotency.engine, &task, call, &observer).await;
                if let (Outcome::Replayed(answer), Some(relay)) = (&mut outcome, relay) {
                    relay.set_last(&mut answer.headers);
                }
                respond(&exchange, audience, outcome)
            })
        },
    )
    .await
}

fn respond(exchange: &Exchange, audience: Audience, outcome: Outcome<Handled>) -> Settled {
    match outcome {
        Outcome::Ran(handled) | Outcome::Unprotected(handled) => {
            Settled::Answered(handled.response)
        }
        Outcome::Rendered(handled) => Settled::Answered(as_replay(handled.response)),
        Outcome::Replayed(answer) => Settled::Answered(as_replay(response_of(answer))),
        Outcome::Refused(refusal) => {
            Settled::Refused(problem::render(Some(exchange), audience, &refusal))
        }
    }
}

fn response_of(answer: Answer) -> Response {
    let mut response = Response::new(answer.body.into());
    *response.status_mut() = answer.status;
    *response.headers_mut() = answer.headers;
    response
}

fn as_replay(mut response: Response) -> Response {
    // Only a map with tens of thousands of names has no room, and then the replay goes unmarked.
    let _ = response.headers_mut().try_insert(REPLAYED, HeaderValue::from_static("true"));
    response
}
