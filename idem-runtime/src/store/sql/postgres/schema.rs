//! Brings a database's schema up to date.

use super::errors::{INSUFFICIENT_PRIVILEGE, not_migrated};
use crate::store::{
    StoreError,
    sql::{
        checkout::Checkout,
        driver::{Session, Statement},
    },
};

pub(crate) const SCHEMA: &str = concat!(include_str!("schema.sql"), include_str!("procedures.sql"));

const IS_INCOMPLETE: &str = "
    SELECT NULL::bytea AS bytes, num_nulls(
        to_regclass('idempotency_records'), to_regclass('idempotency_operations'),
        to_regclass('idempotency_checkpoints'), to_regclass('idempotency_tags'),
        to_regprocedure('idempotency_change(json, bytea)'),
        to_regprocedure('idempotency_begin(bigint, text, text)'),
        to_regprocedure('idempotency_write_record(uuid, bigint, bool)'),
        to_regprocedure('idempotency_write_checkpoint(uuid, bigint, bigint)')
    )::bigint AS number";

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
    if connection.fetch_number(Statement::new(IS_INCOMPLETE)).await? == 0 {
        return Ok(());
    }
    match connection.run_script(&format!("{LOCK_SCHEMA};{SCHEMA}")).await {
        Err(error) if connection.last_code.as_deref() == Some(INSUFFICIENT_PRIVILEGE) => {
            Err(not_migrated(format_args!("the schema is incomplete, and {error}")))
        }
        created => created,
    }
}
