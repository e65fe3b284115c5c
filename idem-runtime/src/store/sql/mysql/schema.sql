CREATE TABLE IF NOT EXISTS idempotency_records (
    id         BINARY(16)  NOT NULL PRIMARY KEY,
    expires_at DATETIME(6) NOT NULL,
    record     LONGBLOB    NOT NULL,
    INDEX idempotency_records_expires_at (expires_at)
) ENGINE = InnoDB;

-- Times are in UTC. A row with `due_at` and no `queue` is deleted at that time.
CREATE TABLE IF NOT EXISTS idempotency_operations (
    key_id        BINARY(16)  NOT NULL,
    number        INT         NOT NULL,
    namespace     TEXT        NOT NULL,
    route         TEXT        NOT NULL,
    stage         VARCHAR(32) NOT NULL,
    ending        VARCHAR(32),
    began_at      DATETIME(3) NOT NULL,
    due_at        DATETIME(3),
    queue         BIGINT,
    has_lease     BOOLEAN     NOT NULL,
    list          BIGINT,
    subject       BINARY(16),
    holds_subject BOOLEAN     NOT NULL,
    version       BIGINT      NOT NULL,
    body          LONGBLOB    NOT NULL,
    PRIMARY KEY (key_id, number),
    INDEX idempotency_operations_due_at (queue, due_at),
    INDEX idempotency_operations_list (list, began_at, key_id, number),
    UNIQUE INDEX idempotency_operations_subject (subject)
) ENGINE = InnoDB CHARACTER SET utf8mb4;

CREATE TABLE IF NOT EXISTS idempotency_checkpoints (
    key_id   BINARY(16)   NOT NULL,
    number   INT          NOT NULL,
    position INT UNSIGNED NOT NULL,
    body     LONGBLOB     NOT NULL,
    PRIMARY KEY (key_id, number, position)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS idempotency_tags (
    key_id   BINARY(16)  NOT NULL,
    number   INT         NOT NULL,
    tag      BIGINT      NOT NULL,
    began_at DATETIME(3) NOT NULL,
    PRIMARY KEY (key_id, number, tag),
    INDEX idempotency_tags_tag (tag, began_at, key_id, number)
) ENGINE = InnoDB;
