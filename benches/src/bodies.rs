//! Time and memory for large bodies. Each figure is for a whole request, so it is an upper bound on
//! the fingerprint.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::{Body, Bytes},
    http::Request,
    routing::post,
};
use idem_runtime::{Idempotency, idempotent};
use serde_json::Value;
use tower::ServiceExt;

use crate::{
    mounts::Mount,
    sample::{Sample, heading},
    server::Server,
    shop::ORDER,
};

const MIB: usize = 1 << 20;
const JSON: &str = "application/json";

struct Shape {
    name: &'static str,
    media_type: &'static str,
    /// What stands before, between and after the items.
    frame: [&'static str; 3],
    item: fn(u32) -> String,
}

const SHAPES: [Shape; 7] = [
    Shape {
        name: "JSON: orders",
        media_type: JSON,
        frame: ["[", ",", "]"],
        item: |_| ORDER.into(),
    },
    Shape {
        name: "JSON: one wide object",
        media_type: JSON,
        frame: ["{", ",", "}"],
        item: |n| format!(r#""{n:08x}":{n}"#),
    },
    Shape {
        name: "JSON: one wide object, names alike",
        media_type: JSON,
        frame: ["{", ",", "}"],
        item: |n| format!(r#""customer_field_{n}":true"#),
    },
    Shape {
        name: "JSON: numbers",
        media_type: JSON,
        frame: ["[", ",", "]"],
        item: |n| format!("{}.{:02}", n % 10_000, n % 97),
    },
    Shape {
        name: "JSON: one string",
        media_type: JSON,
        frame: ["\"", "", "\""],
        item: |n| format!("{n:x}"),
    },
    Shape {
        name: "Form fields",
        media_type: "application/x-www-form-urlencoded",
        frame: ["", "&", ""],
        item: |n| format!("field_{n}=a+b%21"),
    },
    Shape {
        name: "Multipart parts",
        media_type: "multipart/form-data; boundary=b",
        frame: ["--b\r\n", "\r\n--b\r\n", "\r\n--b--\r\n"],
        item: |n| format!("Content-Disposition: form-data; name=\"{n}\"\r\n\r\nvalue"),
    },
];

impl Shape {
    /// As many items as fit in `size` bytes, numbered in no order and without a repeat.
    fn body(&self, size: usize) -> Bytes {
        let [open, between, close] = self.frame;
        let mut room = size - open.len() - close.len();
        let items = (1_u32..).map(|n| (self.item)(n.wrapping_mul(2_654_435_761)));
        let fits = |item: &String| {
            room = room.saturating_sub(item.len() + between.len());
            room > 0
        };
        [open, &items.take_while(fits).collect::<Vec<_>>().join(between), close].concat().into()
    }
}

#[idempotent(scope = "global")]
async fn accept(_: Bytes) {}

pub fn router() -> Router {
    Router::new().route("/bytes", post(accept)).layer(Idempotency::default())
}

/// How far one request raises a new server's peak of resident memory.
async fn peak_bytes(shape: &Shape, body: &Bytes) -> f64 {
    let server = Server::start(Mount::Idem, "").await;
    let before = server.peak_bytes();
    let request = server.post("/bytes", shape.media_type, "K").body(body.clone());
    assert_eq!(request.send().await.unwrap().status(), 200);
    server.peak_bytes() - before
}

/// The time that one of many replays takes, in process.
async fn replay(shape: &Shape, body: &Bytes) -> Duration {
    let router = router();
    let send = async || {
        let request = Request::post("/bytes").header("content-type", shape.media_type);
        let request = request.header("idempotency-key", "K").body(Body::from(body.clone()));
        let response = router.clone().oneshot(request.unwrap()).await.unwrap();
        assert_eq!(response.status(), 200);
        response.headers().contains_key("idempotent-replayed")
    };
    assert!(!send().await);
    let (started, times) = (Instant::now(), 8 * MIB / body.len());
    for _ in 0..times {
        assert!(send().await);
    }
    started.elapsed() / times as u32
}

/// Dropping the value is left out of the time.
fn parse(body: &[u8]) -> Duration {
    let once = |_| {
        let started = Instant::now();
        let _value = black_box(serde_json::from_slice::<Value>(body).unwrap());
        started.elapsed()
    };
    (0..8).map(once).sum::<Duration>() / 8
}

pub async fn run(rounds: u32) {
    heading(&[
        "Body",
        "ns a byte at 100 kB",
        "at 1 MiB",
        "at 2 MiB",
        "Peak memory ÷ body at 100 kB",
        "at 2 MiB",
        "1 MiB ÷ parsing to a `Value`",
    ]);
    for shape in &SHAPES {
        let bodies = [100_000, MIB, 2 * MIB].map(|size| shape.body(size));
        let (mut times, mut ratios) = ([const { Vec::new() }; 3], Vec::new());
        for _ in 0..rounds {
            for (at, body) in bodies.iter().enumerate() {
                let time = replay(shape, body).await;
                times[at].push(time.as_secs_f64() * 1e9 / body.len() as f64);
                if at == 1 && shape.media_type == JSON {
                    ratios.push(time.div_duration_f64(parse(body)));
                }
            }
        }
        print!("| {} |", shape.name);
        for time in times {
            print!(" {:#.1} |", Sample::from_iter(time));
        }
        for body in [&bodies[0], &bodies[2]] {
            print!(" {:.1} |", peak_bytes(shape, body).await / body.len() as f64);
        }
        match ratios.is_empty() {
            true => println!(" |"),
            false => println!(" {} |", Sample::from_iter(ratios)),
        }
    }
}
