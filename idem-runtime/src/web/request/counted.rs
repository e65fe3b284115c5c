//! Counts what is read of a request's body. An extractor keeps that in memory while the request
//! waits in the queue. `Content-Length` may be absent, and would count a stream that nobody has read.

use std::{
    mem,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll, ready},
};

use axum::{BoxError, body::Body};
use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};

use crate::web::exchange::Exchange;

pub(super) fn count(body: &mut Body, exchange: &Arc<Exchange>) {
    if !body.is_end_stream() {
        *body = Body::new(Counted { body: mem::take(body), exchange: Arc::downgrade(exchange) });
    }
}

struct Counted {
    body: Body,
    /// Weak, since the exchange may come to hold an unread body.
    exchange: Weak<Exchange>,
}

impl http_body::Body for Counted {
    type Data = Bytes;
    /// Not `axum::Error`, which would nest one level deeper than axum looks for a 413.
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let next = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let (Some(Ok(frame)), Some(exchange)) = (&next, self.exchange.upgrade()) {
            exchange.count_body(frame.data_ref().map_or(0, Bytes::len));
        }
        Poll::Ready(next.map(|frame| frame.map_err(axum::Error::into_inner)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
