//! Customers who open several tabs on an order, and the webhooks that follow what they do.

use std::{sync::Arc, time::Duration};

use axum::http::{Method, StatusCode};
use futures_util::future::join_all;
use idem_runtime::{Idempotency, Operation, Scope};
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use serde::Serialize;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Tab,
    bank::{Bank, Standing},
    shop::{Cart, LONG, State, Status, Verb, WAITING},
};
use crate::{
    CHECKOUT_EVERY, LEASE, PATIENCE,
    clients::{USERS, client},
};

/// The limit of a saga whose customer walks away or is late.
const SHORT: Duration = Duration::from_secs(2);
/// A saga's pauses grow with each failure and each "not yet", and a few long ones would use up [`PATIENCE`].
/// So once it has been watched for this long, its pauses are cut short.
const HURRY_AFTER: Duration = Duration::from_secs(30);
/// A tab is closed once it has been told so often that another has the order.
const MOST_REFUSALS: u32 = 4;

/// What a customer does on the bank's page.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    Approves,
    Declines,
    WalksAway,
    /// At about the saga's limit.
    ApprovesLate,
    Cancels,
    /// Both at about the same time.
    ApprovesAndCancels,
}

/// What becomes of the bank's webhook.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Webhook {
    Once,
    /// It comes before the saga has begun, and before the customer has chosen, but not afterwards.
    Early,
    Doubled,
    Lost,
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub tab: Tab,
    pub choice: Choice,
    pub webhook: Webhook,
    /// How long the customer takes.
    pause: Duration,
}

/// The tabs of one order.
pub fn plan(random: &mut StdRng, order: u32) -> Vec<Plan> {
    use {Choice::*, Webhook::*};
    let choices =
        [Approves, Approves, Declines, WalksAway, ApprovesLate, Cancels, ApprovesAndCancels];
    let count = random.random_range(1..=4);
    let plan = |number| Plan {
        tab: Tab { order, number },
        choice: *choices.choose(random).unwrap(),
        webhook: *[Once, Early, Doubled, Lost].choose(random).unwrap(),
        pause: Duration::from_millis(random.random_range(0..400)),
    };
    (0..count).map(plan).collect()
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    /// One of the saga's answers.
    Answer(StatusCode),
    SubjectTaken,
    Undone,
    Stuck,
    Unexpected(String),
}

/// What one tab has seen.
#[derive(Debug)]
pub struct Visit {
    pub plan: Plan,
    /// The id of its key.
    pub id: String,
    pub replies: Vec<Reply>,
    /// What each verb has said, of whichever saga had the order.
    pub statuses: Vec<(Verb, Status)>,
    /// The bank has taken its approval.
    pub has_approved: bool,
    /// What an operator saw of the saga that has not ended in time, if there is one.
    pub stuck: Option<String>,
}

#[derive(Clone)]
pub struct Customers {
    client: reqwest::Client,
    ports: Arc<[u16]>,
    bank: Bank,
}

impl Customers {
    pub fn new(ports: &[u16], bank: Bank) -> Self {
        Self { client: client(), ports: ports.into(), bank }
    }

    pub async fn pay(self, tabs: Vec<Plan>) -> Vec<Visit> {
        join_all(tabs.into_iter().map(|plan| self.visit(plan))).await
    }

    async fn visit(&self, plan: Plan) -> Visit {
        let (user, key) = (Scope::custom(user_of(plan.tab).as_bytes()), key_of(plan.tab));
        let request = Operation::request(user, Method::POST, "/checkout", key);
        let id = Idempotency::default().record_id(&request).unwrap().to_string();
        let (replies, statuses) = (Vec::new(), Vec::new());
        let mut visit = Visit { plan, id, replies, statuses, has_approved: false, stuck: None };
        if plan.webhook == Webhook::Early {
            self.act(&mut visit, Verb::Wake).await;
        }
        for _ in 0..MOST_REFUSALS {
            match self.check_out(&mut visit).await {
                Reply::SubjectTaken => sleep(LEASE).await,
                Reply::Answer(WAITING) => {
                    self.choose(&mut visit).await;
                    // A retry would ask the bank again, and so hide a saga that never does.
                    self.watch(&mut visit, Verb::Status).await;
                    self.check_out(&mut visit).await;
                    break;
                }
                _ => break,
            }
        }
        visit
    }

    async fn choose(&self, visit: &mut Visit) {
        let (Plan { tab, choice, webhook, pause }, opened) = (visit.plan, Instant::now());
        if webhook == Webhook::Early {
            self.act(visit, Verb::Wake).await;
        }
        let lateness = if choice == Choice::ApprovesLate { SHORT * 9 / 10 } else { Duration::ZERO };
        sleep_until(opened + lateness + pause).await;
        match choice {
            Choice::WalksAway | Choice::Cancels => {}
            Choice::Declines => _ = self.bank.decide(tab, Standing::Declined),
            _ => visit.has_approved = self.bank.decide(tab, Standing::Approved),
        }
        let wakes = match webhook {
            Webhook::Once => 1,
            Webhook::Doubled => 2,
            Webhook::Early | Webhook::Lost => 0,
        };
        let mut verbs = vec![Verb::Wake; wakes];
        if matches!(choice, Choice::Cancels | Choice::ApprovesAndCancels) {
            verbs.push(Verb::Cancel);
        }
        let use_verb = async |verb| Some((verb, self.status(tab, verb).await?));
        visit
            .statuses
            .extend(join_all(verbs.into_iter().map(use_verb)).await.into_iter().flatten());
    }

    /// Uses `verb` until the tab's own saga has ended. After a cancel, that goes for any tab's.
    async fn watch(&self, visit: &mut Visit, verb: Verb) {
        let since = Instant::now();
        while let Some((State::Open | State::Undoing, id)) = self.act(visit, verb).await
            && (id == visit.id || verb == Verb::Cancel)
        {
            if since.elapsed() >= PATIENCE {
                let examined = self.send(&format!("/examine/{id}"), visit.plan.tab, ()).await;
                visit.stuck = Some(format!("{examined:?}"));
                return;
            } else if since.elapsed() >= HURRY_AFTER {
                self.act(visit, Verb::Hurry).await;
            }
            sleep(LEASE / 2).await;
        }
    }

    /// Once no request is under way, ends any saga that a late request has begun for a closed tab.
    /// Then each tab that has a payment asks again.
    pub async fn wind_up(&self, visits: &mut [Visit]) {
        self.watch(&mut visits[0], Verb::Cancel).await;
        let payments = self.bank.account(visits[0].plan.tab.order).payments;
        for visit in visits.iter_mut() {
            if payments.iter().any(|payment| payment.tab == visit.plan.tab) {
                self.check_out(visit).await;
            }
        }
    }

    async fn act(&self, visit: &mut Visit, verb: Verb) -> Status {
        let status = self.status(visit.plan.tab, verb).await;
        if status.is_none() {
            visit.stuck = Some(format!("No server has answered {verb:?}."));
        }
        let status = status.flatten();
        // Only the last of equal entries stays, so that a long watch does not fill the report.
        let said = (verb, status.clone());
        visit.statuses.retain(|it| *it != said);
        visit.statuses.push(said);
        status
    }

    /// `None` if no server has answered in time.
    async fn status(&self, tab: Tab, verb: Verb) -> Option<Status> {
        let (_, body) = self.send(&format!("/orders/{}", tab.order), tab, verb).await?;
        Some(serde_json::from_str(&body).unwrap())
    }

    async fn check_out(&self, visit: &mut Visit) -> Reply {
        let Plan { tab, choice, .. } = visit.plan;
        let is_late = matches!(choice, Choice::WalksAway | Choice::ApprovesLate);
        let cart = Cart { tab, limit: if is_late { SHORT } else { LONG } };
        let reply = match self.send("/checkout", tab, cart).await {
            None => Reply::Stuck,
            Some((status, body)) if body.is_empty() => Reply::Answer(status),
            Some((_, body)) if body.contains("idempotency_subject_taken") => Reply::SubjectTaken,
            Some((_, body)) if body.contains("idempotency_undone") => Reply::Undone,
            Some((status, body)) => Reply::Unexpected(format!("{status} {body:.300}")),
        };
        visit.replies.push(reply.clone());
        reply
    }

    /// Tries any server until one gives a response that does not ask for a retry.
    async fn send(
        &self,
        path: &str,
        tab: Tab,
        body: impl Serialize,
    ) -> Option<(StatusCode, String)> {
        let (deadline, mut patience) = (Instant::now() + PATIENCE, LEASE);
        while Instant::now() < deadline {
            let port = self.ports[rand::random_range(0..self.ports.len())];
            let request = self.client.post(format!("http://127.0.0.1:{port}{path}")).json(&body);
            let request =
                request.header("x-user", user_of(tab)).header("idempotency-key", key_of(tab));
            if let Ok(response) = request.timeout(patience).send().await
                && let (status, Ok(body)) = (response.status(), response.text().await)
                && status != StatusCode::SERVICE_UNAVAILABLE
                && !body.contains("idempotency_in_progress")
            {
                return Some((status, body));
            }
            // It grows, so that a starved server gets to answer in the end.
            patience += LEASE / 5;
            sleep(Duration::from_millis(rand::random_range(0..800))).await;
        }
        None
    }
}

/// Users take turns in a SQL store's queue, so one who had every order would be starved as a flood is.
fn user_of(tab: Tab) -> String {
    (tab.order / CHECKOUT_EVERY % USERS).to_string()
}

fn key_of(tab: Tab) -> String {
    format!("{}-{}", tab.order, tab.number)
}
