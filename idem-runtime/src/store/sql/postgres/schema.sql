CREATE TABLE IF NOT EXISTS idempotency_records (
    id         uuid        PRIMARY KEY,
    expires_at timestamptz NOT NULL,
    record     bytea       NOT NULL
);

CREATE INDEX IF NOT EXISTS idempotency_records_expires_at ON idempotency_records (expires_at);

-- Default privileges may have granted the table to everyone, or to the roles that a web API takes
-- on for its callers. A role keeps its rights if it can log in, or passes them on to one that can.
DO $$
DECLARE
    exposed_to text;
BEGIN
    FOR exposed_to IN
        SELECT DISTINCT coalesce(quote_ident(role.rolname), 'PUBLIC')
        FROM pg_class, aclexplode(relacl) AS granted
        LEFT JOIN pg_roles AS role ON role.oid = granted.grantee
        WHERE pg_class.oid = 'idempotency_records'::regclass AND granted.grantee <> relowner
          AND (role.oid IS NULL OR role.rolname IN ('anon', 'authenticated') OR NOT EXISTS (
              SELECT FROM pg_roles AS login
              WHERE login.rolcanlogin AND pg_has_role(login.oid, role.oid, 'USAGE')
                AND NOT pg_has_role(login.oid, relowner, 'USAGE')
          ))
    LOOP
        EXECUTE 'REVOKE ALL ON idempotency_records FROM ' || exposed_to;
    END LOOP;
END
$$;
