//! Code that follows `docs/operations.md`. The page quotes only `allow_retry`.

use axum::{
    Router,
    extract::{Request, State},
    http::{Method, StatusCode},
    middleware::{Next, from_fn},
    response::Response,
};
use idem_runtime::{Idempotency, KeyState, Keyring, Operation, Refusal, Scope};

async fn ready(State(idempotency): State<Idempotency>) -> StatusCode {
    let checked = idempotency.check_ready().await;
    let checked = checked.inspect_err(|error| tracing::warn!(%error, "not ready"));
    checked.map_or(StatusCode::SERVICE_UNAVAILABLE, |()| StatusCode::OK)
}

tokio::task_local!(static LOCALE: String);

async fn set_locale(request: Request, next: Next) -> Response {
    let locale = request.headers().get("accept-language").and_then(|value| value.to_str().ok());
    LOCALE.scope(locale.unwrap_or("en").to_owned(), next.run(request)).await
}

fn app(routes: Router, idempotency: Idempotency) -> Router {
    routes.layer(idempotency.keep_task_local(&LOCALE)).layer(from_fn(set_locale))
}

async fn allow_retry(idempotency: &Idempotency, user: u64, key: &str) -> Result<bool, Refusal> {
    let payment = Operation::request(Scope::user(user), Method::POST, "/payments", key);
    println!("{:?}", idempotency.inspect(&payment).await?);
    idempotency.forget(&payment, KeyState::Crashed).await
}

fn encrypted(idempotency: Idempotency, new: [u8; 32], old: [u8; 32]) -> Idempotency {
    idempotency.encryption(Keyring::new(new).also_open(old))
}

mod tests {
    use std::time::Duration;

    use axum::{Extension, body::Body, http::HeaderMap, routing::post};
    use idem_runtime::{MemoryStore, UserScope, idempotent};
    use tokio::time::{sleep, timeout};
    use tower::ServiceExt;

    use super::*;
    use crate::harness::{Logs, Server, Shop};

    #[tokio::test]
    async fn a_full_store_is_not_ready() {
        let full = Idempotency::new(MemoryStore::with_capacity(0));
        assert_eq!(ready(State(full)).await, 503);
        assert_eq!(ready(State(Idempotency::default())).await, 200);
    }

    #[tokio::test]
    async fn the_cause_of_a_503_is_logged_under_the_target_that_the_page_names() {
        let page = include_str!("../../../docs/operations.md");
        let filter = page.split_once("RUST_LOG=my_app=info,").expect("the page has no filter").1;
        let (logs, target) = (Logs::capture(), filter.split_once('=').unwrap().0);
        let server = Shop::default().serve(Idempotency::new(MemoryStore::with_capacity(0))).await;
        server.post("/orders").await.refused(503, "store_unavailable");
        logs.have(&[&format!(" {target}::"), "full"]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_locale_outlasts_a_hang_up() {
        #[idempotent(scope = "global", wait = "10s")]
        async fn greet() -> String {
            sleep(Duration::from_secs(2)).await;
            LOCALE.get()
        }

        let app = app(Router::new().route("/", post(greet)), Idempotency::default());
        let send = |locale| {
            let request = Request::post("/").header("idempotency-key", "K");
            app.clone()
                .oneshot(request.header("accept-language", locale).body(Body::empty()).unwrap())
        };
        timeout(Duration::from_secs(1), send("de")).await.unwrap_err();
        let replay = send("fr").await.unwrap().into_body();
        assert_eq!(axum::body::to_bytes(replay, 10).await.unwrap(), "de");
    }

    #[tokio::test]
    async fn a_crashed_payment_runs_once_its_key_is_forgotten() {
        #[derive(Clone)]
        struct User(u64);

        impl UserScope for User {
            fn user_id(&self) -> impl serde::Serialize {
                self.0
            }
        }

        #[idempotent(scope = "user", on_crash = "refuse")]
        async fn pay(_: Extension<User>, headers: HeaderMap) {
            assert!(!headers.contains_key("x-crash"));
        }

        let idempotency = Idempotency::default();
        let routes = Router::new().route("/payments", post(pay)).layer(Extension(User(7)));
        let server = Server::start(routes.layer(idempotency.clone())).await;
        server.post("/payments").with("x-crash", 1).send().await.unwrap_err();
        server.post("/payments").until_answered().await.refused(424, "outcome_unknown");
        assert_eq!(allow_retry(&idempotency, 7, "K").await, Ok(true));
        server.post("/payments").await.ran(200);
    }

    #[tokio::test]
    async fn a_response_replays_after_its_key_is_rotated() {
        let (shop, store) = (Shop::default(), MemoryStore::new());
        let serve = |new, old| shop.serve(encrypted(Idempotency::new(store.clone()), new, old));
        let first = serve([1; 32], [0; 32]).await.post("/orders").await.ran(201);
        serve([2; 32], [1; 32]).await.post("/orders").await.replays(&first);
        serve([3; 32], [2; 32]).await.post("/orders").await.refused(503, "store_unavailable");
    }
}
