use std::{
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use rustix::process::Signal;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tempfile::TempDir;
use tokio::sync::OnceCell;

use crate::{Process, eventually, free_port};

/// PostgreSQL will not run as root, so under root it runs as `nobody`.
pub(crate) const NOBODY: u32 = 65534;

/// A PostgreSQL cluster of its own. It survives the kill of its processes, but not of the machine.
pub struct Postgres {
    /// Where it listens.
    pub port: u16,
    process: Option<Process>,
    directory: TempDir,
}

impl Postgres {
    /// Creates and starts a cluster whose user `idem` needs no password.
    pub async fn start() -> Self {
        let mut initdb = program("initdb");
        initdb.args(["--auth=trust", "--username=idem", "--locale=C", "-E", "UTF8"]);
        Self::made_by(initdb).await
    }

    /// Starts a copy that streams from this server.
    pub async fn standby(&self) -> Self {
        let mut copy = program("pg_basebackup");
        copy.args(["--write-recovery-conf", "--checkpoint=fast", "--dbname", &self.url()]);
        Self::made_by(copy).await
    }

    async fn made_by(mut command: Command) -> Self {
        let directory = TempDir::new().unwrap();
        std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o700)).unwrap();
        give_to_server(directory.path());
        command.arg("--no-sync").arg("--pgdata").arg(directory.path());
        let made = tokio::process::Command::from(command).output().await;
        let made = made.expect("scripts/test installs PostgreSQL");
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        let mut postgres = Self { port: free_port(), process: None, directory };
        postgres.write_file("postgresql.conf", "fsync = off\nwal_keep_size = 1GB");
        postgres.restart().await;
        postgres
    }

    /// Stops cleanly, promotes `standby`, and comes back on the same port as its standby.
    pub async fn switch_over_to(&mut self, standby: &Self) {
        let streams = "SELECT FROM pg_stat_replication WHERE state = 'streaming'";
        let mut admin = PgConnection::connect(&self.url()).await.unwrap();
        let is_streaming = async || sqlx::query(streams).fetch_optional(&mut admin).await.unwrap();
        eventually("the standby streams", is_streaming).await;
        // A clean stop first sends the standby all that it lacks.
        self.process.take().expect("the server was killed").interrupt().await;
        standby.promote().await;
        let source =
            format!("primary_conninfo = 'host=127.0.0.1 port={} user=idem'\n", standby.port);
        self.write_file("postgresql.auto.conf", &source);
        self.write_file("standby.signal", "");
        self.restart().await;
    }

    /// Makes a standby stop applying what it gets, or go on with that.
    pub async fn pause_replay(&self, pause: bool) {
        let mut admin = PgConnection::connect(&self.url()).await.unwrap();
        let (call, state) = match pause {
            true => ("SELECT pg_wal_replay_pause()", "paused"),
            false => ("SELECT pg_wal_replay_resume()", "not paused"),
        };
        sqlx::raw_sql(call).execute(&mut admin).await.unwrap();
        let reached = "SELECT WHERE pg_get_wal_replay_pause_state() = $1";
        let reached = || sqlx::query(reached).bind(state);
        eventually(state, async || reached().fetch_optional(&mut admin).await.unwrap()).await;
    }

    /// Makes a standby a primary.
    pub async fn promote(&self) {
        let mut admin = PgConnection::connect(&self.url()).await.unwrap();
        let promote = sqlx::query_scalar::<_, bool>("SELECT pg_promote()");
        assert!(promote.fetch_one(&mut admin).await.unwrap(), "the promotion timed out");
    }

    /// The URL of a new, empty database in a cluster that the whole test binary shares.
    pub async fn shared_database() -> String {
        static SHARED: OnceCell<(Postgres, Child)> = OnceCell::const_new();
        static DATABASES: AtomicU32 = AtomicU32::new(0);
        let start = async || {
            let postgres = Self::start().await;
            let janitor = postgres.process().janitor("QUIT", postgres.directory.path());
            (postgres, janitor)
        };
        let (postgres, _) = SHARED.get_or_init(start).await;
        let name = format!("test_{}", DATABASES.fetch_add(1, Relaxed));
        let mut admin = PgConnection::connect(&postgres.url()).await.unwrap();
        let create = AssertSqlSafe(format!("CREATE DATABASE {name}"));
        sqlx::raw_sql(create).execute(&mut admin).await.unwrap();
        postgres.url_of(&name)
    }

    /// Ends the server as a crash would.
    pub async fn kill(&mut self) {
        // The server outlasts any client that connects while it ends, and that client may be behind
        // a stalled link. So this must not block the task that will open the link again.
        if let Some(process) = self.process.take() {
            process.thaw();
            process.end_with(Signal::QUIT).await;
        }
    }

    /// Kills the server, starts it, and waits until it has recovered.
    pub async fn restart(&mut self) {
        self.kill().await;
        let mut command = program("postgres");
        command.arg("-D").arg(self.directory.path()).args(["-p", &self.port.to_string()]);
        command.args(["-h", "127.0.0.1", "-k", "", "-c", "max_connections=200"]);
        command.stdout(Stdio::null()).stderr(Stdio::null());
        self.process = Some(Process::listening(&mut command, self.port).await);
        let url = self.url();
        eventually("PostgreSQL is ready", async || PgConnection::connect(&url).await.ok()).await;
    }

    /// Puts a private file in the data directory, for the next [`restart`](Self::restart).
    pub fn write_file(&self, name: &str, contents: &str) {
        let path = self.directory.path().join(name);
        std::fs::write(&path, contents).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        give_to_server(&path);
    }

    /// The running server.
    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("the server was killed")
    }

    /// The URL of its first database.
    pub fn url(&self) -> String {
        self.url_of("postgres")
    }

    fn url_of(&self, database: &str) -> String {
        format!("postgres://idem@127.0.0.1:{}/{database}?sslmode=disable", self.port)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            process.quit();
        }
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn give_to_server(path: &Path) {
    if is_root() {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

/// `IDEM_TEST_POSTGRES` names another directory of programs. Debian keeps its own off the `PATH`.
fn program(name: &str) -> Command {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let debian = versions.map(|version| version.path().join("bin").join(name));
    let chosen = std::env::var_os("IDEM_TEST_POSTGRES").map(|bin| Path::new(&bin).join(name));
    let newest = chosen.or_else(|| debian.filter(|path| path.exists()).max());
    let mut command = Command::new(newest.unwrap_or(PathBuf::from(name)));
    if is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir("/");
    command
}
