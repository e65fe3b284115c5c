//! Lets a response leave the engine before its record is made.
//!
//! A stream must flow while it is recorded, and middleware must see a response before it sets its
//! cookies. So the capture hands the response out, and the engine finishes on a task of its own:
//! nothing else would renew the lease while a slow client stalls the body.
//!
//! - The client never sees the end of such a response before the engine has settled the key. A
//!   stream holds back its end, and the cookie layer holds back the whole response.
//! - If the client leaves, that task drops the engine's future, which detaches it as usual.

use std::{io, mem};

use axum::{body::Body, response::Response};
use bytes::Bytes;
use futures_util::{StreamExt, future::BoxFuture, stream};
use http_body::Frame;
use http_body_util::{BodyStream, StreamBody};
use tokio::sync::{mpsc, oneshot};

use super::cookie_layer::Relay;
use crate::background::Budget;

/// How the engine ends.
pub(crate) enum Settled {
    /// After a handoff, its body is only what the client has yet to get.
    Answered(Response),
    Refused(Response),
}

impl Settled {
    pub(crate) fn into_response(self) -> Response {
        let (Self::Answered(response) | Self::Refused(response)) = self;
        response
    }
}

/// A response that has been handed out, and where to report how the engine ends.
type HandedOut = (Response, oneshot::Sender<Settled>);

/// The way out of the engine for one response.
pub(crate) struct Handoff {
    out: oneshot::Sender<HandedOut>,
    relay: Option<Relay>,
}

/// Runs `engine` until it ends or hands its response out.
pub(crate) async fn serve(
    recordings: Budget,
    relay: Option<Relay>,
    engine: impl FnOnce(Handoff) -> BoxFuture<'static, Settled>,
) -> Response {
    let (out, mut early) = oneshot::channel();
    let mut engine = engine(Handoff { out, relay });
    let (response, mut report) = tokio::select! {
        biased;
        settled = &mut engine => {
            // A short stream is handed out and settled within one poll.
            let Ok((response, report)) = early.try_recv() else { return settled.into_response() };
            let _ = report.send(settled);
            return response;
        }
        Ok(early) = &mut early => early,
    };
    recordings.admit().spawn(async move {
        tokio::select! {
            biased;
            settled = engine => drop(report.send(settled)),
            () = report.closed() => {}
        }
    });
    response
}

impl Handoff {
    /// Hands out the head of `response`. Its body is the chunks that are sent to the channel, and
    /// then whatever `response` has left when the engine ends.
    pub(crate) fn stream(
        self,
        response: &Response,
    ) -> (mpsc::UnboundedSender<Bytes>, Option<Relay>) {
        // The limit on a stored response bounds this channel.
        let (chunks, mut recorded) = mpsc::unbounded_channel();
        let (report, settled) = oneshot::channel();
        let recorded = stream::poll_fn(move |context| recorded.poll_recv(context));
        let rest = stream::once(settled).flat_map(|settled| {
            BodyStream::new(match settled {
                Ok(Settled::Answered(response)) => response.into_body(),
                _ => broken(),
            })
        });
        let body = StreamBody::new(recorded.map(|chunk| Ok(Frame::data(chunk))).chain(rest));
        let _ = self.out.send((with_head_of(response, Body::new(body)), report));
        (chunks, self.relay)
    }

    /// Hands all of `response` to the middleware, if the cookie layer is there to hold it back.
    pub(crate) fn whole(self, response: &mut Response) -> Option<Relay> {
        let relay = self.relay?;
        let (report, settled) = oneshot::channel();
        relay.hold_until(settled);
        let body = mem::take(response.body_mut());
        let _ = self.out.send((with_head_of(response, body), report));
        Some(relay)
    }
}

fn with_head_of(response: &Response, body: Body) -> Response {
    let mut copy = Response::new(body);
    *copy.status_mut() = response.status();
    *copy.headers_mut() = response.headers().clone();
    *copy.extensions_mut() = response.extensions().clone();
    copy
}

/// Ends a stream with an error, so that its client retries.
fn broken() -> Body {
    let error = io::Error::other("the response could not be recorded");
    Body::from_stream(stream::iter([Err::<Bytes, _>(error)]))
}
