//! Runs the examples, curl and Node.js.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
    time::Duration,
};

use axum::Router;
use idem_tests::{Process, eventually, free_port};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};
use tokio::{net::TcpListener, time::sleep};

/// How fast a busy machine's store answers is not the point of most tests.
pub const STORE_TIMEOUT: Duration = Duration::from_secs(30);

/// The setting for a test that breaks the store, and so needs its calls to time out.
pub const USUAL_TIMEOUT: (&str, &str) = ("STORE_TIMEOUT", "2");

/// The command for an example, with none of the developer's own settings.
pub fn example(name: &str) -> Command {
    let mut command = Command::new(built(name));
    command.env_clear();
    command
}

/// A plain `cargo test` builds the examples. With `--test` or a test's name it does not, and would
/// run the ones that were built last.
fn built(name: &str) -> PathBuf {
    let this = std::env::current_exe().unwrap();
    let path = this.ancestors().nth(2).unwrap().join("examples").join(name);
    assert!(path.exists(), "the example {name} is not built: run cargo build --examples");
    path
}

/// An example that serves on a free port, in an empty directory.
pub struct Running {
    pub process: Process,
    pub port: u16,
    pub url: String,
    stdout: NamedTempFile,
    command: Command,
    _directory: TempDir,
}

impl Running {
    pub async fn start(name: &str, settings: &[(&str, &str)]) -> Self {
        let (port, stdout) = (free_port(), NamedTempFile::new().unwrap());
        let (mut command, directory) = (example(name), TempDir::new().unwrap());
        command.env("STORE_TIMEOUT", STORE_TIMEOUT.as_secs().to_string());
        command.env("PORT", port.to_string()).envs(settings.iter().copied());
        command.current_dir(&directory).stdout(stdout.reopen().unwrap());
        let process = Process::listening(&mut command, port).await;
        let url = format!("http://127.0.0.1:{port}");
        // It listens before it opens its store, and answers only once it has printed everything.
        curl(&[&url]).await;
        Self { process, port, url, stdout, command, _directory: directory }
    }

    /// Kills it, and starts it on the same port and in the same directory.
    pub async fn crash_and_restart(mut self) -> Self {
        drop(self.process);
        self.process = Process::listening(&mut self.command, self.port).await;
        curl(&[&self.url]).await;
        self
    }

    /// The file that has what it prints.
    pub fn log(&self) -> &str {
        self.stdout.path().to_str().unwrap()
    }

    pub fn printed(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    /// Pastes the curl lines that it printed into a shell.
    pub async fn try_printed_lines(&self) -> Vec<Reply> {
        let mut replies = Vec::new();
        for line in self.printed().lines() {
            if let Some(seconds) = line.strip_prefix("sleep ") {
                sleep(Duration::from_secs(seconds.parse().unwrap())).await;
            }
            let Some(line) = line.strip_prefix("curl ") else { continue };
            let mut shell = Command::new("sh");
            shell.args(["-c", &format!("curl {} {line}", CURL.join(" "))]);
            replies.push(Reply::from(output(shell).await));
        }
        replies
    }

    pub async fn get(&self, path: &str, header: &str) -> Value {
        let reply = curl(&[&format!("{}{path}", self.url), "-H", header]).await;
        assert_eq!(reply.status, 200, "{reply:?}");
        reply.json()
    }

    pub async fn post(&self, path: &str, headers: &[&str], json: &str) -> Reply {
        let url = format!("{}{path}", self.url);
        let mut arguments = vec![&url, "-H", "Content-Type: application/json", "-d", json];
        arguments.extend(headers.iter().flat_map(|header| ["-H", header]));
        curl(&arguments).await
    }

    pub async fn wait_for_list(&self, path: &str, header: &str, length: usize) {
        let check = async || (count(&self.get(path, header).await) == length).then_some(());
        eventually("the list has its length", check).await;
    }
}

pub fn count(list: &Value) -> usize {
    list.as_array().unwrap().len()
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub replayed: bool,
    pub body: String,
}

impl Reply {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

impl From<Output> for Reply {
    fn from(output: Output) -> Self {
        assert!(output.status.success(), "curl: {}", String::from_utf8_lossy(&output.stderr));
        let text = String::from_utf8(output.stdout).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self {
            status: head.split(' ').nth(1).unwrap().parse().unwrap(),
            replayed: head.lines().any(|line| line == "idempotent-replayed: true"),
            body: body.to_owned(),
        }
    }
}

const CURL: [&str; 6] = ["-q", "-sSi", "--noproxy", "127.0.0.1", "--max-time", "60"];

async fn curl(arguments: &[&str]) -> Reply {
    let mut command = Command::new("curl");
    command.args(CURL).args(arguments);
    output(command).await.into()
}

pub async fn output(command: Command) -> Output {
    let program = command.get_program().to_owned();
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await;
    output.unwrap_or_else(|error| panic!("cannot run {program:?}: {error}"))
}

/// Runs a file of tests in `tests/node`.
pub async fn node(file: &str, settings: &[(&str, &str)]) {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/node");
    assert!(directory.join("node_modules").exists(), "run npm ci in {}", directory.display());
    let mut command = Command::new("node");
    command.args(["--test-reporter=tap", file]).current_dir(directory);
    command.envs(settings.iter().copied());
    let Output { status, stdout, stderr } = output(command).await;
    let report = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    assert!(status.success() && report.contains("\nok 1 "), "{report}");
    println!("{report}");
}

/// Serves `router` until the test ends, and gives its port.
pub async fn serve(router: Router) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(axum::serve(listener, router).into_future());
    port
}
