//! The recipe for agentic checkout in `docs/refusals.md`.

use axum::{Json, http::StatusCode};
use idem_runtime::{Idempotency, Refusal};
use serde_json::json;

fn with_agentic_checkout(idempotency: Idempotency) -> Idempotency {
    idempotency.render_refusals_for(|refusal, request| {
        let is_checkout = request.uri.path().starts_with("/ucp/checkout-sessions");
        (is_checkout && *refusal == Refusal::KeyReused).then(|| {
            let body = json!({ "error": refusal.code(), "detail": refusal.to_string() });
            (StatusCode::CONFLICT, Json(body))
        })
    })
}

mod tests {
    use axum::{
        Router,
        http::Method,
        routing::{post, put},
    };
    use idem_runtime::{Attempt, Scope, idempotent};

    use super::*;
    use crate::harness::{Server, User};

    #[idempotent(scope = "user")]
    async fn change(_: User, _: String) -> String {
        rand::random::<u64>().to_string()
    }

    #[tokio::test]
    async fn a_reused_key_gives_409_at_the_checkout_and_422_elsewhere() {
        let checkout = Router::new()
            .route("/checkout-sessions", post(change))
            .route("/checkout-sessions/{id}", put(change))
            .route("/checkout-sessions/{id}/complete", post(change));
        let router = Router::new().nest("/ucp", checkout).route("/orders", post(change));
        let idempotency = with_agentic_checkout(Idempotency::default());
        let server = Server::start(router.layer(idempotency)).await;
        for call in [
            server.post("/ucp/checkout-sessions"),
            server.post("/ucp/checkout-sessions/1").method(Method::PUT),
            server.post("/ucp/checkout-sessions/1/complete"),
        ] {
            let first = call.clone().await.ran(200);
            call.clone().await.replays(&first);
            let reused = call.clone().body("other").await;
            assert_eq!(reused.status, 409);
            assert_eq!(reused.json()["error"], "idempotency_key_reused");
            assert!(!reused.headers.contains_key("retry-after"));
            call.keyless().await.refused(400, "key_missing");
        }
        server.post("/orders").await.ran(200);
        server.post("/orders").body("other").await.refused(422, "key_reused");
    }

    #[tokio::test]
    async fn a_renderer_sees_the_request_wherever_it_is_refused() {
        #[idempotent(scope = "user", stream = "1m")]
        async fn streamed(_: User, _: String) {}

        let idempotency = Idempotency::default()
            .render_refusals(|refusal| (refusal.status(), "usual"))
            .render_refusals_for(|refusal, request| {
                let version = request.headers.get("x-version")?.to_str().ok()?;
                Some((refusal.status(), format!("{} {} {version}", request.method, request.uri)))
            });
        let layered = put(async || ()).route_layer(idempotency.router_layer(|_| Scope::global()));
        let routes = Router::new()
            .route("/annotated", put(change))
            .route("/streamed", put(streamed))
            .route("/layered", layered)
            .route("/unannotated", put(async |_: Attempt| ()));
        let server = Server::start(Router::new().nest("/api", routes).layer(idempotency)).await;
        for (route, status) in
            [("annotated", 422), ("streamed", 422), ("layered", 422), ("unannotated", 500)]
        {
            let path = format!("/api/{route}?page=1");
            let call = server.post(&path).method(Method::PUT);
            call.clone().await;
            let reply = call.clone().body("other").with("x-version", 2).await;
            assert_eq!((reply.status, reply.body), (status, format!("PUT {path} 2").into()));
            assert_eq!(call.body("other").await.body, "usual");
        }
    }
}
