
-- A handler's transaction calls these procedures, whose statements the server plans only once for
-- each session. Anyone may call them, since they have only their caller's rights. All that they set
-- ends with the transaction.
DO $procedures$
DECLARE
    callers_path text := current_setting('search_path');
BEGIN

PERFORM set_config('search_path', relnamespace::regnamespace::text, true)
FROM pg_class WHERE oid = 'idempotency_records'::regclass;

-- Limits silences to the lease, and tries the key's lock if there is a key.
IF to_regproc('idempotency_begin') IS NULL THEN
    CREATE PROCEDURE idempotency_begin(key_lock bigint, lease_ms text, check_ms text)
    LANGUAGE plpgsql AS $$
    DECLARE
        ignored text;
    BEGIN
        IF current_setting('transaction_read_only') = 'on' THEN
            RAISE read_only_sql_transaction
                USING MESSAGE = 'the server is a standby, or is set to be read-only';
        END IF;
        -- An assignment is much cheaper than PERFORM. A server that is blocked in sending a result is
        -- not idle, so that takes the TCP timeout.
        ignored := set_config('idle_in_transaction_session_timeout', lease_ms, true)
            || set_config('tcp_user_timeout', lease_ms, true)
            || set_config('client_connection_check_interval', check_ms, true)
            || set_config('idem.role', current_setting('role'), true)
            || set_config('idem.locked', pg_try_advisory_xact_lock(key_lock)::text, true);
    END
    $$;
    GRANT EXECUTE ON PROCEDURE idempotency_begin TO PUBLIC;
END IF;

-- The next two take their bytes from settings, since a server may log the text of a call.
IF to_regproc('idempotency_write_record') IS NULL THEN
    CREATE PROCEDURE idempotency_write_record(record_id uuid, lifetime_ms bigint, replaces bool)
    LANGUAGE plpgsql SET lock_timeout = '1s' AS $$
    BEGIN
        INSERT INTO idempotency_records AS held (id, record, expires_at)
        VALUES (record_id, decode(current_setting('idem.bytes'), 'hex'),
                clock_timestamp() + lifetime_ms * interval '1 ms')
        ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at, record = excluded.record
        WHERE held.expires_at <= clock_timestamp()
           OR replaces AND starts_with(encode(held.record, 'hex'), current_setting('idem.replaces'));
        IF NOT FOUND THEN
            RAISE 'another copy stored its record first, or a trigger dropped this one'
                USING ERRCODE = 'ID001';
        END IF;
    END
    $$;
    GRANT EXECUTE ON PROCEDURE idempotency_write_record TO PUBLIC;
END IF;

-- A plain insert fails in the same way at every isolation level if the position is taken.
IF to_regproc('idempotency_write_checkpoint') IS NULL THEN
    CREATE PROCEDURE idempotency_write_checkpoint(of_key uuid, of_number bigint, at bigint)
    LANGUAGE plpgsql SET lock_timeout = '1s' AS $$
    BEGIN
        INSERT INTO idempotency_checkpoints (key_id, number, position, body)
        VALUES (of_key, of_number, at, decode(current_setting('idem.bytes'), 'hex'));
        IF NOT FOUND THEN
            RAISE 'a trigger dropped the checkpoint' USING ERRCODE = 'ID001';
        END IF;
    END
    $$;
    GRANT EXECUTE ON PROCEDURE idempotency_write_checkpoint TO PUBLIC;
END IF;

PERFORM set_config('search_path', callers_path, true);

END
$procedures$;
