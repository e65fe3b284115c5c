//! One mount in a process of its own, so that its CPU time and memory can be read.

use std::{fs, path::Path, process::Command, sync::atomic::Ordering::Relaxed, time::Duration};

use axum::{Json, routing::get, serve::ListenerExt};
use clap::ValueEnum;
use idem_tests::{Process, free_port};
use tokio::net::TcpListener;

use crate::{
    bodies,
    mounts::Mount,
    shop::{BODY_BYTES, ORDER, RUNS},
};

pub const USER: &str = "user_1042";

pub async fn serve(mount: Mount, port: u16, store: &str) -> ! {
    let router = mount.router(store).await.merge(bodies::router());
    let router = router.route("/runs", get(async || Json(RUNS.load(Relaxed))));
    let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
    let listener = listener.tap_io(|socket| socket.set_nodelay(true).unwrap());
    axum::serve(listener, router).await.unwrap();
    unreachable!("axum serves for ever")
}

pub struct Server {
    pub mount: Mount,
    pub url: String,
    process: Process,
    client: reqwest::Client,
}

impl Server {
    pub async fn start(mount: Mount, store: &str) -> Self {
        Self::of_program(&std::env::current_exe().unwrap(), mount, store).await
    }

    /// Starts it, and checks that it protects the handler if it claims to.
    pub async fn of_program(program: &Path, mount: Mount, store: &str) -> Self {
        let (port, name) = (free_port(), mount.to_possible_value().unwrap());
        let mut command = Command::new(program);
        command.args(["--serve", name.get_name(), "--port", &port.to_string(), "--store", store]);
        let server = Self {
            mount,
            url: format!("http://127.0.0.1:{port}"),
            process: Process::listening(&mut command, port).await,
            client: reqwest::Client::builder().no_proxy().build().unwrap(),
        };
        let key = format!("probe-{port}");
        let (first, second) = (server.order(&key).await, server.order(&key).await);
        assert_eq!(first == second, mount.is_protected(), "{mount:?}: {first} {second}");
        server
    }

    pub fn post(&self, path: &str, media_type: &str, key: &str) -> reqwest::RequestBuilder {
        let request = self.client.post(format!("{}{path}", self.url)).header("x-user", USER);
        request.header("content-type", media_type).header("idempotency-key", key)
    }

    pub async fn order(&self, key: &str) -> String {
        let request = self.post("/orders", "application/json", key).body(ORDER);
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), 201, "{:?}", self.mount);
        let body = response.text().await.unwrap();
        assert_eq!([ORDER.len(), body.len()], [BODY_BYTES; 2]);
        body
    }

    pub async fn runs(&self) -> u64 {
        self.client.get(format!("{}/runs", self.url)).send().await.unwrap().json().await.unwrap()
    }

    pub fn cpu_time(&self) -> Duration {
        cpu_time(self.process.id())
    }

    /// That of all the other programs that this one has started, which between turns is the store.
    pub fn cpu_time_of_store(&self) -> Duration {
        let others = children(std::process::id()).into_iter().filter(|id| *id != self.process.id());
        others.map(cpu_time_of_tree).sum()
    }

    pub fn resident_bytes(&self) -> f64 {
        self.memory("VmRSS:")
    }

    pub fn peak_bytes(&self) -> f64 {
        self.memory("VmHWM:")
    }

    fn memory(&self, name: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        field(&status, name) * 1024.0
    }
}

fn cpu_time(process: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten();
    let of_thread = |thread: fs::DirEntry| {
        let line = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        Some(Duration::from_nanos(line.split(' ').next()?.parse().unwrap()))
    };
    threads.flatten().filter_map(of_thread).sum()
}

fn children(process: u32) -> Vec<u32> {
    let found = Command::new("pgrep").args(["-P", &process.to_string()]).output().unwrap();
    String::from_utf8(found.stdout).unwrap().lines().map(|id| id.parse().unwrap()).collect()
}

/// The CPU time of a process and of all those under it that are still running.
pub fn cpu_time_of_tree(process: u32) -> Duration {
    cpu_time(process) + children(process).into_iter().map(cpu_time_of_tree).sum::<Duration>()
}

/// The number after `name` in a report of the kernel's or of Redis's.
pub fn field(report: &str, name: &str) -> f64 {
    let rest = report.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}
