use axum::{
    Router,
    body::Bytes,
    http::{HeaderMap, HeaderName, Method},
};
use futures_util::future::BoxFuture;
use idem_tests::eventually;
use reqwest::redirect::Policy;
use serde_json::Value;
use tokio::{net::TcpListener, task::JoinSet};

/// A router on a real socket.
pub struct Server {
    pub url: String,
    client: reqwest::Client,
    _task: JoinSet<()>,
}

impl Server {
    pub async fn start(router: Router) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut server = Self::at(listener.local_addr().unwrap().port());
        server._task.spawn(async { axum::serve(listener, router).await.unwrap() });
        server
    }

    /// A server that is already running.
    pub fn at(port: u16) -> Self {
        let client = reqwest::Client::builder().no_proxy().redirect(Policy::none());
        let client = client.build().unwrap();
        Self { url: format!("http://127.0.0.1:{port}"), client, _task: JoinSet::new() }
    }

    pub fn over_http2(mut self) -> Self {
        self.client =
            reqwest::Client::builder().no_proxy().http2_prior_knowledge().build().unwrap();
        self
    }

    /// A JSON order from the user `ada`, with the key `K`.
    pub fn post(&self, path: &str) -> Call {
        let call = Call {
            client: self.client.clone(),
            method: Method::POST,
            url: format!("{}{path}", self.url),
            headers: HeaderMap::new(),
            body: r#"{"sku":"tea","quantity":1}"#.into(),
        };
        call.with("content-type", "application/json").user("ada").key("K")
    }
}

/// A request, which is sent when it is awaited.
#[derive(Clone)]
pub struct Call {
    client: reqwest::Client,
    method: Method,
    url: String,
    pub headers: HeaderMap,
    body: Bytes,
}

impl Call {
    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(HeaderName::from_static(name), value.to_string().parse().unwrap());
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.remove(name);
        self
    }

    pub fn key(self, key: impl ToString) -> Self {
        self.with("idempotency-key", key)
    }

    pub fn keyless(self) -> Self {
        self.without("idempotency-key")
    }

    pub fn user(self, user: &str) -> Self {
        self.with("x-user", user)
    }

    /// Tells the shop's handler what to do. No header is part of the fingerprint.
    pub fn act(self, act: &str) -> Self {
        self.with("x-act", act)
    }

    pub fn status(self, status: u16) -> Self {
        self.with("x-status", status)
    }

    pub fn method(self, method: Method) -> Self {
        Self { method, ..self }
    }

    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
    }

    pub async fn send(self) -> reqwest::Result<reqwest::Response> {
        self.client
            .request(self.method, self.url)
            .headers(self.headers)
            .body(self.body)
            .send()
            .await
    }

    /// Sends it in the background. Aborting the task closes the socket.
    pub fn spawn(self) -> tokio::task::JoinHandle<Reply> {
        tokio::spawn(self.into_future())
    }

    /// Retries 409 and 503, as a client would.
    pub async fn until_answered(self) -> Reply {
        let answer = async || Some(self.clone().await).filter(|r| ![409, 503].contains(&r.status));
        eventually("the request is answered", answer).await
    }
}

impl IntoFuture for Call {
    type Output = Reply;
    type IntoFuture = BoxFuture<'static, Reply>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async {
            let response = self.send().await.unwrap();
            let (status, headers) = (response.status().as_u16(), response.headers().clone());
            Reply { status, headers, body: response.bytes().await.unwrap() }
        })
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn is_replay(&self) -> bool {
        self.headers.get("idempotent-replayed").is_some_and(|value| value == "true")
    }

    /// Asserts that the handler gave this response just now.
    #[track_caller]
    pub fn ran(self, status: u16) -> Self {
        assert_eq!((self.status, self.is_replay()), (status, false), "{self:?}");
        assert!(!self.body.starts_with(b"{") || self.json().get("error").is_none(), "{self:?}");
        self
    }

    #[track_caller]
    pub fn replays(self, first: &Self) -> Self {
        assert!(self.is_replay(), "{self:?}");
        assert_eq!((self.status, &self.body), (first.status, &first.body));
        self
    }

    /// Asserts a well-formed problem whose code is `idempotency_` and `code`.
    #[track_caller]
    pub fn refused(self, status: u16, code: &str) -> Self {
        assert_eq!(self.status, status, "{self:?}");
        assert_eq!(self.headers["content-type"], "application/problem+json");
        let problem = self.json();
        assert_eq!(problem["error"], format!("idempotency_{code}"));
        assert_eq!(problem["status"], status);
        assert!(problem["detail"].is_string());
        let is_temporary = [409, 503].contains(&status) && code != "subject_taken";
        assert_eq!(self.headers.contains_key("retry-after"), is_temporary);
        self
    }
}
