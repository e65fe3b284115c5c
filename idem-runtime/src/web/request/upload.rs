//! Watches a request body that Idem does not buffer.
//!
//! A buffered body is complete before its key is claimed. This one is still arriving, so:
//!
//! - If it breaks off, the handler's error is about the connection, and must not be replayed.
//! - If it stalls, the handler would renew its lease for ever.
//! - If the handler does not run, nothing reads it. The server then closes the connection, and a
//!   client that is still sending never sees the response.

use std::{
    future::poll_fn,
    io, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use axum::{BoxError, body::Body, extract::Request, response::Response};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{StatusCode, header::EXPECT};
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::time::{Sleep, sleep, timeout};

use super::intake::{Action, Plan};
use crate::{
    engine::{Task, policy::Keep},
    web::response::{guarded::Respond, jar},
};

/// How long a running handler waits for the next bytes, unless its lease is longer.
const SILENCE: Duration = Duration::from_secs(60);

/// The limits on reading a body only to drop it.
const DISCARD_BYTES: u64 = 1 << 30;
const DISCARD_TIME: Duration = Duration::from_secs(5 * 60);
const DISCARD_SILENCE: Duration = Duration::from_secs(5);

/// What the body and the code around its handler tell each other.
#[derive(Clone, Default)]
pub(crate) struct Upload(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    stage: Stage,
    broke_off: bool,
    /// The rest of the body, if it was dropped before the handler started.
    unread: Option<Body>,
}

/// How far the handler has got.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Unstarted,
    Running {
        /// How long it waits for the next bytes.
        silence: Duration,
    },
    Finished,
}

impl Upload {
    /// Wraps the request's body, unless it is empty.
    pub(crate) fn watch(request: &mut Request) -> Option<Self> {
        if request.body().is_end_stream() {
            return None;
        }
        let upload = Self::default();
        let expectation = request.headers().get(EXPECT);
        *request.body_mut() = Body::new(Watched {
            awaits_continue: expectation
                .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue")),
            body: mem::take(request.body_mut()),
            upload: upload.clone(),
            timer: None,
        });
        Some(upload)
    }

    async fn run(self, mut handler: Pin<Box<dyn Respond>>, lease: Duration) -> Response {
        self.enter(Stage::Running { silence: SILENCE.max(lease) });
        let mut response = poll_fn(|context| handler.as_mut().poll_response(context)).await;
        self.enter(Stage::Finished);
        // A success, or `Keep::Always`, says that the handler took effect without the rest.
        if self.0.lock().broke_off
            && response.status().as_u16() >= 400
            && response.extensions().get() != Some(&Keep::Always)
        {
            response.extensions_mut().insert(Keep::Never);
        }
        response
    }

    fn enter(&self, stage: Stage) {
        let mut state = self.0.lock();
        (state.stage, state.unread) = (stage, None);
    }
}

/// Serves a request, and looks after its body if that is watched.
pub(crate) fn serve(plan: Plan, handler: Pin<Box<dyn Respond>>) -> BoxFuture<'static, Response> {
    let Some(upload) = plan.exchange.as_ref().and_then(|exchange| exchange.upload.get().cloned())
    else {
        return jar::serve(plan, handler);
    };
    let lease = match &plan.action {
        Action::Protect(Task { policy, .. }) | Action::Bypass(policy, _) => policy.lease,
        Action::Refuse(_) => Duration::ZERO,
    };
    let serving = jar::serve(plan, Box::pin(upload.clone().run(handler, lease)));
    Box::pin(async move {
        let response = serving.await;
        let unread = upload.0.lock().unread.take();
        // The point of a 413 is not to read the body.
        if let Some(body) = unread.filter(|_| response.status() != StatusCode::PAYLOAD_TOO_LARGE) {
            let _ = timeout(DISCARD_TIME, discard(body)).await;
        }
        response
    })
}

async fn discard(mut body: Body) {
    let mut read = 0_u64;
    while read.saturating_add(body.size_hint().lower()) <= DISCARD_BYTES
        && let Ok(Some(Ok(frame))) = timeout(DISCARD_SILENCE, body.frame()).await
    {
        read += frame.data_ref().map_or(0, Bytes::len) as u64;
        // A body that is always ready would never let the timer fire.
        tokio::task::coop::consume_budget().await;
    }
}

struct Watched {
    body: Body,
    upload: Upload,
    /// The client sends nothing until the first read, which makes hyper answer `100 Continue`.
    awaits_continue: bool,
    /// Runs while the handler waits for the client, so a slow handler does not count as silence.
    timer: Option<Pin<Box<Sleep>>>,
}

impl Watched {
    /// Ready once the client has been silent for too long. Only a running handler holds a key.
    fn poll_silence(&mut self, context: &mut Context<'_>) -> Poll<BoxError> {
        let Stage::Running { silence } = self.upload.0.lock().stage else { return Poll::Pending };
        ready!(self.timer.get_or_insert_with(|| Box::pin(sleep(silence))).as_mut().poll(context));
        tracing::warn!(?silence, "gave up on a request body whose client went silent");
        let message = format!("the client sent nothing for {silence:?}");
        Poll::Ready(io::Error::new(io::ErrorKind::TimedOut, message).into())
    }
}

impl http_body::Body for Watched {
    type Data = Bytes;
    /// Not `axum::Error`, which would nest one level deeper than axum looks for a 413.
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        self.awaits_continue = false;
        let next = match Pin::new(&mut self.body).poll_frame(context) {
            Poll::Ready(next) => next.map(|frame| frame.map_err(axum::Error::into_inner)),
            Poll::Pending => Some(Err(ready!(self.poll_silence(context)))),
        };
        self.timer = None;
        if let Some(Err(_)) = next {
            self.upload.0.lock().broke_off = true;
        }
        if !matches!(next, Some(Ok(_))) {
            self.body = Body::empty();
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let mut state = self.upload.0.lock();
        if state.stage == Stage::Unstarted && !self.awaits_continue && !self.body.is_end_stream() {
            state.unread = Some(mem::take(&mut self.body));
        }
    }
}
