-- Creates what is missing, beside `idempotency_records` if that is there. It takes no lock on a table
-- that is there already, and leaves the rights on that table as they are.
DO $schema$
DECLARE
    callers_path text := current_setting('search_path');
    created text[] := '{}';
    object text;
    grantee_name text;
    privilege text;
BEGIN

PERFORM set_config('search_path', relnamespace::regnamespace::text, true)
FROM pg_class WHERE oid = to_regclass('idempotency_records');

IF to_regclass('idempotency_records') IS NULL THEN
    CREATE TABLE idempotency_records (
        id         uuid        PRIMARY KEY,
        expires_at timestamptz NOT NULL,
        record     bytea       NOT NULL
    );
    CREATE INDEX idempotency_records_expires_at ON idempotency_records (expires_at);
    created := array_append(created, 'idempotency_records');
END IF;

IF to_regclass('idempotency_operations') IS NULL THEN
    CREATE TABLE idempotency_operations (
        key_id        uuid        NOT NULL,
        number        integer     NOT NULL,
        has_lease     boolean     NOT NULL,
        holds_subject boolean     NOT NULL,
        version       bigint      NOT NULL,
        began_at      timestamptz NOT NULL,
        -- With a queue, this is when the operation is due. Without one, it is when it is deleted.
        due_at        timestamptz,
        queue         bigint,
        list          bigint,
        subject       uuid,
        namespace     text        NOT NULL,
        route         text        NOT NULL,
        stage         text        NOT NULL,
        ending        text,
        body          bytea       NOT NULL,
        PRIMARY KEY (key_id, number)
    );
    CREATE INDEX idempotency_operations_due ON idempotency_operations (queue, due_at)
        WHERE queue IS NOT NULL;
    CREATE INDEX idempotency_operations_deleted ON idempotency_operations (due_at)
        WHERE queue IS NULL;
    CREATE INDEX idempotency_operations_list
        ON idempotency_operations (list, began_at, key_id, number) WHERE list IS NOT NULL;
    CREATE UNIQUE INDEX idempotency_operations_subject ON idempotency_operations (subject)
        WHERE subject IS NOT NULL;
    created := array_append(created, 'idempotency_operations');
END IF;

-- A foreign key would make a handler's transaction lock the row that renewals write.
IF to_regclass('idempotency_checkpoints') IS NULL THEN
    CREATE TABLE idempotency_checkpoints (
        key_id   uuid    NOT NULL,
        number   integer NOT NULL,
        position integer NOT NULL,
        body     bytea   NOT NULL,
        PRIMARY KEY (key_id, number, position)
    );
    created := array_append(created, 'idempotency_checkpoints');
END IF;

IF to_regclass('idempotency_tags') IS NULL THEN
    CREATE TABLE idempotency_tags (
        key_id   uuid        NOT NULL,
        number   integer     NOT NULL,
        tag      bigint      NOT NULL,
        began_at timestamptz NOT NULL,
        PRIMARY KEY (key_id, number, tag)
    );
    CREATE INDEX idempotency_tags_tag ON idempotency_tags (tag, began_at, key_id, number);
    created := array_append(created, 'idempotency_tags');
END IF;

-- Makes a batch of changes to operations, and gives an outcome for each: 0 if it is done, 1 for a
-- conflict, 2 if its subject is taken, and NULL if a row that it needs is locked. It has only its
-- caller's rights, and finds the tables by its caller's search path.
--
-- Each change first takes its locks, then tests its conditions, and only then writes. Locked rows are
-- skipped. An insert that another session has yet to commit cannot be, and so fails the whole call.
IF to_regprocedure('idempotency_change(json, bytea)') IS NULL THEN
    CREATE FUNCTION idempotency_change(changes json, bytes bytea) RETURNS SETOF bigint
    LANGUAGE plpgsql
    SET lock_timeout = '10ms'
    -- A session keeps its plans, which it may have made while the tables were small.
    SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
    AS $function$
    DECLARE
        done CONSTANT bigint := 0;
        conflict CONSTANT bigint := 1;
        subject_taken CONSTANT bigint := 2;
        locked CONSTANT bigint := NULL;
        change record;
        held record;
        clock timestamptz;
        began timestamptz;
        live bytea;
        added integer[];
    BEGIN
        FOR change IN
            SELECT *, substr(bytes, body_at, body_size) AS body,
                   substr(bytes, record_at, record_size) AS record,
                   substr(bytes, replaces_at, replaces_size) AS replaces
            FROM json_to_recordset(changes) AS given (
                verb text, key_id uuid, number integer, expects bigint, expects_no_lease boolean,
                version bigint, body_at integer, body_size integer, queue bigint, due_in bigint,
                has_lease boolean, list bigint, tags bigint[], subject uuid, holds_subject boolean,
                namespace text, route text, stage text, ending text, age bigint,
                position integer, checkpoints_at integer[], checkpoint_sizes integer[],
                record_at integer, record_size integer, lifetime bigint,
                replaces_at integer, replaces_size integer
            )
        LOOP
            clock := date_trunc('milliseconds', clock_timestamp());

            -- Its lock keeps out a save, which locks `FOR UPDATE`, but not a renewal.
            IF change.verb = 'append' THEN
                INSERT INTO idempotency_checkpoints (key_id, number, position, body)
                SELECT key_id, number, change.position, change.body FROM idempotency_operations
                WHERE key_id = change.key_id AND number = change.number AND version = change.expects
                FOR KEY SHARE SKIP LOCKED
                ON CONFLICT DO NOTHING;
                IF FOUND THEN RETURN NEXT done; CONTINUE; END IF;
                SELECT (
                    SELECT body = change.body FROM idempotency_checkpoints
                    WHERE key_id = change.key_id AND number = change.number
                      AND position = change.position
                ) AS is_resend
                INTO held FROM idempotency_operations
                WHERE key_id = change.key_id AND number = change.number AND version = change.expects;
                RETURN NEXT CASE WHEN NOT FOUND OR NOT held.is_resend THEN conflict
                                 WHEN held.is_resend THEN done ELSE locked END;
                CONTINUE;
            END IF;

            -- `queue IS NOT NULL` could draw the planner to the index of the queues.
            IF change.verb = 'renew' THEN
                UPDATE idempotency_operations
                SET due_at = clock + change.due_in * interval '1 ms', has_lease = true
                WHERE key_id = change.key_id AND number = change.number AND EXISTS (
                    SELECT FROM idempotency_operations
                    WHERE key_id = change.key_id AND number = change.number
                      AND version = change.expects AND num_nulls(queue) = 0
                    FOR NO KEY UPDATE SKIP LOCKED
                );
                IF FOUND THEN RETURN NEXT done; CONTINUE; END IF;
                PERFORM FROM idempotency_operations
                WHERE key_id = change.key_id AND number = change.number
                  AND version = change.expects AND num_nulls(queue) = 0;
                RETURN NEXT CASE WHEN FOUND THEN locked ELSE conflict END;
                CONTINUE;
            END IF;

            IF change.verb <> 'begin' THEN
                SELECT version, began_at, has_lease AND due_at > clock_timestamp() AS is_leased
                INTO held FROM idempotency_operations
                WHERE key_id = change.key_id AND number = change.number FOR UPDATE SKIP LOCKED;
                IF NOT FOUND THEN
                    PERFORM FROM idempotency_operations
                    WHERE key_id = change.key_id AND number = change.number;
                    RETURN NEXT CASE WHEN FOUND THEN locked ELSE conflict END;
                    CONTINUE;
                END IF;
                IF held.version = change.version THEN RETURN NEXT done; CONTINUE; END IF;
                IF held.version <> change.expects OR (change.expects_no_lease AND held.is_leased) THEN
                    RETURN NEXT conflict; CONTINUE;
                END IF;
                began := held.began_at;
            END IF;

            IF change.verb <> 'save' THEN
                SELECT CASE WHEN expires_at > clock_timestamp() THEN record END INTO live
                FROM idempotency_records WHERE id = change.key_id FOR NO KEY UPDATE SKIP LOCKED;
                -- A key without a row is locked by a new one, which has expired and so is absent.
                IF NOT FOUND THEN
                    INSERT INTO idempotency_records (id, expires_at, record)
                    SELECT change.key_id, clock - interval '1 hour', ''
                    WHERE NOT EXISTS (SELECT FROM idempotency_records WHERE id = change.key_id)
                    ON CONFLICT DO NOTHING;
                    IF NOT FOUND THEN RETURN NEXT locked; CONTINUE; END IF;
                END IF;
            END IF;

            IF change.verb = 'begin' THEN
                SELECT number = change.number AND version = change.version AS is_resend
                INTO held FROM idempotency_operations
                WHERE key_id = change.key_id AND number >= change.number ORDER BY number LIMIT 1;
                IF FOUND THEN
                    RETURN NEXT CASE WHEN held.is_resend THEN done ELSE conflict END;
                    CONTINUE;
                END IF;
                IF substr(live, 1, coalesce(change.replaces_size, 0))
                   IS DISTINCT FROM change.replaces THEN
                    RETURN NEXT conflict; CONTINUE;
                END IF;
                IF change.subject IS NOT NULL THEN
                    SELECT holds_subject INTO held FROM idempotency_operations
                    WHERE subject = change.subject;
                    IF held.holds_subject THEN RETURN NEXT subject_taken; CONTINUE; END IF;
                    IF FOUND THEN
                        PERFORM FROM idempotency_operations
                        WHERE subject = change.subject AND NOT holds_subject FOR UPDATE SKIP LOCKED;
                        IF NOT FOUND THEN RETURN NEXT locked; CONTINUE; END IF;
                    END IF;
                END IF;
                began := clock - change.age * interval '1 ms';
            END IF;

            -- Only an insert can find a checkpoint that a handler's transaction is committing.
            IF change.checkpoints_at IS NOT NULL THEN
                WITH inserted AS (
                    INSERT INTO idempotency_checkpoints (key_id, number, position, body)
                    SELECT change.key_id, change.number, change.position + nth - 1,
                           substr(bytes, start, size)
                    FROM unnest(change.checkpoints_at, change.checkpoint_sizes)
                        WITH ORDINALITY AS given (start, size, nth)
                    ON CONFLICT DO NOTHING RETURNING position
                ) SELECT ARRAY(SELECT position FROM inserted) INTO added;
                IF cardinality(added) < cardinality(change.checkpoints_at) THEN
                    DELETE FROM idempotency_checkpoints
                    WHERE key_id = change.key_id AND number = change.number AND position = ANY (added);
                    RETURN NEXT conflict; CONTINUE;
                END IF;
            END IF;

            IF change.verb = 'begin' THEN
                IF change.subject IS NOT NULL THEN
                    UPDATE idempotency_operations SET subject = NULL
                    WHERE subject = change.subject AND NOT holds_subject;
                END IF;
                INSERT INTO idempotency_operations (
                    key_id, number, has_lease, holds_subject, version, began_at, due_at, queue, list,
                    subject, namespace, route, stage, ending, body
                ) VALUES (
                    change.key_id, change.number, change.has_lease, change.holds_subject,
                    change.version, began, clock + change.due_in * interval '1 ms', change.queue,
                    change.list, change.subject, change.namespace, change.route, change.stage,
                    change.ending, change.body
                ) ON CONFLICT DO NOTHING;
                IF NOT FOUND THEN
                    RAISE serialization_failure USING MESSAGE = 'another operation began first';
                END IF;
            ELSE
                UPDATE idempotency_operations
                SET has_lease = change.has_lease, holds_subject = change.holds_subject,
                    version = change.version, due_at = clock + change.due_in * interval '1 ms',
                    queue = change.queue, list = change.list, namespace = change.namespace,
                    route = change.route, stage = change.stage, ending = change.ending,
                    body = change.body
                WHERE key_id = change.key_id AND number = change.number;
                IF change.tags IS NOT NULL THEN
                    DELETE FROM idempotency_tags
                    WHERE key_id = change.key_id AND number = change.number;
                END IF;
            END IF;

            IF cardinality(change.tags) > 0 THEN
                INSERT INTO idempotency_tags (key_id, number, tag, began_at)
                SELECT change.key_id, change.number, unnest(change.tags), began;
            END IF;

            IF change.verb = 'finish' THEN
                DELETE FROM idempotency_checkpoints
                WHERE key_id = change.key_id AND number = change.number AND length(body) > 0;
            END IF;

            IF change.verb <> 'save' THEN
                UPDATE idempotency_records
                SET expires_at = clock + change.lifetime * interval '1 ms', record = change.record
                WHERE id = change.key_id;
                IF NOT FOUND THEN RAISE 'a trigger or a policy dropped the record'; END IF;
            END IF;
            RETURN NEXT done;
        END LOOP;
    END
    $function$;
    created := array_append(created, 'idempotency_change');
END IF;

-- Default privileges may have granted what is new to everyone, or to the roles that a web API takes
-- on for its callers. A role keeps its rights if it can log in, or passes them on to one that can.
FOR object, grantee_name IN
    SELECT DISTINCT kind || name, coalesce(quote_ident(role.rolname), 'PUBLIC')
    FROM (
        SELECT 'TABLE ', name, relowner, relacl
        FROM unnest(created) AS name JOIN pg_class ON oid = to_regclass(name)
        UNION ALL
        SELECT 'FUNCTION ', name, proowner, coalesce(proacl, acldefault('f', proowner))
        FROM unnest(created) AS name JOIN pg_proc ON oid = to_regproc(name)
    ) AS made (kind, name, owner, rights), aclexplode(rights) AS granted
    LEFT JOIN pg_roles AS role ON role.oid = granted.grantee
    WHERE granted.grantee <> owner
      AND (role.oid IS NULL OR role.rolname IN ('anon', 'authenticated') OR NOT EXISTS (
          SELECT FROM pg_roles AS login
          WHERE login.rolcanlogin AND pg_has_role(login.oid, role.oid, 'USAGE')
            AND NOT pg_has_role(login.oid, owner, 'USAGE')
      ))
LOOP
    EXECUTE format('REVOKE ALL ON %s FROM %s', object, grantee_name);
END LOOP;

-- Whoever may use the records may use what is new in the same way, unless that is a public role
-- which may have its rights from default privileges.
FOR object, grantee_name, privilege IN
    SELECT name, coalesce(quote_ident(role.rolname), 'PUBLIC'), privilege_type
    FROM unnest(created) AS name, pg_class,
         aclexplode(coalesce(relacl, acldefault('r', relowner))) AS granted
    LEFT JOIN pg_roles AS role ON role.oid = granted.grantee
    WHERE pg_class.oid = 'idempotency_records'::regclass
      AND privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE')
      AND NOT ((role.oid IS NULL OR role.rolname IN ('anon', 'authenticated')) AND grantee IN (
          SELECT (aclexplode(defaclacl)).grantee FROM pg_default_acl WHERE defaclobjtype = 'r'
      ))
LOOP
    IF object <> 'idempotency_change' THEN
        EXECUTE format('GRANT %s ON %s TO %s', privilege, object, grantee_name);
    ELSIF privilege = 'INSERT' THEN
        EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', object, grantee_name);
    END IF;
END LOOP;

PERFORM set_config('search_path', callers_path, true);

END
$schema$;
