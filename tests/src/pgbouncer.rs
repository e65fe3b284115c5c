use std::{
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
    process::{Command, Stdio},
};

use tempfile::TempDir;

use crate::{Process, free_port, postgres::NOBODY};

/// PgBouncer in front of a PostgreSQL server on this machine. It lets in only the user `idem`.
pub struct PgBouncer {
    /// The URL that it was started with, leading through it.
    pub url: String,
    _process: Process,
    _directory: TempDir,
}

impl PgBouncer {
    /// Starts it for the server in `url`, with further lines of `settings`.
    pub async fn start(url: &str, settings: &str) -> Self {
        let target: u16 = url.split([':', '/']).find_map(|part| part.parse().ok()).unwrap();
        let (port, directory) = (free_port(), TempDir::new().unwrap());
        std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o755)).unwrap();
        let [config, users] = ["pgbouncer.ini", "users"].map(|name| directory.path().join(name));
        std::fs::write(&users, r#""idem" """#).unwrap();
        let text = format!(
            "[databases]\n* = host=127.0.0.1 port={target}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = trust\nauth_file = {}\nignore_startup_parameters = extra_float_digits\n\
             {settings}\n",
            users.display()
        );
        std::fs::write(&config, text).unwrap();
        let _process = Process::listening(program().arg(config).stderr(Stdio::null()), port).await;
        let url = url.replace(&format!(":{target}"), &format!(":{port}"));
        Self { url, _process, _directory: directory }
    }

    /// Whether this release has `max_prepared_statements`, which came with 1.21.
    pub fn tracks_prepared_statements() -> bool {
        let output = program().arg("--version").output().expect("scripts/test installs PgBouncer");
        let text = String::from_utf8(output.stdout).unwrap();
        let version: Vec<u32> =
            text.split([' ', '.']).skip(1).take(2).flat_map(str::parse).collect();
        version >= vec![1, 21]
    }
}

/// `IDEM_TEST_PGBOUNCER` names another program. Debian keeps its own off the `PATH` of most users.
fn program() -> Command {
    let debians = Some("/usr/sbin/pgbouncer").filter(|path| Path::new(path).exists());
    let chosen = std::env::var_os("IDEM_TEST_PGBOUNCER");
    let mut command = Command::new(chosen.unwrap_or(debians.unwrap_or("pgbouncer").into()));
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir("/");
    command
}
