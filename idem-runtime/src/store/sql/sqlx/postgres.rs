//! The PostgreSQL store on sqlx's pool.

use std::fmt;

use sqlx::{
    Connection, PgConnection, PgPool, Postgres,
    postgres::{PgConnectOptions, PgQueryResult},
};

use super::{Backend, store::sqlx_store};
use crate::store::{
    connect_error::{ConnectError, in_time},
    sql::{Dialect, postgres},
};

/// The first release that can bound an idle transaction and notice a dead client in a busy one.
const OLDEST: u32 = 14;

impl Backend for Postgres {
    const DIALECT: Dialect = Dialect::Postgres;
    const BEGIN_READ_ONLY: Option<&str> = Some("BEGIN READ ONLY");
    /// The server would log a warning for a rollback with no transaction.
    const COMMIT: Option<&str> = Some("COMMIT AND CHAIN");

    fn rows_affected(result: &PgQueryResult) -> u64 {
        result.rows_affected()
    }
}

sqlx_store! {
    /// A store in PostgreSQL, and the one that [`Tx`](crate::Tx) needs.
    ///
    /// ```no_run
    /// # async fn example(pool: sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
    /// use idem_runtime::{Idempotency, PostgresStore};
    ///
    /// let store = PostgresStore::new(pool);
    /// store.migrate().await?;
    /// let idempotency = Idempotency::new(store);
    /// # Ok(()) }
    /// ```
    PostgresStore(PgPool), postgres::SCHEMA, concurrent
}

impl PostgresStore {
    pub(crate) async fn connect(url: &str) -> Result<Self, ConnectError> {
        let failed = |cause: &dyn fmt::Display| ConnectError::new("PostgreSQL", cause);
        let options: PgConnectOptions =
            without_unknown_parameters(url).parse().map_err(|error| failed(&error))?;
        // A pool would retry for half a minute, and then report only that it timed out.
        let probe = in_time("PostgreSQL", PgConnection::connect_with(&options)).await?;
        let major = probe.server_version_num().map(|version| version / 10_000);
        let _ = probe.close().await;
        if let Some(major @ ..OLDEST) = major {
            return Err(failed(&format!("the server is version {major}; use {OLDEST} or later")));
        }
        Self::new(PgPool::connect_lazy_with(options)).prepared("PostgreSQL").await
    }
}

/// sqlx ignores a parameter that it does not know, but logs its value, which may be a secret such
/// as `sslpassword`.
fn without_unknown_parameters(url: &str) -> String {
    const KNOWN: &str = "application_name dbname host hostaddr options password port ssl-ca \
                         ssl-cert ssl-key ssl-mode ssl-root-cert sslcert sslkey sslmode \
                         sslrootcert statement-cache-capacity user";
    let Some((base, query)) = url.split_once('?') else { return url.to_owned() };
    let known = query.split('&').filter(|pair| {
        let name = pair.split(['=', '[', '%']).next().unwrap_or_default();
        let is_known = KNOWN.split(' ').any(|known| known == name);
        // Any other text may be part of a password that has a question mark.
        if !is_known && !name.is_empty() && !query.contains('@') {
            tracing::warn!(name, "ignoring a parameter of the PostgreSQL URL");
        }
        is_known
    });
    format!("{base}?{}", known.collect::<Vec<_>>().join("&"))
}
