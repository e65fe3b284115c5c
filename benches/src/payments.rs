//! Runs the [trials](crate::trials), in this build and in the release beside it.

use std::path::PathBuf;

use clap::ValueEnum;
use idem_tests::{MySql, Redis};
use sqlx::{AssertSqlSafe, MySqlPool, PgPool};
use tokio::process::Command;

use crate::{
    Kind,
    copies::Sql,
    sample::{Sample, heading},
    throughput::{EMPTY_POSTGRES, durable_postgres},
    trials::{PAYMENTS, Trial},
};

struct Build {
    program: PathBuf,
    is_release: bool,
}

impl Build {
    /// This one, and then the release's if there is a program with its trials.
    fn all(released: Option<PathBuf>) -> Vec<Self> {
        let own = Self { program: std::env::current_exe().unwrap(), is_release: false };
        [own]
            .into_iter()
            .chain(released.map(|program| Self { program, is_release: true }))
            .collect()
    }

    fn name(&self) -> &'static str {
        if self.is_release { "The release" } else { "This build" }
    }

    async fn run(&self, trial: Trial, url: &str) -> Vec<f64> {
        let mut command = Command::new(&self.program);
        command.args(["--trial", trial.to_possible_value().unwrap().get_name(), "--store", url]);
        let output = command.kill_on_drop(true).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }
}

pub async fn calls(released: Option<PathBuf>) {
    let postgres = durable_postgres().await;
    let (url, pool) = (postgres.url(), PgPool::connect(&postgres.url()).await.unwrap());
    heading(&[
        "Build",
        "Calls for three steps",
        "Rows left",
        "Calls in a takeover after 3 steps",
        "After 30",
    ]);
    for build in Build::all(released) {
        sqlx::raw_sql(EMPTY_POSTGRES).execute(&pool).await.unwrap();
        let calls = build.run(Trial::Calls, &url).await[0];
        let tables = "SELECT tablename::text FROM pg_tables WHERE schemaname = 'public'";
        let mut rows = 0.0;
        for table in sqlx::query_scalar::<_, String>(tables).fetch_all(&pool).await.unwrap() {
            let count = AssertSqlSafe(format!("SELECT count(*)::float8 FROM {table}"));
            rows += sqlx::query_scalar::<_, f64>(count).fetch_one(&pool).await.unwrap();
        }
        let (rows, takeover) = (rows / f64::from(PAYMENTS), build.run(Trial::Takeover, &url).await);
        println!(
            "| {} | {calls:.1} | {rows:.1} | {} | {} |",
            build.name(),
            takeover[0],
            takeover[1]
        );
    }
}

pub async fn background(kinds: &[Kind], released: Option<PathBuf>) {
    let builds = Build::all(released);
    heading(&[
        "Store",
        "Build",
        "Receipts a second",
        "Longest wait for a refund, ms",
        "Recoveries a second",
    ]);
    if kinds.contains(&Kind::Redis) {
        let redis = Redis::start().await;
        keep_up(&builds, Kind::Redis, &redis.url(), async || redis.run("FLUSHALL").await.unwrap())
            .await;
    }
    if kinds.contains(&Kind::Postgres) {
        let postgres = durable_postgres().await;
        let pool = PgPool::connect(&postgres.url()).await.unwrap();
        let empty = async || _ = sqlx::raw_sql(EMPTY_POSTGRES).execute(&pool).await.unwrap();
        keep_up(&builds, Kind::Postgres, &postgres.url(), empty).await;
    }
}

async fn keep_up(builds: &[Build], kind: Kind, url: &str, empty_store: impl AsyncFn()) {
    for build in builds {
        empty_store().await;
        let receipts = build.run(Trial::Receipts, url).await;
        empty_store().await;
        let (name, recoveries) = (build.name(), build.run(Trial::Recoveries, url).await[0]);
        println!(
            "| {kind:?} | {name} | {:.0} | {:.0} | {recoveries:.0} |",
            receipts[0], receipts[1]
        );
    }
}

/// The release keeps a list as the rows whose ids start alike. This makes its list of the parked a
/// hundred times as long, which is all that its first page reads of them.
const COPY_RELEASED_LIST: &str = "
    INSERT INTO idempotency_records
    SELECT CONCAT(LEFT(id, 15), CHAR(ASCII(RIGHT(id, 1)) ^ seq)), expires_at + INTERVAL seq SECOND, record
    FROM idempotency_records, seq_1_to_99 WHERE LEFT(id, 8) = (
        SELECT LEFT(id, 8) FROM idempotency_records GROUP BY 1 ORDER BY count(*) DESC LIMIT 1
    )";

/// The console's first page on MariaDB, with a thousand parked payments and copies up to 100,000.
pub async fn first_page(released: Option<PathBuf>) {
    heading(&["Build", "First page, ms"]);
    for build in Build::all(released) {
        let server = MySql::start().await;
        let pool = MySqlPool::connect(&server.url()).await.unwrap();
        build.run(Trial::Park, &server.url()).await;
        let copy = if build.is_release {
            COPY_RELEASED_LIST.into()
        } else {
            let any =
                sqlx::query_scalar("SELECT LOWER(HEX(MIN(key_id))) FROM idempotency_operations");
            let original: String = any.fetch_one(&pool).await.unwrap();
            Sql::MariaDb.script(original.parse().unwrap(), 99 * PAYMENTS)
        };
        sqlx::raw_sql(AssertSqlSafe(copy)).execute(&pool).await.unwrap();
        let times = Sample::from_iter(build.run(Trial::FirstPage, &server.url()).await);
        println!("| {} | {times:.0} |", build.name());
    }
}
