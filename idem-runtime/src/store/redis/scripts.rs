//! The Lua scripts. In a cluster, the keys of each call are in one slot.
//!
//! A server reads a script's flags before it runs it. Without `no-writes`, a replica refuses the
//! script whatever it would have done. Without that or `allow-oom`, so does a full server.

use std::sync::LazyLock;

use redis::Script;

use crate::store::Condition;

pub(super) struct Lua {
    pub(super) source: String,
    pub(super) hash: String,
}

impl Lua {
    pub(super) fn new(flags: &str, body: &str) -> Self {
        let source = format!("#!lua flags={flags}\n{body}");
        Self { hash: Script::new(&source).get_hash().to_owned(), source }
    }
}

/// Takes a [`condition`], a record and a lifetime for each key. Replies with nil if it wrote, with
/// the record that is in the way, or with 0 if one is missing. For several keys the reply is a list,
/// in which one key's error does not stop the others.
const WRITE_BODY: &str = "
    local keys, arguments, call, replies = KEYS, ARGV, redis.pcall, {}
    for i = 1, #keys do
        local kind, prefix = arguments[4 * i - 3], arguments[4 * i - 2]
        local reply = call('GET', keys[i])
        if not reply and kind == 'prefix' then
            reply = 0
        elseif not reply or kind ~= 'absent' and not reply.err and reply:sub(1, #prefix) == prefix then
            reply = call('SET', keys[i], arguments[4 * i - 1], 'PX', arguments[4 * i])
            reply = reply.err and reply or false
        end
        replies[i] = reply
    end
    if #keys == 1 then return replies[1] end
    return replies";

pub(super) static WRITE: LazyLock<Lua> = LazyLock::new(|| Lua::new("allow-oom", WRITE_BODY));
pub(super) static WRITE_IF_ROOM: LazyLock<Lua> = LazyLock::new(|| Lua::new("", WRITE_BODY));

/// The two arguments that tell [`WRITE`] a condition.
pub(super) fn condition(condition: Condition<'_>) -> (&'static str, &[u8]) {
    match condition {
        Condition::Absent => ("absent", b""),
        Condition::Prefix(prefix) => ("prefix", prefix),
        Condition::AbsentOrPrefix(prefix) => ("either", prefix),
    }
}

const READ_BODY: &str = "
    local held = redis.call('GET', KEYS[1])
    return held and {held, redis.call('PTTL', KEYS[1])}";

pub(super) static READ: LazyLock<Lua> = LazyLock::new(|| Lua::new("no-writes", READ_BODY));
pub(super) static READ_PRIMARY: LazyLock<Lua> = LazyLock::new(|| Lua::new("allow-oom", READ_BODY));

pub(super) static REMOVE: LazyLock<Lua> = LazyLock::new(|| {
    Lua::new(
        "allow-oom",
        "local held = redis.call('GET', KEYS[1])
        if held and held:sub(1, #ARGV[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end
        return 0",
    )
});

/// Writes a record over itself. `WAIT` counts only its own connection's writes, so this is how a
/// resent write gets the earlier send confirmed.
pub(super) static REWRITE: LazyLock<Lua> = LazyLock::new(|| {
    Lua::new(
        "allow-oom",
        "if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
        redis.call('SET', KEYS[1], ARGV[1], 'KEEPTTL')
        return 1",
    )
});

/// Takes a list's hash, and then a field and an entry. As a script, it runs on a full server too.
pub(super) static PUT_ENTRY: LazyLock<Lua> =
    LazyLock::new(|| Lua::new("allow-oom", "return redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])"));

/// Takes a list's hash and its sorted set, and then a field and a member.
pub(super) static DELETE_ENTRY: LazyLock<Lua> = LazyLock::new(|| {
    Lua::new(
        "allow-oom",
        "redis.call('ZREM', KEYS[2], ARGV[2])
        return redis.call('HDEL', KEYS[1], ARGV[1])",
    )
});

/// `SCAN` has no key by which a cluster could route it, and this script has.
pub(super) static SCAN_AT_KEY: LazyLock<Lua> =
    LazyLock::new(|| Lua::new("no-writes", "return redis.call('SCAN', unpack(ARGV))"));

/// Takes 1 in a cluster. Replies with the ids of this run of the server and of its replication
/// history, unless it hides them, and with its own line of `CLUSTER NODES`. Only a primary runs it.
pub(super) static DESCRIBE: LazyLock<Lua> = LazyLock::new(|| {
    Lua::new(
        "allow-oom",
        r"local function id(section, pattern)
            local report = redis.pcall('INFO', section)
            return type(report) == 'string' and report:match(pattern) or ''
        end
        local nodes = ARGV[1] == '1' and redis.call('CLUSTER', 'NODES') or ''
        return {
            id('server', 'run_id:(%w+)') .. id('replication', 'master_replid:(%w+)'),
            nodes:match('%x+ %S+ myself[^\n]*') or ''}",
    )
});
