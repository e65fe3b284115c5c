CREATE TABLE IF NOT EXISTS idempotency_records (
    id         BLOB    NOT NULL PRIMARY KEY,
    expires_at INTEGER NOT NULL,
    record     BLOB    NOT NULL
);

CREATE INDEX IF NOT EXISTS idempotency_records_expires_at ON idempotency_records (expires_at);

-- Times are in milliseconds since 1970. A row with `due_at` and no `queue` is deleted at that time.
CREATE TABLE IF NOT EXISTS idempotency_operations (
    key_id        BLOB    NOT NULL,
    number        INTEGER NOT NULL,
    namespace     TEXT    NOT NULL,
    route         TEXT    NOT NULL,
    stage         TEXT    NOT NULL,
    ending        TEXT,
    began_at      INTEGER NOT NULL,
    due_at        INTEGER,
    queue         INTEGER,
    has_lease     INTEGER NOT NULL,
    list          INTEGER,
    subject       BLOB,
    holds_subject INTEGER NOT NULL,
    version       INTEGER NOT NULL,
    body          BLOB    NOT NULL,
    PRIMARY KEY (key_id, number)
);

CREATE INDEX IF NOT EXISTS idempotency_operations_due_at ON idempotency_operations (queue, due_at);

CREATE INDEX IF NOT EXISTS idempotency_operations_list
    ON idempotency_operations (list, began_at, key_id, number) WHERE list IS NOT NULL;

CREATE UNIQUE INDEX IF NOT EXISTS idempotency_operations_subject
    ON idempotency_operations (subject) WHERE subject IS NOT NULL;

CREATE TABLE IF NOT EXISTS idempotency_checkpoints (
    key_id   BLOB    NOT NULL,
    number   INTEGER NOT NULL,
    position INTEGER NOT NULL,
    body     BLOB    NOT NULL,
    PRIMARY KEY (key_id, number, position)
);

CREATE TABLE IF NOT EXISTS idempotency_tags (
    key_id   BLOB    NOT NULL,
    number   INTEGER NOT NULL,
    tag      INTEGER NOT NULL,
    began_at INTEGER NOT NULL,
    PRIMARY KEY (key_id, number, tag)
) WITHOUT ROWID;

CREATE INDEX IF NOT EXISTS idempotency_tags_tag ON idempotency_tags (tag, began_at, key_id, number);
