//! How long a debug build takes after an edit, for a crate of 100 handlers.

use std::{
    fmt::Write,
    fs,
    path::{Path, PathBuf},
    time::Instant,
};

use tokio::process::Command;

use crate::sample::{Sample, heading};

const HANDLERS: u32 = 100;

const MANIFEST: &str = r#"
[package]
name = "handlers"
edition = "2024"

[dependencies]
axum = "0.8"
idem-runtime = { path = "../../../idem-runtime" }
serde = { version = "1", features = ["derive"] }
tokio = { version = "1", features = ["macros", "rt-multi-thread"] }

[workspace]
"#;

const PRELUDE: &str = r#"
use axum::{Extension, Json, Router, extract::State, http::StatusCode, routing::post};

#[derive(Clone)]
struct User(u64);

impl idem_runtime::UserScope for User {
    fn user_id(&self) -> impl serde::Serialize { self.0 }
}

#[tokio::main]
async fn main() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let router = routes().layer(idem_runtime::Idempotency::default()).with_state(1);
    axum::serve(listener, router).await.unwrap();
}
"#;

/// Each handler has a type of its own, as in a real service. `edit` changes the first one's body.
fn source(attribute: &str, edit: u32) -> String {
    let (mut source, mut routes) = (PRELUDE.to_owned(), String::new());
    for n in 0..HANDLERS {
        let step = if n == 0 { edit } else { n };
        write!(routes, r#".route("/{n}", post(handler{n}))"#).unwrap();
        write!(
            source,
            "#[derive(serde::Deserialize, serde::Serialize)]
            struct Order{n} {{ sku: String, quantity: u64 }}

            {attribute}
            async fn handler{n}(
                State(base): State<u64>,
                Extension(user): Extension<User>,
                Json(mut order): Json<Order{n}>,
            ) -> Result<(StatusCode, Json<Order{n}>), StatusCode> {{
                let more = base + user.0 + {step};
                order.quantity = order.quantity.checked_add(more).ok_or(StatusCode::BAD_REQUEST)?;
                Ok((StatusCode::CREATED, Json(order)))
            }}
            "
        )
        .unwrap();
    }
    source + &format!("fn routes() -> Router<u64> {{ Router::new(){routes} }}")
}

async fn build(directory: &Path, name: &str, source: String, incremental: bool) -> f64 {
    fs::write(directory.join(format!("src/bin/{name}.rs")), source).unwrap();
    let mut cargo = Command::new("cargo");
    cargo.args(["build", "--quiet", "--bin", name, "--config"]);
    cargo.arg(format!("profile.dev.package.handlers.incremental={incremental}"));
    let started = Instant::now();
    assert!(cargo.current_dir(directory).kill_on_drop(true).status().await.unwrap().success());
    started.elapsed().as_secs_f64()
}

pub async fn run(rounds: u32) {
    let root = PathBuf::from(env!("CARGO_MANIFEST_DIR"));
    let directory = root.join("target/rebuild");
    fs::create_dir_all(directory.join("src/bin")).unwrap();
    fs::write(directory.join("Cargo.toml"), MANIFEST).unwrap();
    fs::copy(root.join("Cargo.lock"), directory.join("Cargo.lock")).unwrap();

    heading(&["Rebuild", "Plain, s", "Annotated, s", "Annotated ÷ plain"]);
    for (name, incremental) in [("After an edit to one handler", true), ("The whole crate", false)]
    {
        let mut times = Vec::new();
        for edit in 0..=rounds {
            let (plain, annotated) =
                (source("", edit), source("#[idem_runtime::idempotent]", edit));
            let plain = build(&directory, "plain", plain, incremental).await;
            times.push((plain, build(&directory, "annotated", annotated, incremental).await));
        }
        // The first pair builds the dependencies and fills the cache.
        let of = |pick: fn(&(f64, f64)) -> f64| times[1..].iter().map(pick).collect::<Sample>();
        let (plain, annotated) = (of(|times| times.0), of(|times| times.1));
        println!("| {name} | {plain:#} | {annotated:#} | {} |", of(|times| times.1 / times.0));
    }
}
