use std::{
    ffi::OsString,
    process::{Command, Stdio},
};

use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;

use crate::{Process, free_port};

/// A Redis server of its own.
pub struct Redis {
    /// Where it listens.
    pub port: u16,
    process: Option<Process>,
    program: OsString,
    directory: TempDir,
}

impl Redis {
    /// Starts `redis-server`, or the program that `IDEM_TEST_REDIS` names.
    pub async fn start() -> Self {
        Self::configured("").await
    }

    /// As [`start`](Self::start), with lines for its configuration file. `$PORT` stands for its port.
    pub async fn configured(lines: &str) -> Self {
        let program = std::env::var_os("IDEM_TEST_REDIS").unwrap_or("redis-server".into());
        Self::from_program(program, lines).await
    }

    /// Starts `program`. It runs as a sentinel if `lines` start with that word.
    pub async fn from_program(program: OsString, lines: &str) -> Self {
        let (port, directory) = (free_port(), TempDir::new().unwrap());
        let lines = lines.replace("$PORT", &port.to_string());
        let config = format!("bind 127.0.0.1\nport {port}\n{lines}\n");
        std::fs::write(directory.path().join("server.conf"), config).unwrap();
        let mut redis = Self { port, process: None, program, directory };
        redis.restart().await;
        redis
    }

    /// Kills the server without warning.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills the server if it runs, and starts it on the same port and files.
    pub async fn restart(&mut self) {
        self.kill();
        let config = self.directory.path().join("server.conf");
        let is_sentinel = std::fs::read_to_string(&config).unwrap().contains("sentinel monitor");
        let mut command = Command::new(&self.program);
        command.arg(config).args(if is_sentinel { &["--sentinel"][..] } else { &["--save", ""] });
        command.current_dir(&self.directory).stdout(Stdio::null());
        self.process = Some(Process::listening(&mut command, self.port).await);
    }

    /// The running server.
    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("the server was killed")
    }

    /// Its URL, without a password.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Runs a command whose words are separated by spaces.
    pub async fn run<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        let mut words = redis::Cmd::new();
        words.arg(command.split(' ').collect::<Vec<_>>());
        self.query(&words).await
    }

    /// Runs a command on a connection of its own.
    pub async fn query<T: FromRedisValue>(&self, command: &redis::Cmd) -> RedisResult<T> {
        command.query_async(&mut self.connection().await?).await
    }

    /// A new connection, without a password or a timeout.
    pub async fn connection(&self) -> RedisResult<redis::aio::MultiplexedConnection> {
        let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
        let client = redis::Client::open(self.url())?;
        client.get_multiplexed_async_connection_with_config(&config).await
    }
}
