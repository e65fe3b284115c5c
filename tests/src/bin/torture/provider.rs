//! A payment provider that forgets its keys. It lives in the test's own process, which no fault hits.
//!
//! A call may be on its way for any time, so the provider goes by when its step was reached. Once
//! somebody has looked an effect up, it refuses the calls from before that look, as a provider that
//! can void a reference does. So its books assume no speed.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{Json, Router, extract::State, http::StatusCode, routing::post};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{net::TcpListener, task::JoinSet};

use crate::{checkouts::bank::Bank, now};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    Charge,
    Refund,
    Receipt,
}

#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Has the effect, unless the key is known.
    Act { effect: Effect, key: String, reached: Duration, keeps_key_for: Duration },
    /// Says whether the effect has happened, under this key or else under any.
    Find { effect: Effect, key: Option<String> },
    /// Forgets the keys of this effect now, as it would have by the time that a person comes.
    Forget { effect: Effect },
}

/// What the provider has done for one operation.
#[derive(Clone, Debug, Default)]
pub struct Account {
    entries: Vec<Entry>,
    refuses_before: Duration,
}

#[derive(Clone, Debug)]
struct Entry {
    effect: Effect,
    key: String,
    forgotten_at: Duration,
}

impl Account {
    pub fn count(&self, effect: Effect) -> usize {
        self.entries.iter().filter(|entry| entry.effect == effect).count()
    }

    fn answer(&mut self, call: Call) -> bool {
        match call {
            Call::Act { effect, key, reached, keeps_key_for } => {
                if self.entries.iter().any(|it| it.key == key && reached < it.forgotten_at) {
                    return true;
                }
                if reached < self.refuses_before {
                    return false;
                }
                self.entries.push(Entry { effect, key, forgotten_at: now() + keeps_key_for });
                true
            }
            Call::Find { effect, key } => {
                self.refuses_before = now();
                let has_key = |entry: &Entry| key.as_ref().is_none_or(|key| *key == entry.key);
                self.entries.iter().any(|entry| entry.effect == effect && has_key(entry))
            }
            Call::Forget { effect } => {
                for entry in self.entries.iter_mut().filter(|entry| entry.effect == effect) {
                    entry.forgotten_at = entry.forgotten_at.min(now());
                }
                true
            }
        }
    }
}

/// By the number of the operation.
pub type Books = HashMap<u32, Account>;

pub struct Provider {
    pub port: u16,
    pub bank: Bank,
    books: Arc<Mutex<Books>>,
    _server: JoinSet<std::io::Result<()>>,
}

impl Provider {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, books) = (listener.local_addr().unwrap().port(), Arc::default());
        let router = Router::new().route("/", post(answer)).with_state(Arc::clone(&books));
        let (bank, mut server) = (Bank::default(), JoinSet::new());
        server.spawn(axum::serve(listener, router.merge(bank.routes())).into_future());
        Self { port, bank, books, _server: server }
    }

    pub fn books(&self) -> Books {
        self.books.lock().unwrap().clone()
    }
}

async fn answer(
    State(books): State<Arc<Mutex<Books>>>,
    Json((operation, call)): Json<(u32, Call)>,
) -> Json<bool> {
    Json(books.lock().unwrap().entry(operation).or_default().answer(call))
}

/// A server's way to the provider.
#[derive(Clone)]
pub struct Client {
    client: reqwest::Client,
    url: Arc<str>,
}

impl Client {
    pub fn to(port: u16) -> Self {
        Self { client: crate::clients::client(), url: format!("http://127.0.0.1:{port}").into() }
    }

    pub async fn call(&self, operation: u32, call: Call) -> Result<bool, StatusCode> {
        self.post("/", (operation, call)).await
    }

    pub async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: impl Serialize,
    ) -> Result<T, StatusCode> {
        let request = self.client.post(format!("{}{path}", self.url)).json(&body);
        let answer = async { request.timeout(Duration::from_secs(10)).send().await?.json().await };
        answer.await.or(Err(StatusCode::SERVICE_UNAVAILABLE))
    }
}
