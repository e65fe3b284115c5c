//! Runs the manual's loco app. It sets the global logger and takes a signal, so it is the only test.

mod app;
// As a dependency, idem-tests would make this build every store's driver and an HTTP client.
#[path = "../../tests/src/polling.rs"]
mod polling;
#[path = "../../tests/src/ports.rs"]
mod ports;

use std::{fs, path::Path, process::Command, time::Duration};

use idem_runtime::idempotent;
use loco_rs::{
    app::Hooks,
    boot::{ServeParams, StartMode, start},
    config::Config,
    environment::Environment,
    prelude::{ConnectionTrait, Routes, post},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Notify,
    time::timeout,
};

use crate::{app::App, polling::eventually, ports::free_port};

static HAS_STARTED: Notify = Notify::const_new();
static MAY_END: Notify = Notify::const_new();

#[idempotent(scope = "global")]
async fn slow(tx: idem_sea_orm::Tx) {
    HAS_STARTED.notify_one();
    MAY_END.notified().await;
    tx.execute_unprepared("INSERT INTO ledger (entry) VALUES (7)").await.unwrap();
}

#[idempotent(scope = "global")]
async fn wrong_driver(_: idem_runtime::Tx) {}

fn routes() -> Routes {
    Routes::new().add("/slow", post(slow)).add("/wrong-driver", post(wrong_driver))
}

/// Its filter is the one that the manual shows.
fn config(files: &Path, port: u16) -> Config {
    let manual = include_str!("../../docs/loco.md");
    let filter = manual.lines().find(|line| line.contains("override_filter:")).unwrap().trim();
    let directory = files.display();
    let yaml = format!(
        "
logger:
  enable: false
  level: info
  format: compact
  {filter}
  file_appender:
    enable: true
    level: info
    format: compact
    rotation: never
    dir: {directory}
    filename_prefix: log
    max_log_files: 1
workers:
  mode: BackgroundAsync
server:
  port: {port}
  host: http://127.0.0.1
database:
  uri: sqlite://{directory}/bank.db?mode=rwc
  enable_logging: false
  min_connections: 1
  max_connections: 1
  connect_timeout: 30000
  idle_timeout: 30000
"
    );
    fs::write(files.join("test.yaml"), yaml).unwrap();
    Config::from_folder(&Environment::Test, files).unwrap()
}

async fn send(port: u16, path: &str) -> TcpStream {
    let connect = async || TcpStream::connect(("127.0.0.1", port)).await.ok();
    let mut stream = eventually("loco listens", connect).await;
    let head = "Host: shop\r\nIdempotency-Key: K\r\nConnection: close";
    stream.write_all(format!("POST {path} HTTP/1.1\r\n{head}\r\n\r\n").as_bytes()).await.unwrap();
    stream
}

async fn reply(port: u16, path: &str) -> String {
    let mut text = String::new();
    send(port, path).await.read_to_string(&mut text).await.unwrap();
    text
}

#[tokio::test]
async fn on_sqlite_a_loco_app_replays_logs_and_drains() {
    let (files, port) = (tempfile::tempdir().unwrap(), free_port());
    let config = config(files.path(), port);
    loco_rs::logger::init::<App>(&config.logger).unwrap();
    let boot = App::boot(StartMode::ServerOnly, &Environment::Test, config).await.unwrap();
    let db = boot.app_context.db.clone();
    db.execute_unprepared("CREATE TABLE ledger (entry int)").await.unwrap();
    let params = ServeParams { port: port.into(), binding: "127.0.0.1".into() };
    let mut server = tokio::spawn(start::<App>(boot, params, true));

    for is_replay in [false, true] {
        let reply = reply(port, "/deposits").await;
        assert!(reply.starts_with("HTTP/1.1 201"), "{reply}");
        assert_eq!(reply.contains("idempotent-replayed: true"), is_replay, "{reply}");
    }

    assert!(reply(port, "/wrong-driver").await.starts_with("HTTP/1.1 500"));
    let log = fs::read_to_string(files.path().join("log")).unwrap();
    assert!(log.contains("another driver's transactions"), "{log}");

    let leaving = send(port, "/slow").await;
    HAS_STARTED.notified().await;
    drop(leaving);
    assert!(Command::new("kill").arg(std::process::id().to_string()).status().unwrap().success());
    let stopped = timeout(Duration::from_secs(1), &mut server).await;
    assert!(stopped.is_err(), "it did not wait for the handler whose client has left");
    MAY_END.notify_one();
    server.await.unwrap().unwrap();
    let deleted = db.execute_unprepared("DELETE FROM ledger").await.unwrap();
    assert_eq!(deleted.rows_affected(), 2);
}
