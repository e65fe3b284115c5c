//! What must hold for the sessions behind the store's own connections.

use std::{pin::pin, time::Duration};

use tokio::time::timeout;

use crate::store::{
    StoreError,
    sql::{
        checkout::Checkout,
        driver::{Begin, Driver, Session, Statement},
        error::SqlError,
    },
};

/// The script sets only what differs, and so repeats only what a hook of the app has done to its
/// own session. Without such a hook, as behind a transaction pooler, it sets nothing.
const SETTINGS_AS_SCRIPT: &str = "
    SELECT convert_to(string_agg(format(
        'SELECT set_config(%1$L, %2$L, false) WHERE current_setting(%1$L) <> %2$L',
        name, current_setting(name)
    ), ';'), 'UTF8') AS bytes, NULL::bigint AS number
    FROM unnest(ARRAY['role', 'search_path']) AS name";

/// A script that gives a session the role and the search path of those in the app's pool.
pub(super) async fn settings_of_pool<D: Driver>(driver: &D) -> Result<String, SqlError> {
    let begin = Begin { statement: "BEGIN".into(), isolation: None, setup: "SELECT".into() };
    let mut transaction = driver.begin(&begin).await?;
    let rows = transaction.fetch(Statement::new(SETTINGS_AS_SCRIPT)).await?;
    D::rollback(&mut transaction).await?;
    let script = rows.into_iter().find_map(|row| row.bytes).unwrap_or_default();
    String::from_utf8(script).map_err(SqlError::other)
}

/// Selects the name under which it was prepared, and its session. A pooler may run another client's
/// statement of the same name in its place, and the needless placeholders make that fail.
const PROBE: &str = "
    SELECT (SELECT convert_to(min(name), 'UTF8') FROM pg_prepared_statements
            WHERE statement LIKE '%needless_placeholders%') AS bytes,
           pg_backend_pid()::bigint AS number
    FROM (SELECT $1::bigint + $2 + $3 + $4 + $5 + $6 + $7 + $8 + $9 + $10 + $11)
        AS needless_placeholders";
const PLACEHOLDERS: usize = 11;
const ROUNDS: usize = 4;
/// How long the probe waits for a second session, which a small pooler may not have.
const SESSION_WAIT: Duration = Duration::from_millis(500);

pub(super) const LOST_STATEMENTS: &str = "a pooler in transaction mode loses prepared statements; \
    use PgBouncer 1.21 or later with `max_prepared_statements` above zero, and leave the driver's \
    statement cache on";

/// Fails behind a pooler that moves a connection between sessions without its prepared statements.
///
/// A quiet pooler gives a connection the same session each time, and so hides that. Here `other`
/// takes the session that `one` has just used, and keeps it while `one` runs its statement again.
pub(super) async fn check_prepared_statements<S: Session>(
    mut one: Checkout<S>,
    mut other: Checkout<S>,
) -> Result<(), StoreError> {
    let (first, _) = probe(&mut one).await?;
    for round in 0..ROUNDS {
        // The rounds differ in length, or a pooler that goes round its sessions could keep step.
        // One that reuses its latest session now gives `one` the session that `other` had.
        for _ in 0..round {
            probe(&mut one).await?;
        }
        other.in_transaction = true;
        other.run_script("BEGIN").await?;
        let (taken, _) = probe(&mut other).await?;
        let mut again = pin!(probe(&mut one));
        let answer = timeout(SESSION_WAIT, &mut again).await;
        other.run_script("ROLLBACK").await?;
        other.in_transaction = false;
        let (second, has_name) = match answer {
            Ok(answer) => answer?,
            Err(_) => again.await?,
        };
        // No pooler tracks a statement without a name, which another client can then replace.
        if !has_name && (taken == first || second != first) {
            return Err(StoreError::Rejected(LOST_STATEMENTS.into()));
        }
    }
    Ok(())
}

/// The session, and whether the statement has a name.
async fn probe(connection: &mut Checkout<impl Session>) -> Result<(i64, bool), StoreError> {
    let probe = (0..PLACEHOLDERS).fold(Statement::new(PROBE), |probe, _| probe.integer(0));
    match connection.fetch_first(probe).await {
        Ok(row) => Ok(row.map_or((0, false), |row| (row.number.unwrap_or(0), row.bytes.is_some()))),
        Err(error) if error.to_string().contains("prepared statement") => {
            Err(StoreError::Rejected(LOST_STATEMENTS.into()))
        }
        Err(error) => Err(error),
    }
}
