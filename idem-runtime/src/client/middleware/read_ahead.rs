//! Reads the start of a response, and puts it back.
//!
//! A connection can be lost after the head as well as before it. The caller would meet that only
//! in `json()`, where no retry has the key any more.

use std::{
    collections::VecDeque,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{StatusCode, header::CONTENT_TYPE};
use http_body::{Body as HttpBody, Frame, SizeHint};
use http_body_util::BodyExt;
use reqwest::{Body, Response, ResponseBuilderExt};
use tokio::time::{Instant, timeout_at};

/// By default a server stores no more, so it could not replay a longer body.
const MOST: usize = crate::engine::MAX_RESPONSE_BYTES;

/// Some APIs stream progress as `application/json`, and such a body may never end.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) enum Seen {
    /// As much of the body as was read, which may be none of it.
    Start(Vec<u8>),
    BrokeOff,
}

pub(super) async fn read(response: Response) -> (Response, Seen) {
    if !is_worth_waiting_for(&response) {
        return (response, Seen::Start(Vec::new()));
    }
    let url = response.url().clone();
    let (mut head, body) = http::Response::from(response).into_parts();
    // reqwest keeps the URL through this conversion only in an extension of a private type.
    if let Some(with_url) = http::Response::builder().url(url).extensions_ref() {
        head.extensions.extend(with_url.clone());
    }
    let (body, seen) = Rewound::read(body).await;
    (http::Response::from_parts(head, Body::wrap(body)).into(), seen)
}

/// Anything else may be a stream of events, whose reader must not be kept waiting.
fn is_worth_waiting_for(response: &Response) -> bool {
    let content_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let media_type = content_type.and_then(|value| value.split(';').next()).unwrap_or_default();
    let media_type = media_type.trim().to_ascii_lowercase();
    media_type == "application/json"
        || media_type.ends_with("+json")
        || response.content_length().is_some()
        || response.status() == StatusCode::CONFLICT
}

/// The frames that were read, then those that were not.
struct Rewound {
    read: VecDeque<reqwest::Result<Frame<Bytes>>>,
    rest: Option<Body>,
    has_length: bool,
}

impl Rewound {
    async fn read(mut body: Body) -> (Self, Seen) {
        let has_length = body.size_hint().exact().is_some();
        let mut rewound = Self { read: VecDeque::new(), rest: None, has_length };
        let mut start = Vec::new();
        let deadline = Instant::now() + PATIENCE;
        while start.len() < MOST {
            let frame = match has_length {
                true => Ok(body.frame().await),
                false => timeout_at(deadline, body.frame()).await,
            };
            let Ok(frame) = frame else { break };
            match frame {
                Some(Ok(frame)) => {
                    start.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
                    rewound.read.push_back(Ok(frame));
                }
                Some(Err(error)) => {
                    rewound.read.push_back(Err(error));
                    return (rewound, Seen::BrokeOff);
                }
                None => return (rewound, Seen::Start(start)),
            }
        }
        rewound.rest = Some(body);
        (rewound, Seen::Start(start))
    }
}

impl HttpBody for Rewound {
    type Data = Bytes;
    type Error = reqwest::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<reqwest::Result<Frame<Bytes>>>> {
        match (self.read.pop_front(), &mut self.rest) {
            (None, Some(rest)) => Pin::new(rest).poll_frame(context),
            (frame, _) => Poll::Ready(frame),
        }
    }

    fn size_hint(&self) -> SizeHint {
        if !self.has_length {
            return SizeHint::new();
        }
        let read = self.read.iter().flatten().filter_map(Frame::data_ref).map(Bytes::len);
        let rest = self.rest.as_ref().map_or(0, |rest| rest.size_hint().lower());
        SizeHint::with_exact(read.sum::<usize>() as u64 + rest)
    }
}
