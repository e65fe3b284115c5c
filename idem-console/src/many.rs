//! One verb for many operations.
//!
//! A form's job is kept in the store, as values of `once`: its plan, and the outcome of each part of that.
//! So any instance can show its progress or go on with it, and a form that is sent twice is one job.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use idem_runtime::{
    Idempotency, KeyState, Once, OnceError, Operation, Scope,
    operations::{MendError, Seen},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};

use crate::{problem::Problem, verb::Verb};

/// So many fit into a form, and into a stored value of the default size.
pub(crate) const MOST: usize = 5000;
const PART: usize = 100;
const NAME: &str = "idem-console";
const KEPT_FOR: Duration = Duration::from_hours(24);
const LEASE: Duration = Duration::from_secs(10);
/// Most jobs are done within this time, so their operator never sees one that is running.
const PATIENCE: Duration = Duration::from_secs(2);

/// What an operator has asked for.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) verb: Verb,
    pub(crate) operator: String,
    pub(crate) reason: String,
    pub(crate) includes_stale_calls: bool,
    pub(crate) seen: Vec<String>,
}

impl Plan {
    /// Carries out the verb for `seen`, which is some of the plan's list.
    pub(crate) async fn carry_out(
        &self,
        idempotency: &Idempotency,
        seen: &[String],
    ) -> Result<Vec<(Seen, Result<(), MendError>)>, Problem> {
        if self.seen.len() > MOST {
            return Err(Problem::invalid("One request acts on 5,000 operations at most."));
        }
        let operator = idempotency.operator(&self.operator, &self.reason);
        let many = operator.many(parsed(seen)?).include_stale_calls(self.includes_stale_calls);
        Ok(match self.verb.for_many()? {
            Verb::Undo => many.undo().await?,
            _ => many.resume().await?,
        })
    }
}

fn parsed(seen: &[String]) -> Result<Vec<Seen>, Problem> {
    let parsed: Result<_, _> = seen.iter().map(|it| it.parse()).collect();
    parsed.map_err(|_| Problem::invalid("Send each `seen` as it came with its operation."))
}

/// An operation that a job has left as it was.
#[derive(Serialize, Deserialize)]
pub(crate) struct Skipped {
    pub(crate) seen: String,
    pub(crate) why: String,
}

pub(crate) struct Progress {
    /// How many of the plan's operations it has acted on or skipped.
    pub(crate) reached: usize,
    pub(crate) skipped: Vec<Skipped>,
    pub(crate) is_running: bool,
}

/// The key under which one piece of a job is stored.
#[derive(Clone, Copy, Serialize)]
enum Piece {
    Plan,
    /// It is held while an instance works on the job.
    Work,
    Part(usize),
}

#[derive(Clone)]
pub(crate) struct Job {
    pub(crate) idempotency: Idempotency,
    pub(crate) id: String,
}

impl Job {
    /// `form` tells this form from another with the same content.
    pub(crate) async fn create(
        idempotency: Idempotency,
        plan: Plan,
        form: &str,
    ) -> Result<Self, Problem> {
        parsed(&plan.seen)?;
        plan.carry_out(&idempotency, &[]).await?;
        let digest = Sha256::digest(serde_json::to_vec(&(&plan, form)).map_err(Problem::invalid)?);
        let job = Self { idempotency, id: BASE64_URL_SAFE_NO_PAD.encode(&digest[..18]) };
        job.once(Piece::Plan).run(async { Ok::<_, Problem>(plan) }).await?;
        Ok(job)
    }

    pub(crate) async fn plan(&self) -> Result<Plan, Problem> {
        let gone = || Problem::not_found("There is no such job. A job is kept for a day.");
        self.read(Piece::Plan).await?.ok_or_else(gone)
    }

    /// Does the parts that are left, and goes on in the background if that takes long.
    pub(crate) async fn run(&self) -> Result<(), Problem> {
        let (job, plan) = (self.clone(), Arc::new(self.plan().await?));
        let work = self.once(Piece::Work).run(async move {
            for number in 0..plan.seen.len().div_ceil(PART) {
                let part = || do_part(job.idempotency.clone(), Arc::clone(&plan), number);
                // The parts before it load the store, so one refusal does not stop the job.
                if job.once(Piece::Part(number)).run(part()).await.is_err() {
                    tokio::time::sleep(PATIENCE).await;
                    job.once(Piece::Part(number)).run(part()).await?;
                }
            }
            Ok::<_, Problem>(())
        });
        // If it fails, its page says that it has stopped.
        let _ = tokio::time::timeout(PATIENCE, tokio::spawn(work)).await;
        Ok(())
    }

    pub(crate) async fn progress(&self, plan: &Plan) -> Result<Progress, Problem> {
        let is_running = self.state(Piece::Work).await? == Some(KeyState::Running);
        let mut progress = Progress { reached: 0, skipped: Vec::new(), is_running };
        while progress.reached < plan.seen.len() {
            let part = Piece::Part(progress.reached / PART);
            let Some(skipped) = self.read::<Vec<Skipped>>(part).await? else { break };
            progress.skipped.extend(skipped);
            progress.reached = plan.seen.len().min(progress.reached + PART);
        }
        Ok(progress)
    }

    fn once(&self, piece: Piece) -> Once {
        self.idempotency.once(NAME, (&self.id, piece)).ttl(KEPT_FOR).lease(LEASE).wait(LEASE)
    }

    async fn state(&self, piece: Piece) -> Result<Option<KeyState>, Problem> {
        let key = Operation::once(Scope::global(), NAME, (&self.id, piece));
        Ok(self.idempotency.inspect(&key).await?.map(|it| it.state))
    }

    async fn read<T>(&self, piece: Piece) -> Result<Option<T>, Problem>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
    {
        match self.state(piece).await? {
            Some(KeyState::Done(_)) => match self.once(piece).run(async { Err(()) }).await {
                Ok(value) => Ok(Some(value)),
                Err(OnceError::Refused(refusal)) => Err(refusal.into()),
                Err(_) => Ok(None),
            },
            Some(KeyState::NotStored(_)) => Err(Problem::invalid(
                "The list is too long for the app's `max_response_bytes`. Choose fewer operations.",
            )),
            _ => Ok(None),
        }
    }
}

async fn do_part(
    idempotency: Idempotency,
    plan: Arc<Plan>,
    number: usize,
) -> Result<Vec<Skipped>, Problem> {
    let outcomes = plan
        .carry_out(&idempotency, plan.seen.chunks(PART).nth(number).unwrap_or_default())
        .await?;
    let skipped = |(seen, outcome): (Seen, Result<(), MendError>)| {
        Some(Skipped { seen: seen.to_string(), why: outcome.err()?.to_string() })
    };
    Ok(outcomes.into_iter().filter_map(skipped).collect())
}
