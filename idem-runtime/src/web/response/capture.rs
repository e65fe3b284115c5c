//! Reads a response for the store, and leaves it whole for its first client.

use std::{
    collections::VecDeque,
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use axum::{
    body::Body,
    response::{IntoResponseParts, Response, ResponseParts},
};
use bytes::Bytes;
use futures_util::future::poll_immediate;
use http::{HeaderMap, HeaderName, HeaderValue, header};
use http_body::{Body as _, Frame};
use http_body_util::BodyExt;
use tokio::{
    sync::mpsc::UnboundedSender,
    time::{Instant, timeout_at},
};

use super::early::Handoff;
use crate::{
    engine::{
        Output,
        decide::Ending,
        policy::{Keep, KeepRule},
        steps::conclusion::ResponseInfo,
    },
    record::Writer,
    web::{REPLAYED, options::rules::Cookies, steps::FailureMessage},
};

/// How long the first client waits for a streamed body to end, unless `stream` is set.
const STREAM_PATIENCE: Duration = Duration::from_secs(1);

impl IntoResponseParts for Keep {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.extensions_mut().insert(self);
        Ok(parts)
    }
}

/// Marks a refusal of Idem's own that a handler has passed on, and that a retry can overcome.
#[derive(Clone)]
pub(crate) struct AsksForRetry;

/// A handler's response, on its way through the engine.
pub(crate) struct Handled {
    pub(crate) response: Response,
    /// The handler took an `Attempt`, and so may have called another service.
    pub(crate) took_attempt: bool,
    pub(crate) cookies: Cookies,
    pub(crate) early: Option<Box<Early>>,
}

/// What it takes to record a response that leaves first.
pub(crate) struct Early {
    pub(crate) handoff: Handoff,
    /// The `stream` option.
    pub(crate) stream: Option<Duration>,
}

impl Early {
    /// Reads the body, and adds the middleware's cookies to the head.
    async fn read(self, response: &mut Response, limit: usize) -> Option<Bytes> {
        let (body, relay) = match (read_at_once(response.body_mut(), limit).await, self.stream) {
            (Read::Streaming(first), Some(time)) => {
                let (client, relay) = self.handoff.stream(response);
                (read_stream(response.body_mut(), first, limit, time, Some(client)).await, relay)
            }
            (read, _) => {
                let body = read.finish(response.body_mut(), limit).await;
                (body, self.handoff.whole(response))
            }
        };
        if let Some(relay) = relay {
            relay.add_cookies(response.headers_mut()).await;
        }
        body
    }
}

impl Output for Handled {
    fn ending(&mut self, rule: KeepRule) -> Ending {
        // A handler that relays another service's replay has still run.
        // A look at its few names costs less than the hash of this one.
        let (headers, replayed) = (self.response.headers_mut(), REPLAYED);
        if headers.keys().any(|name| *name == replayed) {
            headers.remove(replayed);
        }
        Ending::of(self.response.status(), rule, self.response.extensions_mut().remove())
    }

    /// A 4xx says that the request was turned down. A 5xx may stand for a call that timed out.
    fn may_have_effects(&self) -> bool {
        self.took_attempt && self.response.status().is_server_error()
    }

    fn info(&mut self) -> ResponseInfo {
        let (info, parts) =
            (ResponseInfo::of(self.response.status()), self.response.extensions_mut());
        ResponseInfo {
            asks_for_retry: info.asks_for_retry || parts.get::<AsksForRetry>().is_some(),
            message: parts.remove().map(|FailureMessage(message)| message),
            ..info
        }
    }

    fn hold_back(&mut self) {
        if let Some(early) = &mut self.early {
            early.stream = None;
        }
    }

    async fn capture(&mut self, writer: Writer<'_>) -> Arc<[u8]> {
        let body = self.read_body(writer.limit).await;
        writer.finished(self.response.status(), self.stored_headers(), body.as_deref())
    }
}

impl Handled {
    async fn read_body(&mut self, limit: usize) -> Option<Bytes> {
        match self.early.take() {
            Some(early) => Box::pin(early.read(&mut self.response, limit)).await,
            None => {
                let body = self.response.body_mut();
                read_at_once(body, limit).await.finish(body, limit).await
            }
        }
    }

    fn stored_headers(&self) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
        let (headers, cookies) = (self.response.headers(), self.cookies);
        let has_connection = headers.keys().any(|name| name == header::CONNECTION);
        headers.iter().filter(move |(name, _)| match *name == header::SET_COOKIE {
            true => cookies == Cookies::Replay,
            false => !(is_hop_by_hop(name) || has_connection && connection_lists(name, headers)),
        })
    }
}

/// Whether the header always belongs to one connection, and so is not stored.
fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "content-length"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authentication-info"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
    )
}

/// Whether the `Connection` header says the same of `name`.
fn connection_lists(name: &HeaderName, headers: &HeaderMap) -> bool {
    let lines = headers.get_all(header::CONNECTION).iter();
    let mut names = lines.flat_map(|names| names.as_bytes().split(|byte| *byte == b','));
    names.any(|listed| listed.trim_ascii().eq_ignore_ascii_case(name.as_ref()))
}

enum Read {
    /// The whole body, unless it is too large.
    Done(Option<Bytes>),
    /// More is to come, after this chunk if there is one.
    Streaming(Option<Chunk>),
}

impl Read {
    /// The whole body, unless it is too large, too slow or fails.
    async fn finish(self, body: &mut Body, limit: usize) -> Option<Bytes> {
        match self {
            Self::Done(data) => data,
            Self::Streaming(first) => {
                Box::pin(read_stream(body, first, limit, STREAM_PATIENCE, None)).await
            }
        }
    }
}

/// Nearly every body is one chunk that is there at once, and needs neither a timer nor a copy.
async fn read_at_once(body: &mut Body, limit: usize) -> Read {
    if body.is_end_stream() {
        return Read::Done(Some(Bytes::new()));
    }
    if body.size_hint().lower() > limit as u64 {
        return Read::Done(None);
    }
    let data = match poll_immediate(body.frame()).await {
        Some(None) => Bytes::new(),
        Some(Some(Ok(frame)))
            if body.is_end_stream() && frame.data_ref().is_some_and(|data| data.len() <= limit) =>
        {
            frame.into_data().unwrap_or_default()
        }
        first => return Read::Streaming(first.flatten()),
    };
    *body = data.clone().into();
    Read::Done(Some(data))
}

/// Reads for `time` at most. Afterwards `body` has all that was not sent to `client` on the way.
async fn read_stream(
    body: &mut Body,
    first: Option<Chunk>,
    limit: usize,
    time: Duration,
    client: Option<UnboundedSender<Bytes>>,
) -> Option<Bytes> {
    let deadline = Instant::now() + time;
    let (mut data, mut next) = (Vec::new(), first);
    let mut after_data = None;
    let ended = loop {
        match next.map(|chunk| chunk.map(Frame::into_data)) {
            None => {}
            Some(Ok(Ok(chunk))) if data.len() + chunk.len() <= limit => {
                data.extend(&chunk);
                if let Some(client) = client.as_ref().filter(|_| !chunk.is_empty()) {
                    // A client that has left is no reason to stop.
                    let _ = client.send(chunk);
                }
            }
            Some(Ok(Ok(too_much))) => {
                after_data = Some(Ok(Frame::data(too_much)));
                break false;
            }
            // Trailers end a body. They reach the first client, and are not stored.
            Some(Ok(Err(trailers))) => {
                after_data = Some(Ok(trailers));
                break true;
            }
            Some(Err(error)) => {
                after_data = Some(Err(error));
                break false;
            }
        }
        // A stream that is always ready would never let the timer fire, or a renewal run.
        tokio::task::coop::consume_budget().await;
        next = match timeout_at(deadline, body.frame()).await {
            Ok(None) => break true,
            Ok(Some(chunk)) if Instant::now() < deadline => Some(chunk),
            late => {
                after_data = late.ok().flatten();
                break false;
            }
        };
    };
    let data = Bytes::from(data);
    let read = (client.is_none() && !data.is_empty()).then(|| Ok(Frame::data(data.clone())));
    let read = read.into_iter().chain(after_data).collect();
    let rest = if ended { Body::empty() } else { std::mem::take(body) };
    *body = Body::new(Resumed { read, rest, flushed: false });
    ended.then_some(data)
}

type Chunk = Result<Frame<Bytes>, axum::Error>;

/// What was read of a body, and then the rest of it.
struct Resumed {
    read: VecDeque<Chunk>,
    rest: Body,
    flushed: bool,
}

impl http_body::Body for Resumed {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Chunk>> {
        // On an error hyper drops what it has buffered, so it first gets a turn to send that.
        if matches!(self.read.front(), Some(Err(_))) && !std::mem::replace(&mut self.flushed, true)
        {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        match self.read.pop_front() {
            Some(chunk) => Poll::Ready(Some(chunk)),
            None => Pin::new(&mut self.rest).poll_frame(context),
        }
    }
}
