//! The example in this process, with one payment of Alice's.

use std::{path::Path, time::Duration};

use axum::{
    body::{Body, to_bytes},
    http::{Method, Request, StatusCode},
    response::Response,
};
use idem_runtime::{Operation, Scope, Unfinished};
use idem_tests::eventually;
use serde_json::Value;
use tempfile::TempDir;
use tower_service::Service;

use super::{app::App, cart};
use crate::support::STORE_TIMEOUT;

pub struct Shop {
    pub app: App,
    directory: TempDir,
}

pub fn buy_with(item: &str, card: &str) -> Request<String> {
    let request = Request::post("/payments").header("authorization", "Bearer alice");
    let request =
        request.header("idempotency-key", "k1").header("content-type", "application/json");
    request.body(cart(item, card).to_string()).unwrap()
}

pub fn buy(item: &str) -> Request<String> {
    buy_with(item, "tok_visa")
}

pub fn payment() -> Operation {
    Operation::request(Scope::user("alice"), Method::POST, "/payments", "k1")
}

impl Shop {
    pub async fn open() -> Self {
        let directory = TempDir::new().unwrap();
        let deadline = Duration::from_secs(3600);
        let app = App::open(directory.path(), deadline, STORE_TIMEOUT).await.unwrap();
        Self { app, directory }
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub async fn send(&self, request: Request<String>) -> Response {
        self.app.router.clone().call(request.map(Body::from)).await.unwrap()
    }

    pub async fn tell_provider(&self, kind: &str, mood: &str) {
        let request = Request::post(format!("/provider/{kind}")).body(mood.into()).unwrap();
        assert_eq!(self.send(request).await.status(), StatusCode::OK);
    }

    pub async fn books(&self) -> Value {
        let request = Request::get("/books").header("authorization", "Bearer alice");
        let response = self.send(request.body(String::new()).unwrap()).await;
        serde_json::from_slice(&to_bytes(response.into_body(), 1 << 20).await.unwrap()).unwrap()
    }

    pub async fn unfinished(&self) -> Option<Unfinished> {
        self.app.idempotency.examine(&payment()).await.unwrap()
    }

    /// Waits until `step` has failed with `text` in its message.
    pub async fn failed(&self, step: &str, text: &str) -> Unfinished {
        let has_failed = async || {
            let unfinished = self.unfinished().await.expect("the payment has ended");
            let failure = unfinished.summary.last_failure.as_ref()?;
            let is_it =
                failure.step.as_deref()? == step && failure.message.as_ref()?.contains(text);
            is_it.then_some(unfinished)
        };
        eventually(&format!("{step} has failed with {text:?}"), has_failed).await
    }

    /// Waits until the payment has ended, and gives the books.
    pub async fn final_books(&self) -> Value {
        let has_ended = async || self.unfinished().await.is_none().then_some(());
        eventually("the payment has ended", has_ended).await;
        self.books().await
    }
}
