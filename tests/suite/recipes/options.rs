use std::{convert::Infallible, io, time::Duration};

use axum::{
    Extension, Json, Router,
    extract::State,
    http::{Method, StatusCode},
    response::{IntoResponse, Sse, sse::Event},
    routing::post,
};
use futures_util::{StreamExt, stream};
use idem_runtime::{Attempt, Idempotency, Keep, OnceError, Scope, idempotent};
use serde::Deserialize;

use crate::harness::User;

#[idempotent(scope = account.0)]
async fn pay(account: Extension<u64>, attempt: Attempt) -> impl IntoResponse {
    let charge = charge(attempt.downstream_key("charge").to_string()).await;
    match send_receipt(&charge).await {
        Ok(()) => (StatusCode::CREATED, charge).into_response(),
        Err(_) => (StatusCode::BAD_GATEWAY, Keep::Always, "paid, but no receipt").into_response(),
    }
}

#[idempotent(scope = account.0, stream = "5m")]
async fn answer(account: Extension<u64>) -> impl IntoResponse {
    Sse::new(words().map(|word| Ok::<_, Infallible>(Event::default().data(word))))
}

#[derive(Clone)]
struct Config {
    refund_ttl: Duration,
}

#[idempotent(scope = account.0, ttl = config.refund_ttl)]
async fn refund(account: Extension<u64>, State(config): State<Config>) {}

fn protected_routes(idempotency: &Idempotency, config: Config) -> Router {
    let layer = idempotency
        .router_layer_for(config.clone(), |user: User| Scope::user(user.0))
        .only_if(|request| request.method == Method::POST);
    Router::new().route("/orders", post(async || "ordered")).route_layer(layer).with_state(config)
}

async fn welcome(idempotency: &Idempotency, user: u64) -> Result<String, OnceError<io::Error>> {
    idempotency.once("welcome-mail", user).run(send_mail(user)).await
}

async fn charge(idempotency_key: String) -> String {
    idempotency_key
}

async fn send_receipt(_charge: &str) -> io::Result<()> {
    Err(io::Error::other("the mail server is down"))
}

async fn send_mail(user: u64) -> io::Result<String> {
    Ok(format!("mail {} to {user}", rand::random::<u64>()))
}

/// Takes longer than a stream may without the option.
fn words() -> impl futures_util::Stream<Item = &'static str> {
    stream::iter(["one", "two"]).then(async |word| {
        tokio::time::sleep(Duration::from_millis(800)).await;
        word
    })
}

mod tests {
    use axum::{body::Body, extract::Path};

    use super::*;
    use crate::harness::Server;

    async fn serve() -> Server {
        let idempotency = Idempotency::default();
        let config = Config { refund_ttl: Duration::from_secs(3600) };
        let router = Router::new()
            .route("/pay", post(pay))
            .route("/answer", post(answer))
            .route("/refund", post(refund))
            .with_state(config.clone())
            .layer(idempotency.clone())
            .merge(protected_routes(&idempotency, config));
        Server::start(router.layer(Extension(7_u64))).await
    }

    #[tokio::test]
    async fn each_sample_runs_once() {
        let server = serve().await;
        for (path, status) in [("/pay", 502), ("/answer", 200), ("/refund", 200), ("/orders", 200)]
        {
            let first = server.post(path).await.ran(status);
            server.post(path).await.replays(&first);
        }
        assert_eq!(server.post("/orders").with("x-revoked", 1).await.status, 401);
        assert_eq!(server.post("/answer").await.body, "data: one\n\ndata: two\n\n");
        let idempotency = Idempotency::default();
        assert_eq!(
            welcome(&idempotency, 7).await.unwrap(),
            welcome(&idempotency, 7).await.unwrap()
        );
    }

    #[derive(Deserialize)]
    struct Order {
        id: Option<String>,
    }

    #[idempotent(scope = "tenant")]
    async fn company(_: User) {}

    #[idempotent(scope = auth.0)]
    async fn foreign(auth: User) {}

    #[idempotent(on_crash = "refuse")]
    async fn careful(_: User) {
        std::panic::resume_unwind(Box::new("on purpose"));
    }

    #[idempotent(key = "optional")]
    async fn optional(_: User) {}

    #[idempotent(path = format!("/v1/orders/{id}"))]
    async fn moved(_: User, Path(id): Path<u64>) {}

    #[idempotent(fingerprint = "none")]
    async fn upload(_: User, _: Body) {}

    #[idempotent(preset = "webhook", scope = "global", header = "webhook-id")]
    async fn by_header() {}

    #[idempotent(preset = "webhook", scope = "global", key = event.id, on_missing_key = "run")]
    async fn with_check(Json(event): Json<Order>) {}

    #[tokio::test]
    async fn each_attribute_in_a_table_does_what_its_row_says() {
        let router = Router::new()
            .route("/company", post(company))
            .route("/foreign", post(foreign))
            .route("/careful", post(careful))
            .route("/optional", post(optional))
            .route("/upload", post(upload))
            .route("/v1/orders/{id}", post(moved))
            .route("/v2/orders/{id}", post(moved))
            .route("/by-header", post(by_header))
            .route("/with-check", post(with_check));
        let server = Server::start(router.layer(Idempotency::default())).await;
        let post = |path| server.post(path);
        let event = || post("/with-check").body(r#"{"id":"evt_1"}"#);
        let message = || post("/by-header").keyless().with("webhook-id", "msg_1");
        for (first, second, is_replay) in [
            (post("/company").user("acme/ada"), post("/company").user("acme/bob"), true),
            (post("/foreign"), post("/foreign").user("bob"), false),
            (post("/optional").keyless(), post("/optional").keyless(), false),
            (post("/upload"), post("/upload").body("other"), true),
            (post("/v1/orders/1"), post("/v2/orders/1"), true),
            (post("/v1/orders/2"), post("/v2/orders/3"), false),
            (message(), message().body("other"), true),
            (post("/with-check"), post("/with-check"), false),
            (event(), event(), true),
        ] {
            first.await.ran(200);
            let second = second.await;
            assert_eq!((second.status, second.is_replay()), (200, is_replay));
        }
        post("/careful").send().await.unwrap_err();
        post("/careful").await.refused(424, "outcome_unknown");
    }

    #[test]
    fn the_tables_have_no_other_attribute() {
        let pages =
            [include_str!("../../../docs/options.md"), include_str!("../../../docs/webhooks.md")];
        let spans = pages.iter().flat_map(|page| page.split('`'));
        let attributes: Vec<_> = spans.filter(|span| span.starts_with("#[idempotent(")).collect();
        assert!(!attributes.is_empty());
        for attribute in attributes {
            assert!(include_str!("options.rs").contains(attribute), "{attribute}");
        }
    }
}
