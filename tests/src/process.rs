use std::{
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    net::TcpStream,
    signal::unix::{SignalKind, signal},
};

use crate::eventually;

/// Drops `work` on Ctrl-C or `SIGTERM`, which stops the servers that it started.
pub async fn unless_stopped<T>(work: impl Future<Output = T>) -> Option<T> {
    let [mut interrupt, mut terminate] =
        [SignalKind::interrupt(), SignalKind::terminate()].map(|kind| signal(kind).unwrap());
    tokio::select! {
        _ = interrupt.recv() => None,
        _ = terminate.recv() => None,
        done = work => Some(done),
    }
}

/// A child process that is killed when this is dropped.
pub struct Process(Child);

impl Process {
    /// Starts `command`. Panics if its program is missing, since a test never skips.
    pub fn spawn(command: &mut Command) -> Self {
        let child = command.stdin(Stdio::null()).spawn().unwrap_or_else(|error| {
            let program = command.get_program();
            panic!("cannot start {program:?} ({error}); scripts/test installs what is missing")
        });
        Self(child)
    }

    /// Starts `command`, and waits until it listens on `port`.
    pub async fn listening(command: &mut Command, port: u16) -> Self {
        let mut process = Self::spawn(command);
        eventually("the server listens", async || {
            assert_eq!(process.0.try_wait().unwrap(), None, "{command:?} ended at once");
            TcpStream::connect(("127.0.0.1", port)).await.ok()
        })
        .await;
        process
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// Stops the process and its children where they are.
    pub fn freeze(&self) {
        self.signal_family(Signal::STOP);
    }

    /// Undoes [`freeze`](Self::freeze).
    pub fn thaw(&self) {
        self.signal_family(Signal::CONT);
    }

    /// Sends `SIGTERM`, and waits for the end.
    pub async fn terminate(self) -> ExitStatus {
        self.end_with(Signal::TERM).await
    }

    /// Sends what Ctrl-C sends, and waits for the end.
    pub async fn interrupt(self) -> ExitStatus {
        self.end_with(Signal::INT).await
    }

    pub(crate) async fn end_with(mut self, signal: Signal) -> ExitStatus {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
        eventually("the process ends", async || self.0.try_wait().unwrap()).await
    }

    /// Sends `SIGQUIT` and waits. PostgreSQL then ends as in a crash, but frees its shared memory.
    pub(crate) fn quit(&mut self) {
        self.thaw();
        let _ = kill_process(Pid::from_child(&self.0), Signal::QUIT);
        let _ = self.0.wait();
    }

    /// For a server in a static, which is never dropped. This shell sends it `signal` and removes
    /// its files when the end of the test binary closes the shell's pipe.
    pub(crate) fn janitor(&self, signal: &str, files: &Path) -> Child {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"read -r _; kill -"$0" "$1"; sleep 1; rm -rf "$2""#, signal]);
        shell.arg(self.id().to_string()).arg(files);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    }

    fn signal_family(&self, signal: Signal) {
        let _ = kill_process(Pid::from_child(&self.0), signal);
        let children = Command::new("pgrep").args(["-P", &self.id().to_string()]).output().unwrap();
        for child in String::from_utf8(children.stdout).unwrap().lines() {
            // A child may have ended since it was listed.
            let _ = kill_process(Pid::from_raw(child.parse().unwrap()).unwrap(), signal);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
