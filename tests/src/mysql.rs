use std::{
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use sqlx::{AssertSqlSafe, Connection, MySqlConnection};
use tempfile::TempDir;
use tokio::sync::OnceCell;

use crate::{Process, eventually, free_port};

/// A MariaDB server of its own, or the MySQL whose `mysqld` is named by `IDEM_TEST_MYSQL`. It
/// survives the kill of its process, but not of the machine.
pub struct MySql {
    /// Where it listens.
    pub port: u16,
    process: Option<Process>,
    directory: TempDir,
    settings: &'static [&'static str],
}

impl MySql {
    /// Creates and starts a server with the database `idem`, whose user `root` needs no password.
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    /// Starts a primary that logs statements, and a read-only replica that replays them.
    pub async fn with_replica() -> (Self, Self) {
        let (primary, replica) = tokio::join!(
            Self::start_with(&["--server-id=1", "--log-bin=log", "--binlog-format=STATEMENT"]),
            Self::start_with(&["--server-id=2", "--read-only", "--relay-log=relay"]),
        );
        let port = primary.port;
        let follow = match mysqld() {
            Some(_) => format!(
                "CHANGE REPLICATION SOURCE TO SOURCE_HOST='127.0.0.1', SOURCE_PORT={port},
                 SOURCE_USER='root'"
            ),
            None => format!(
                "CHANGE MASTER TO MASTER_HOST='127.0.0.1', MASTER_PORT={port}, MASTER_USER='root'"
            ),
        };
        replica.run(&format!("{follow}; START REPLICA")).await;
        (primary, replica)
    }

    /// Runs a script as `root`.
    pub async fn run(&self, sql: &str) {
        let mut admin = MySqlConnection::connect(&self.url_of("")).await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut admin).await.unwrap();
    }

    async fn start_with(settings: &'static [&'static str]) -> Self {
        let directory = TempDir::new().unwrap();
        let mut server = Self { port: free_port(), process: None, directory, settings };
        let mut install = match mysqld() {
            Some(mysqld) => server.command(mysqld, &["--initialize-insecure"]),
            None => server.command(
                "mariadb-install-db".into(),
                &["--auth-root-authentication-method=normal", "--skip-test-db"],
            ),
        };
        let made = tokio::task::spawn_blocking(move || install.output()).await.unwrap();
        let made = made.expect("scripts/test installs MariaDB");
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        server.restart().await;
        server.create_database("idem").await;
        server
    }

    /// The URL of a new, empty database on a server that the whole test binary shares.
    pub async fn shared_database() -> String {
        static SHARED: OnceCell<(MySql, Child)> = OnceCell::const_new();
        static DATABASES: AtomicU32 = AtomicU32::new(0);
        let start = async || {
            let server = Self::start().await;
            let janitor = server.process().janitor("KILL", server.directory.path());
            (server, janitor)
        };
        let (server, _) = SHARED.get_or_init(start).await;
        server.create_database(&format!("test_{}", DATABASES.fetch_add(1, Relaxed))).await
    }

    /// Kills the server, starts it, and waits until it has recovered.
    pub async fn restart(&mut self) {
        self.process = None;
        let mut command = match mysqld() {
            Some(mysqld) => self.command(mysqld, &["--mysqlx=OFF", "--sync-binlog=0"]),
            None => self.command(mariadbd(), &[]),
        };
        command.arg(format!("--port={}", self.port)).args(self.settings).args([
            "--bind-address=127.0.0.1",
            "--socket=socket",
            "--max-connections=400",
            "--innodb-flush-log-at-trx-commit=2",
        ]);
        self.process = Some(Process::listening(command.stderr(Stdio::null()), self.port).await);
        let url = self.url_of("");
        eventually("MySQL is ready", async || MySqlConnection::connect(&url).await.ok()).await;
    }

    /// The running server.
    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("the server was killed")
    }

    /// The URL of its first database.
    pub fn url(&self) -> String {
        self.url_of("idem")
    }

    fn url_of(&self, database: &str) -> String {
        format!("mysql://root@127.0.0.1:{}/{database}?ssl-mode=disabled", self.port)
    }

    async fn create_database(&self, name: &str) -> String {
        self.run(&format!("CREATE DATABASE IF NOT EXISTS {name}")).await;
        self.url_of(name)
    }

    fn command(&self, program: PathBuf, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        let directory = self.directory.path().display();
        command.arg("--no-defaults").arg(format!("--datadir={directory}/data"));
        // A server that starts deletes the temporary tables that it finds, whoever made them.
        command.arg(format!("--tmpdir={directory}"));
        command.arg("--innodb-log-file-size=16M").args(arguments);
        if rustix::process::geteuid().is_root() {
            command.arg("--user=root");
        }
        command
    }
}

/// Debian keeps the server off the `PATH` of most users.
pub(crate) fn mariadbd() -> PathBuf {
    Some(PathBuf::from("/usr/sbin/mariadbd")).filter(|it| it.exists()).unwrap_or("mariadbd".into())
}

fn mysqld() -> Option<PathBuf> {
    std::env::var_os("IDEM_TEST_MYSQL").map(PathBuf::from)
}
