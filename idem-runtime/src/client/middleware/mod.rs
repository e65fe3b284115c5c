//! One key, and the tries that repeat it.
//!
//! reqwest-retry cannot run this loop. It decides without the response's body, which tells the two
//! kinds of 409 apart; it ignores `Retry-After`; and it fails a streamed request unsent.

mod pause;
mod read_ahead;
mod verdict;

use std::{fmt, sync::Arc, time::Duration};

use http::{Extensions, HeaderName};
use reqwest::{Request, Response};
use reqwest_middleware::{Middleware, Next, Result};

use self::{pause::Pacing, read_ahead::Seen};
use super::Key;
use crate::web::needs_no_key;

type Rule = Arc<dyn Fn(&Response, &[u8]) -> bool + Send + Sync>;

/// A [`reqwest_middleware`] middleware that gives a request one key, and retries it with that key.
///
/// Use it only for servers that honour the key: on any other, a retry repeats the effect.
///
/// ```
/// use idem_runtime::client::RetryMiddleware;
///
/// let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
///     .with(RetryMiddleware::new().tries(5))
///     .build();
/// ```
///
/// | Case | What it does |
/// |---|---|
/// | GET, HEAD, OPTIONS, TRACE | Nothing: no key and no retry. |
/// | Any other method, QUERY included, without a key | Adds a [random](Key::random) one. A key that you set is kept. |
/// | A failed, lost or timed-out connection | Retries. |
/// | 408, 425, 429, 5xx | Retries, after `Retry-After` if there is one. |
/// | A 409 that has `Retry-After`, or says "still running" in the words of Idem, Stripe or the IETF's draft | The same. |
/// | A response with `Stripe-Should-Retry` | Does as that says, whatever the status. |
/// | A response with `Idempotent-Replayed: true` | Returns it, whatever its status: it will not change. |
/// | A response that breaks off in its first 3 MiB | Retries, if it has a known length, or is JSON and breaks off within five seconds. Any other counts as a stream, and you meet the error as you read it. |
/// | A streamed request body, multipart included | Sends it once, with a key. |
///
/// When the tries run out, you get the last response or error, and the operation may or may not
/// have taken effect. To go on later, set the key yourself, from a [`Journal`](super::Journal).
///
/// reqwest has no timeout by default. Set one, and it applies to each try. Middleware that is added
/// after this one also runs for each try. Add no other that retries before it, since each of those
/// tries would get a key of its own.
#[derive(Clone)]
pub struct RetryMiddleware {
    header: HeaderName,
    tries: u32,
    pacing: Pacing,
    rule: Rule,
}

impl RetryMiddleware {
    /// Three tries, with the key in `Idempotency-Key`.
    pub fn new() -> Self {
        let rule = Arc::new(Self::default_rule);
        Self { header: Key::HEADER, tries: 3, pacing: Pacing::DEFAULT, rule }
    }

    /// The most times that a request is sent: three by default. It is always sent once.
    #[must_use]
    pub fn tries(mut self, tries: u32) -> Self {
        self.tries = tries;
        self
    }

    /// The pause before the second try: 500 ms by default, and doubled for each later one. Jitter
    /// takes up to half of it away, and a `Retry-After` is added to it.
    #[must_use]
    pub fn backoff(mut self, first: Duration) -> Self {
        self.pacing.first = first;
        self
    }

    /// The longest pause between two tries: one minute by default. A response whose `Retry-After`
    /// asks for more is returned at once.
    #[must_use]
    pub fn max_pause(mut self, longest: Duration) -> Self {
        self.pacing.longest = longest;
        self
    }

    /// The header that carries the key, for an API that does not use `Idempotency-Key`.
    #[must_use]
    pub fn header(mut self, name: HeaderName) -> Self {
        self.header = name;
        self
    }

    /// Replaces the rule that says which responses are retried. A lost connection and a response
    /// that breaks off are retried in any case.
    ///
    /// `rule` gets the response and the start of its body: about 3 MiB at most, and nothing of a
    /// stream. It is not asked about the last try.
    ///
    /// ```
    /// use idem_runtime::client::RetryMiddleware;
    ///
    /// // This API says "still running" with 423.
    /// let middleware = RetryMiddleware::new().retry_if(|response, body| {
    ///     response.status() == 423 || RetryMiddleware::default_rule(response, body)
    /// });
    /// ```
    #[must_use]
    pub fn retry_if(
        mut self,
        rule: impl Fn(&Response, &[u8]) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.rule = Arc::new(rule);
        self
    }

    /// Whether a response is retried by default, for a [rule](Self::retry_if) that builds on that.
    pub fn default_rule(response: &Response, body: &[u8]) -> bool {
        verdict::response_is_passing(response, body)
    }

    /// Gives `result` back, with the pause before the next try if there should be one.
    async fn judge(
        &self,
        result: Result<Response>,
        tries_made: u32,
    ) -> (Result<Response>, Option<Duration>) {
        match result {
            Ok(response) => {
                let (response, seen) = read_ahead::read(response).await;
                let is_passing = match seen {
                    Seen::Start(body) => (self.rule)(&response, &body),
                    Seen::BrokeOff => true,
                };
                let pause = is_passing
                    .then(|| self.pacing.after(tries_made, pause::requested(response.headers())));
                (Ok(response), pause.flatten())
            }
            Err(error) => {
                let pause = verdict::error_is_passing(&error)
                    .then(|| self.pacing.after(tries_made, Duration::ZERO));
                (Err(error), pause.flatten())
            }
        }
    }
}

impl Default for RetryMiddleware {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for RetryMiddleware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RetryMiddleware")
            .field("header", &self.header)
            .field("tries", &self.tries)
            .field("pacing", &self.pacing)
            .finish_non_exhaustive()
    }
}

#[async_trait::async_trait]
impl Middleware for RetryMiddleware {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        if needs_no_key(request.method()) {
            return next.run(request, extensions).await;
        }
        request.headers_mut().entry(&self.header).or_insert_with(|| Key::random().into());

        for tries_made in 1..self.tries {
            let Some(copy) = request.try_clone() else { break };
            let result = next.clone().run(copy, extensions).await;
            let (result, pause) = self.judge(result, tries_made).await;
            let Some(pause) = pause else { return result };
            let status = result.ok().map(|response| response.status().as_u16());
            tracing::debug!(tries_made, status, ?pause, "retrying with the same idempotency key");
            tokio::time::sleep(pause).await;
        }
        next.run(request, extensions).await
    }
}
