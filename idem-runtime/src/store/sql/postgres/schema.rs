//! Brings a database's schema up to date.

use super::errors::INSUFFICIENT_PRIVILEGE;
use crate::store::{
    StoreError,
    sql::{
        checkout::Checkout,
        driver::{Session, Statement},
    },
};

pub(crate) const SCHEMA: &str = include_str!("schema.sql");

const WHAT_IS_MISSING: &str = "
    SELECT NULL::bytea AS bytes, CASE
        WHEN to_regclass('idempotency_records') IS NULL THEN 1
        WHEN to_regclass('idempotency_operations') IS NULL
          OR to_regclass('idempotency_checkpoints') IS NULL
          OR to_regclass('idempotency_tags') IS NULL
          OR to_regprocedure('idempotency_change(json, bytea)') IS NULL THEN 2
        ELSE 0
    END::bigint AS number";
const NOTHING: i64 = 0;
const ONLY_FOR_OPERATIONS: i64 = 2;

/// A script that revokes what default privileges have granted to the public roles, on the tables that
/// the current role owns.
const REVOKE_EXPOSED: &str = "
    SELECT convert_to(string_agg(DISTINCT
               format('REVOKE ALL ON %s FROM %s', name, coalesce(rolname, 'PUBLIC')), ';'
           ), 'UTF8') AS bytes, NULL::bigint AS number
    FROM unnest(ARRAY['idempotency_records', 'idempotency_operations', 'idempotency_checkpoints',
                      'idempotency_tags']) AS name,
         pg_class, aclexplode(relacl) AS granted LEFT JOIN pg_roles ON pg_roles.oid = grantee
    WHERE pg_class.oid = to_regclass(name) AND pg_has_role(relowner, 'USAGE')
      AND grantee <> relowner AND (grantee = 0 OR rolname IN ('anon', 'authenticated'))
      AND grantee IN (SELECT (aclexplode(defaclacl)).grantee FROM pg_default_acl
                      WHERE defaclobjtype = 'r')
      AND current_setting('transaction_read_only') = 'off'";

/// The number spells "idem-ddl". A session learns of the tables that the lock's last holder made only
/// when it next locks a table, which is what the second statement is for.
const LOCK_SCHEMA: &str =
    "SELECT pg_advisory_xact_lock(7594306391240893548);SELECT FROM pg_default_acl LIMIT 0";

pub(super) async fn migrate(connection: &mut Checkout<impl Session>) -> Result<(), StoreError> {
    let exposed = connection.fetch_first(Statement::new(REVOKE_EXPOSED)).await?;
    // A script runs as one transaction.
    if let Some(revoke) = exposed.and_then(|row| row.bytes) {
        let revoke = String::from_utf8_lossy(&revoke);
        connection.run_script(&format!("{LOCK_SCHEMA};{revoke}")).await?;
    }
    let missing = connection.fetch_number(Statement::new(WHAT_IS_MISSING)).await?;
    if missing == NOTHING {
        return Ok(());
    }
    let Err(error) = connection.run_script(&format!("{LOCK_SCHEMA};{SCHEMA}")).await else {
        return Ok(());
    };
    let may_not_create = matches!(error, StoreError::ReadOnly(_))
        || connection.last_code.as_deref() == Some(INSUFFICIENT_PRIVILEGE);
    // An app without `Steps` has all that it needs.
    if missing == ONLY_FOR_OPERATIONS && may_not_create {
        tracing::warn!(%error, "could not add the tables that `Steps` needs; run `PostgresStore::SCHEMA`");
        return Ok(());
    }
    Err(error)
}
