//! The recipe in `docs/endpoints.md` for replacing another idempotency middleware.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{
    Router,
    body::{Body, Bytes, to_bytes},
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::post,
};
use idem_runtime::{Idempotency, idempotent};
use tokio::time::sleep;

fn routes_with_both(orders: Orders, old_keys: OldKeys, idempotency: Idempotency) -> Router {
    Router::new()
        .route("/orders", post(create_order))
        // The second deploy removes this layer.
        .layer(from_fn_with_state(old_keys, old_middleware))
        .layer(idempotency)
        .with_state(orders)
}

#[idempotent(scope = "global")]
async fn create_order(State(orders): State<Orders>) -> String {
    orders.create().await
}

/// Counts the orders. Each takes a second.
#[derive(Clone, Default)]
struct Orders(Arc<AtomicUsize>);

impl Orders {
    async fn create(&self) -> String {
        let number = self.0.fetch_add(1, SeqCst) + 1;
        sleep(Duration::from_secs(1)).await;
        format!("order {number}")
    }
}

/// The old middleware's store, with the body of each success.
type OldKeys = Arc<Mutex<HashMap<String, Bytes>>>;

async fn old_middleware(State(keys): State<OldKeys>, request: Request, next: Next) -> Response {
    let key = request.headers()["idempotency-key"].to_str().unwrap().to_owned();
    let stored = keys.lock().unwrap().get(&key).cloned();
    if let Some(body) = stored {
        return body.into_response();
    }
    let (head, body) = next.run(request).await.into_parts();
    let body = to_bytes(body, usize::MAX).await.unwrap();
    if head.status.is_success() {
        keys.lock().unwrap().insert(key, body.clone());
    }
    Response::from_parts(head, Body::from(body))
}

mod tests {
    use tokio::time::timeout;
    use tower::ServiceExt;

    use super::*;

    /// What protects the route on one instance.
    #[derive(Clone, Copy, Debug)]
    enum Release {
        OldOnly,
        Both,
        IdemOnly,
    }

    /// What all instances share.
    #[derive(Clone, Default)]
    struct Fleet {
        orders: Orders,
        old_keys: OldKeys,
        idempotency: Idempotency,
    }

    async fn create_order_as_before(State(orders): State<Orders>) -> String {
        orders.create().await
    }

    impl Fleet {
        fn instance(&self, release: Release) -> Router {
            let Self { orders, old_keys, idempotency } = self.clone();
            match release {
                Release::OldOnly => Router::new()
                    .route("/orders", post(create_order_as_before))
                    .layer(from_fn_with_state(old_keys, old_middleware))
                    .with_state(orders),
                Release::Both => routes_with_both(orders, old_keys, idempotency),
                Release::IdemOnly => Router::new()
                    .route("/orders", post(create_order))
                    .layer(idempotency)
                    .with_state(orders),
            }
        }

        /// Sends the same request each time, and gives the response's body.
        async fn send_to(&self, release: Release) -> Bytes {
            let request = Request::builder().method("POST").uri("/orders");
            let request = request.header("idempotency-key", "1").body(Body::empty()).unwrap();
            let response = self.instance(release).oneshot(request).await.unwrap();
            to_bytes(response.into_body(), usize::MAX).await.unwrap()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_retry_that_spans_either_deploy_in_either_direction_makes_one_order() {
        for (first, retry) in [
            (Release::OldOnly, Release::Both),
            (Release::Both, Release::OldOnly),
            (Release::Both, Release::IdemOnly),
            (Release::IdemOnly, Release::Both),
        ] {
            let fleet = Fleet::default();
            assert_eq!(fleet.send_to(first).await, "order 1");
            assert_eq!(fleet.send_to(retry).await, "order 1", "{first:?}, then {retry:?}");
            assert_eq!(fleet.orders.0.load(SeqCst), 1);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_retry_that_spans_a_swap_in_one_deploy_makes_a_second_order() {
        let fleet = Fleet::default();
        assert_eq!(fleet.send_to(Release::OldOnly).await, "order 1");
        assert_eq!(fleet.send_to(Release::IdemOnly).await, "order 2");
    }

    #[tokio::test(start_paused = true)]
    async fn the_old_middleware_stores_the_response_of_a_client_that_has_left() {
        let fleet = Fleet::default();
        timeout(Duration::from_millis(500), fleet.send_to(Release::Both)).await.unwrap_err();
        sleep(Duration::from_secs(5)).await;
        assert_eq!(fleet.send_to(Release::OldOnly).await, "order 1");
        assert_eq!(fleet.orders.0.load(SeqCst), 1);
    }
}
