use std::{
    ffi::OsStr,
    os::unix::{fs::chown, process::CommandExt},
    path::Path,
    process::{Command, Stdio},
};

use sqlx::{Connection, MySqlConnection};
use tempfile::TempDir;

use crate::{Process, eventually, free_port, mysql::mariadbd, postgres::NOBODY};

const PROVIDERS: [&str; 3] = [
    "/usr/lib/galera/libgalera_smm.so",
    "/usr/lib64/galera/libgalera_smm.so",
    "/usr/lib64/galera-4/libgalera_smm.so",
];

/// A Galera cluster of two nodes that both take writes. They are MariaDB, whatever
/// `IDEM_TEST_MYSQL` says.
pub struct Galera([Node; 2]);

struct Node {
    port: u16,
    /// Where the other node reaches this one.
    group_port: u16,
    _process: Process,
    _directory: TempDir,
}

impl Galera {
    /// Starts a cluster with the database `idem`, whose user `root` needs no password.
    pub async fn start() -> Self {
        let directory = directory();
        let mut install = command("mariadb-install-db", directory.path());
        install.args(["--auth-root-authentication-method=normal", "--skip-test-db"]);
        let made = tokio::task::spawn_blocking(move || install.output()).await.unwrap();
        let made = made.expect("scripts/test installs MariaDB");
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));

        let first = Node::start(directory, None).await;
        let mut admin = MySqlConnection::connect(&url(first.port, "")).await.unwrap();
        sqlx::raw_sql("CREATE DATABASE idem").execute(&mut admin).await.unwrap();
        let second = Node::start(self::directory(), Some(&first)).await;
        Self([first, second])
    }

    /// The URL of the database on each node.
    pub fn urls(&self) -> [String; 2] {
        self.0.each_ref().map(|node| url(node.port, "idem"))
    }
}

impl Node {
    /// Founds a cluster, or joins that of `donor` and copies its data.
    async fn start(directory: TempDir, donor: Option<&Self>) -> Self {
        let [port, group_port, catch_up_port, copy_port] = [(); 4].map(|()| free_port());
        let provider = PROVIDERS.into_iter().find(|path| Path::new(path).exists());
        let peer = donor.map(|donor| format!("127.0.0.1:{}", donor.group_port));
        let mut server = command(mariadbd(), directory.path());
        server.args([
            format!("--port={port}"),
            format!("--wsrep-provider={}", provider.expect("scripts/test installs Galera")),
            format!("--wsrep-cluster-address=gcomm://{}", peer.unwrap_or_default()),
            format!("--wsrep-node-address=127.0.0.1:{group_port}"),
            format!("--wsrep-sst-receive-address=127.0.0.1:{copy_port}"),
            // On a busy machine, a node must not take the other for dead.
            format!(
                "--wsrep-provider-options=gmcast.listen_addr=tcp://127.0.0.1:{group_port};\
                 ist.recv_addr=127.0.0.1:{catch_up_port};ist.recv_bind=127.0.0.1;gcache.size=16M;\
                 evs.suspect_timeout=PT60S;evs.inactive_timeout=PT120S"
            ),
        ]);
        server.args([
            "--bind-address=127.0.0.1",
            "--socket=socket",
            "--innodb-flush-log-at-trx-commit=2",
            "--wsrep-on=ON",
            "--wsrep-sst-method=rsync",
            "--binlog-format=ROW",
            "--innodb-autoinc-lock-mode=2",
        ]);
        let _process = Process::listening(server.stderr(Stdio::null()), port).await;
        eventually("the node is in step with its cluster", async || {
            let mut admin = MySqlConnection::connect(&url(port, "")).await.ok()?;
            let show = sqlx::query_as("SHOW STATUS LIKE 'wsrep_local_state_comment'");
            let (_, state): (String, String) = show.fetch_one(&mut admin).await.ok()?;
            (state == "Synced").then_some(())
        })
        .await;
        Self { port, group_port, _process, _directory: directory }
    }
}

fn url(port: u16, database: &str) -> String {
    format!("mysql://root@127.0.0.1:{port}/{database}?ssl-mode=disabled")
}

/// The rsync server that receives a node's data gives up root's rights, so the node does too.
fn user() -> Option<u32> {
    rustix::process::geteuid().is_root().then_some(NOBODY)
}

fn directory() -> TempDir {
    let directory = TempDir::new().unwrap();
    let data = directory.path().join("data");
    std::fs::create_dir(&data).unwrap();
    for path in [directory.path(), &data] {
        chown(path, user(), user()).unwrap();
    }
    directory
}

fn command(program: impl AsRef<OsStr>, directory: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir(directory).arg("--no-defaults");
    let directory = directory.display();
    command.args([format!("--datadir={directory}/data"), format!("--tmpdir={directory}")]);
    command.arg("--innodb-log-file-size=16M");
    if let Some(user) = user() {
        command.uid(user).gid(user);
    }
    command
}
