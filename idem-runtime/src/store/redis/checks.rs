//! Finds at start-up what would otherwise fail on the first request.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use futures_util::future::join_all;
use redis::Value;
use tokio::time::timeout;

use super::{
    RedisStore,
    address::Topology,
    batch::{self, Reply},
    errors::{self, Failure},
    key,
    merge::merge,
    node::{Lane, Node},
    options::RedisOptions,
    scripts::{READ, REMOVE, WRITE},
};
use crate::{
    identity::RecordId,
    store::connect_error::{self, ConnectError},
};

/// The first release in which `SET` takes both `NX` and `GET`.
const OLDEST: u32 = 7;
/// Among several primaries, one that takes longer is left out, so that it does not stop a start.
const PATIENCE: Duration = Duration::from_secs(5);
/// How many ids are drawn at most, in search of one for each primary.
const DRAWS: usize = 100_000;
/// The arguments with which `WRITE` keeps an empty record for ten seconds.
const TRIAL: (&str, &str, &str, u32) = ("either", "", "", 10_000);

/// Why a primary did not pass.
enum Problem {
    Unfit(String),
    /// It is down, and a failover may be about to mend that.
    Absent(String),
}

impl RedisStore {
    /// Checks every primary, since each has its own settings and its own users.
    pub(super) async fn checked(self) -> Result<Self, ConnectError> {
        let draws = std::iter::repeat_with(draw).take(DRAWS);
        let ids = self.router.one_for_each_primary(draws, |id| key(*id));
        let patience = if ids.len() > 1 { PATIENCE } else { Duration::MAX };
        let check = async {
            let checks = ids.iter().map(|id| timeout(patience, self.check_primary(*id)));
            let mut verdict = Err("no primary answered".to_owned());
            for checked in join_all(checks).await.into_iter().flatten() {
                verdict = match checked {
                    Ok(()) => Ok(()),
                    Err(Problem::Unfit(cause)) => return Err(cause),
                    Err(Problem::Absent(cause)) => verdict.or(Err(cause)),
                };
            }
            verdict?;
            self.merges.store(self.may_merge().await, Relaxed);
            Ok(())
        };
        connect_error::in_time("Redis", check).await?;
        Ok(self)
    }

    async fn check_primary(&self, id: RecordId) -> Result<(), Problem> {
        self.check_settings(id).await.map_err(Problem::Unfit)?;
        self.try_a_record(id).await.map_err(explain)?;
        self.check_replicas(id).await.map_err(Problem::Unfit)
    }

    /// Uses `INFO`, which hosted services keep where they take `CONFIG` away. It too may be hidden.
    async fn check_settings(&self, id: RecordId) -> Result<(), String> {
        let address = self.router.address();
        let RedisOptions { replicas, allows_eviction } = address.options;
        let reports = match self.ask(&key(id), redis::cmd("INFO")).await.map(|reply| reply.value) {
            // The cluster client of redis-rs answers for each primary.
            Ok(Value::Map(nodes)) => nodes.into_iter().map(|(_, report)| report).collect(),
            Ok(report) => vec![report],
            Err(refusal) if refusal.code().is_some() => vec![Value::Nil],
            Err(_) => Vec::new(),
        };
        for report in reports {
            let report: String = redis::from_redis_value(report).unwrap_or_default();
            let field = |name| report.lines().find_map(|line| line.strip_prefix(name));
            if let Some(version) = field("redis_version:")
                && let Some(Ok(..OLDEST)) = version.split('.').next().map(str::parse)
            {
                return Err(format!("the server is version {version}; use {OLDEST} or later"));
            }
            if field("redis_mode:").or(field("server_mode:")) == Some("sentinel") {
                return Err("the server is a sentinel; use redis+sentinel://host/service".into());
            }
            if field("cluster_enabled:") == Some("1") && address.topology == Topology::Single {
                if address.lent.is_none() {
                    return Err("the server is part of a cluster; use redis+cluster://".into());
                }
                if replicas != Some(0) {
                    return Err(self.needs_cluster_url());
                }
            }
            if field("slave_read_only:") == Some("0") {
                return Err("the server is a writable replica, which loses its records when it \
                            syncs; connect to the primary"
                    .into());
            }
            let accept = match address.lent {
                None => "allow_eviction=true in the URL's query",
                Some(_) => "`from_connection_with` and `RedisOptions::allow_eviction`",
            };
            let policy = field("maxmemory_policy:");
            if policy.is_none() && !allows_eviction {
                tracing::warn!(
                    "Redis does not show its maxmemory-policy; make sure that it is noeviction, or \
                     records can be evicted and their handlers run again; {accept} silences this"
                );
            }
            if let Some(policy) = policy.filter(|name| *name != "noeviction") {
                // A service that shows a policy and hides its limit still has one.
                if field("maxmemory:") != Some("0") && !allows_eviction {
                    return Err(format!(
                        "the server's maxmemory-policy is {policy}, so it can evict a record, and \
                         that handler would run again; set maxmemory-policy to noeviction, or \
                         accept the risk with {accept}"
                    ));
                }
                tracing::warn!(
                    policy,
                    "at its maxmemory, Redis evicts idempotency records, and their handlers can \
                     then run again; set maxmemory-policy to noeviction"
                );
            }
        }
        Ok(())
    }

    /// Too few replicas are no reason to stop, since the store can still replay.
    async fn check_replicas(&self, id: RecordId) -> Result<(), String> {
        let address = self.router.address();
        if address.options.replicas == Some(0) {
            return Ok(());
        }
        // A cluster's client whose user may not run `INFO` has got this far.
        if address.lent.is_some() && matches!(self.layout().await, Ok((_, true))) {
            return Err(self.needs_cluster_url());
        }
        let accept = address.replicas_setting("0");
        if let Ok(false) = self.router.knows_replicas().await {
            return Err(format!(
                "the server does not show its replicas, so a failover could lose records; allow INFO \
                 or ROLE, give their number with {}, or accept the loss with {accept}",
                address.replicas_setting("N")
            ));
        }
        let wanted = self.router.of_primary(&key(id), Node::replicas);
        let wait = batch::wait_for(wanted, self.router.of_primary(&key(id), Node::longest_wait));
        match self.ask(&key(id), wait).await.map(|reply| reply.value) {
            Ok(Value::Int(found)) if found < wanted.into() => tracing::warn!(
                wanted,
                found,
                "a Redis primary has too few replicas; its new keys get 503 until it has more"
            ),
            Err(refusal) if refusal.code().is_some() => {
                return Err(format!(
                    "keeping records through a failover needs the WAIT command; allow it, or accept \
                     their loss with {accept} ({refusal})"
                ));
            }
            _ => {}
        }
        Ok(())
    }

    fn needs_cluster_url(&self) -> String {
        format!(
            "writes cannot wait for replicas through a cluster's client, so a failover could lose \
             records; connect with redis+cluster://, or accept the loss with {}",
            self.router.address().replicas_setting("0")
        )
    }

    /// Whether one script can write to several keys. A proxy in front of shards may refuse that, or
    /// run it on the shard of the first key, so each key is then looked for on its own.
    async fn may_merge(&self) -> bool {
        if self.router.is_cluster() || self.router.address().lent.is_some() {
            return false;
        }
        let keys: [_; 32] = std::array::from_fn(|_| key(draw()));
        let call = |key| redis::cmd("EVAL").arg((&WRITE.source, 1, key, TRIAL)).take();
        let Some(merged) = merge(keys.iter().map(call).collect()) else { return false };
        if self.ask(&keys[0], merged).await.is_err() {
            return false;
        }
        let removals =
            keys.map(|key| async move { self.run(&REMOVE, &[&key], Lane::Plain, 0, "").await });
        let removed = join_all(removals).await;
        removed.iter().all(|reply| matches!(reply, Ok(Reply { value: Value::Int(1), .. })))
    }

    /// Runs every command that the store needs, on a key of its own.
    async fn try_a_record(&self, id: RecordId) -> Result<(), Failure> {
        let key = key(id);
        self.run(&WRITE, &[&key], Lane::Small, 0, TRIAL).await?;
        self.ask(&key, redis::cmd("SET").arg((&key, "", "NX", "GET", "PX", 10_000)).take()).await?;
        self.run(&READ, &[&key], Lane::Plain, 0, None::<u8>).await?;
        self.run(&REMOVE, &[&key], Lane::Plain, 0, "").await.map(drop)
    }
}

/// An error reply may quote the key, and redis-rs drops a connection whose error is not UTF-8.
fn draw() -> RecordId {
    RecordId::from_bytes(std::array::from_fn(|_| rand::random_range(b'a'..=b'z')))
}

fn explain(failure: Failure) -> Problem {
    let text = failure.to_string();
    if let Failure::NotSent(error) = &failure
        && error.code() != Some("NOAUTH")
    {
        let is_down = errors::is_link_failure(error);
        return if is_down { Problem::Absent(text) } else { Problem::Unfit(text) };
    }
    let says = |words| text.to_ascii_lowercase().contains(words);
    let advice = match failure.code() {
        None | Some("CLUSTERDOWN" | "LOADING") => {
            return Problem::Absent(format!("a trial record could not be kept ({text})"));
        }
        Some("NOAUTH") => "the server needs a password, as in redis://:password@host",
        Some("READONLY" | "MASTERDOWN") => "the server is a read-only replica",
        Some("NOREPLICAS") => "the server has fewer replicas than its min-replicas-to-write",
        Some("MOVED") => "the server is part of a cluster; use redis+cluster://",
        Some("ERR") if says("compiling script") || says("shebang") => {
            "the server does not know scripts that start with #!lua; use Redis 7 or later, or Valkey"
        }
        Some("ERR") if says("unknown command") && says("eval") || says("scripting") => {
            "the server has scripting turned off, and the store needs EVAL and EVALSHA"
        }
        Some("NOPERM" | "ERR") => {
            "the user needs GET, SET, DEL, PTTL, EVAL and EVALSHA on idempotency:*, on Redis 7 or \
             later"
        }
        _ => "a trial record could not be kept",
    };
    Problem::Unfit(format!("{advice} ({text})"))
}
