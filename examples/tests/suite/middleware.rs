use std::{
    collections::VecDeque,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::{Body, Bytes},
    http::{HeaderMap, HeaderName, Method, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use futures_util::{StreamExt, future::join_all, stream};
use idem_runtime::{
    Idempotency, Refusal,
    client::{Key, RetryMiddleware},
    idempotent,
};
use idem_tests::{Link, Proxy, eventually};
use parking_lot::Mutex;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};

use crate::support::serve;

/// A server that gives these answers in turn, and then 200.
struct Script {
    port: u16,
    url: String,
    requests: Arc<Mutex<Vec<(HeaderMap, Bytes)>>>,
}

impl Script {
    async fn of(answers: impl IntoIterator<Item = Response>) -> Self {
        let answers = Arc::new(Mutex::new(VecDeque::from_iter(answers)));
        let requests = Arc::<Mutex<Vec<_>>>::default();
        let seen = Arc::clone(&requests);
        let port = serve(Router::new().fallback(async move |headers: HeaderMap, body: Bytes| {
            seen.lock().push((headers, body));
            answers.lock().pop_front().unwrap_or_else(|| "done".into_response())
        }))
        .await;
        Self { port, url: format!("http://127.0.0.1:{port}/orders"), requests }
    }

    async fn post(&self) -> reqwest::Response {
        client(quick()).post(&self.url).body("order").send().await.unwrap()
    }

    fn values_of(&self, name: &str) -> Vec<Option<String>> {
        let value = |headers: &HeaderMap| Some(headers.get(name)?.to_str().unwrap().to_owned());
        self.requests.lock().iter().map(|(headers, _)| value(headers)).collect()
    }

    /// How many requests came. All must have had one key and one body.
    #[track_caller]
    fn tries(&self) -> usize {
        let requests = self.requests.lock();
        assert!(requests[0].0.contains_key(Key::HEADER));
        assert!(requests.iter().all(|request| *request == requests[0]), "{requests:?}");
        requests.len()
    }
}

fn quick() -> RetryMiddleware {
    RetryMiddleware::new().backoff(Duration::from_millis(1))
}

fn client(middleware: RetryMiddleware) -> ClientWithMiddleware {
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    ClientBuilder::new(http).with(middleware).build()
}

fn status(code: u16) -> Response {
    (StatusCode::from_u16(code).unwrap(), format!("status {code}")).into_response()
}

fn breaks_off(name: &'static str, value: &'static str) -> Response {
    let cut = stream::once(async {
        // The server sends what it has once the body has to wait.
        tokio::time::sleep(Duration::from_millis(20)).await;
        Err(io::Error::other("cut"))
    });
    ([(name, value)], Body::from_stream(stream::iter([Ok("{")]).chain(cut))).into_response()
}

#[tokio::test]
async fn passing_failures_are_retried_with_one_key() {
    for code in [408, 425, 429, 500, 502, 503, 504] {
        let script = Script::of([status(code), status(code)]).await;
        assert_eq!((script.post().await.status().as_u16(), script.tries()), (200, 3), "{code}");
    }
}

#[tokio::test]
async fn final_answers_come_back_whole_after_one_try() {
    for code in [200, 201, 400, 401, 403, 404, 409, 410, 422, 424] {
        let script = Script::of([status(code)]).await;
        let response = script.post().await;
        assert_eq!((response.status().as_u16(), script.tries()), (code, 1));
        assert_eq!(response.url().as_str(), script.url);
        assert_eq!(response.content_length(), Some(10));
        assert_eq!(response.remote_addr().unwrap().port(), script.port);
        assert_eq!(response.text().await.unwrap(), format!("status {code}"));
    }
}

#[tokio::test]
async fn the_last_answer_is_returned_after_three_tries_or_as_many_as_are_set() {
    let cases = [(quick(), 3), (quick().tries(5), 5), (quick().tries(1), 1), (quick().tries(0), 1)];
    for (middleware, tries) in cases {
        let script = Script::of((501..=508).map(status)).await;
        let response = client(middleware).post(&script.url).send().await.unwrap();
        assert_eq!((usize::from(response.status().as_u16()), script.tries()), (500 + tries, tries));
    }
}

#[tokio::test]
async fn a_replayed_failure_is_not_retried() {
    let script =
        Script::of([([("Idempotent-Replayed", "True")], status(502)).into_response()]).await;
    assert_eq!((script.post().await.status().as_u16(), script.tries()), (502, 1));
}

#[tokio::test]
async fn in_progress_is_retried_no_sooner_than_retry_after() {
    let script = Script::of([Refusal::InProgress.into_response()]).await;
    let started = Instant::now();
    assert_eq!((script.post().await.status().as_u16(), script.tries()), (200, 2));
    assert!(started.elapsed() >= Duration::from_secs(1));
}

#[tokio::test]
async fn in_progress_is_recognised_in_an_apps_own_error_format() {
    let body = r#"{"error":{"code":"idempotency_in_progress"}}"#;
    let script = Script::of([(StatusCode::CONFLICT, body).into_response()]).await;
    assert_eq!((script.post().await.status().as_u16(), script.tries()), (200, 2));
}

#[tokio::test]
async fn another_servers_still_running_is_retried_with_the_same_key() {
    let stripes = r#"{"error":{"code":"idempotency_key_in_use","type":"idempotency_error"}}"#;
    let drafts = r#"{"title":"A request is outstanding for this Idempotency-Key"}"#;
    for answer in [
        (StatusCode::CONFLICT, stripes).into_response(),
        (StatusCode::CONFLICT, drafts).into_response(),
        ([("Retry-After", "0")], status(409)).into_response(),
    ] {
        let script = Script::of([answer]).await;
        assert_eq!((script.post().await.status().as_u16(), script.tries()), (200, 2));
    }
}

#[tokio::test]
async fn stripe_should_retry_overrides_the_status() {
    for (advice, code, tries) in [("true", 400, 2), ("false", 500, 1), ("?", 500, 2), ("?", 400, 1)]
    {
        let answer = ([("Stripe-Should-Retry", advice)], status(code)).into_response();
        let script = Script::of([answer]).await;
        script.post().await;
        assert_eq!(script.tries(), tries, "{advice} {code}");
    }
}

#[tokio::test]
async fn a_rule_of_the_callers_own_replaces_the_default() {
    let middleware = quick().tries(5).retry_if(|_, body| body == b"status 423");
    let script = Script::of([status(423), breaks_off("Content-Length", "10"), status(503)]).await;
    let response = client(middleware).post(&script.url).send().await.unwrap();
    assert_eq!((response.text().await.unwrap().as_str(), script.tries()), ("status 503", 3));
}

#[tokio::test]
async fn a_retry_after_beyond_the_longest_pause_ends_the_tries() {
    for (middleware, seconds) in [(quick(), "3600"), (quick().max_pause(Duration::ZERO), "1")] {
        let script = Script::of([([("Retry-After", seconds)], status(429)).into_response()]).await;
        let response = client(middleware).post(&script.url).send().await.unwrap();
        assert_eq!((response.text().await.unwrap().as_str(), script.tries()), ("status 429", 1));
    }
}

#[tokio::test]
async fn each_request_gets_a_new_key_unless_the_caller_set_one() {
    let script = Script::of([status(200), status(200), status(503)]).await;
    let client = client(quick());
    client.patch(&script.url).send().await.unwrap();
    client.delete(&script.url).send().await.unwrap();
    client.put(&script.url).header("IDEMPOTENCY-KEY", "mine").send().await.unwrap();

    let keys: Vec<_> = script.values_of("idempotency-key").into_iter().flatten().collect();
    assert_ne!(keys[0], keys[1]);
    assert_eq!(keys[2..], ["mine", "mine"]);
}

#[tokio::test]
async fn the_key_can_go_in_another_header() {
    let script = Script::of([]).await;
    let client = client(quick().header(HeaderName::from_static("paypal-request-id")));
    client.post(&script.url).send().await.unwrap();
    assert!(script.values_of("paypal-request-id")[0].is_some());
    assert_eq!(script.values_of("idempotency-key"), [None]);
}

#[tokio::test]
async fn safe_methods_get_no_key_and_no_retry() {
    for method in [Method::GET, Method::HEAD, Method::OPTIONS, Method::TRACE] {
        let script = Script::of([status(503)]).await;
        client(quick()).request(method, &script.url).send().await.unwrap();
        assert_eq!(script.values_of("idempotency-key"), [None]);
    }
}

#[tokio::test]
async fn query_gets_the_key_that_a_protected_route_asks_for() {
    #[idempotent(scope = "global")]
    async fn search(terms: String) -> String {
        terms
    }

    let port = serve(Router::new().fallback(search).layer(Idempotency::default())).await;
    let request = client(quick()).request(Method::QUERY, format!("http://127.0.0.1:{port}/"));
    let response = request.body("tea").send().await.unwrap();
    assert_eq!(response.status(), 200);
    assert_eq!(response.text().await.unwrap(), "tea");
}

#[tokio::test]
async fn a_streamed_body_is_sent_once_with_a_key() {
    let script = Script::of([status(503)]).await;
    let body = reqwest::Body::wrap(String::from("upload"));
    let response = client(quick()).post(&script.url).body(body).send().await.unwrap();
    assert_eq!((response.status().as_u16(), script.tries()), (503, 1));
    assert_eq!(script.requests.lock()[0].1, "upload");
}

#[tokio::test]
async fn lost_connections_are_retried_and_end_as_reqwests_own_error() {
    let script = Script::of([]).await;
    let proxy = Proxy::to(script.port).await;
    proxy.set(Link::LosingReplies);
    let error = client(quick()).post(proxy.reroute(&script.url)).send().await.unwrap_err();
    assert!(matches!(error, reqwest_middleware::Error::Reqwest(_)));
    assert_eq!(script.tries(), 3);
}

#[tokio::test]
async fn a_timeout_applies_to_each_try() {
    const TIMEOUT: Duration = Duration::from_secs(60);

    let script = Script::of([]).await;
    let proxy = Proxy::to(script.port).await;
    proxy.set(Link::Stalled);
    let request = client(quick()).post(proxy.reroute(&script.url)).timeout(TIMEOUT);
    // The clock jumps only once a try has arrived, so none can time out before it is sent.
    let time_out_each = async {
        for tries in 1..=3 {
            eventually("the try arrives", async || (proxy.requests() == tries).then_some(())).await;
            tokio::time::pause();
            tokio::time::advance(TIMEOUT).await;
            tokio::time::resume();
        }
    };
    let (sent, ()) = tokio::join!(request.send(), time_out_each);
    assert!(sent.unwrap_err().is_timeout());
    assert_eq!(proxy.requests(), 3);
}

#[tokio::test]
async fn a_response_that_breaks_off_after_its_head_is_retried() {
    let json = breaks_off("Content-Type", "Application/JSON; charset=utf-8");
    let script = Script::of([json, breaks_off("Content-Length", "10")]).await;
    assert_eq!((script.post().await.text().await.unwrap().as_str(), script.tries()), ("done", 3));
}

#[tokio::test]
async fn a_response_longer_than_what_is_read_ahead_arrives_whole() {
    let long: Vec<_> = (0..4_000_000_u32).map(|at| (at % 251) as u8).collect();
    let response = Script::of([long.clone().into_response()]).await.post().await;
    assert_eq!(response.content_length(), Some(4_000_000));
    assert!(response.bytes().await.unwrap() == long);
}

#[tokio::test]
async fn a_stream_is_handed_over_before_it_ends() {
    for media_type in ["text/event-stream", "application/json"] {
        let endless = stream::iter([io::Result::Ok("1")]).chain(stream::pending());
        let answer = ([("Content-Type", media_type)], Body::from_stream(endless));
        let script = Script::of([answer.into_response()]).await;
        let handed_over = tokio::time::timeout(Duration::from_secs(60), script.post()).await;
        assert_eq!(handed_over.unwrap().chunk().await.unwrap().unwrap(), "1");
    }
}

#[tokio::test]
async fn simultaneous_callers_with_one_key_all_get_the_one_result() {
    #[idempotent(scope = "global")]
    async fn create() -> String {
        tokio::time::sleep(Duration::from_millis(200)).await;
        Key::random().to_string()
    }

    let port = serve(Router::new().route("/", post(create)).layer(Idempotency::default())).await;
    let (client, key) = (client(quick().tries(60)), Key::random());
    let bodies = join_all((0..10).map(async |_| {
        let request = client.post(format!("http://127.0.0.1:{port}")).header(Key::HEADER, &key);
        request.send().await.unwrap().error_for_status().unwrap().text().await.unwrap()
    }))
    .await;
    assert!(bodies.iter().all(|body| *body == bodies[0]), "{bodies:?}");
}
