//! Learns which replicas of a cluster's primary could take over.
//!
//! The cluster lists a replica for as long as it answers pings, even if it cannot sync. Only the
//! replica knows how old its data is, and it decides by that whether to stand for election.

use std::{collections::HashMap, time::Duration};

use futures_util::future::join_all;
use redis::{InfoDict, RedisResult, aio::ConnectionLike};

use super::{
    address::{Address, Endpoint},
    batch,
    cluster::Listed,
    dial,
    replicas::{Replica, Standing},
};

/// What Redis ships with. They stand in where a replica hides its settings.
const NODE_TIMEOUT_MILLIS: u64 = 15_000;
const VALIDITY_FACTOR: u64 = 10;
const PING_PERIOD_SECONDS: u64 = 10;

/// The replicas as the cluster lists them, before anything else is known.
pub(super) fn presumed(listed: &[Listed]) -> Vec<Replica> {
    let replica = |listed: &Listed| Replica {
        server: listed.id.clone(),
        is_eligible: true,
        standing: Standing::Following,
    };
    listed.iter().map(replica).collect()
}

/// Asks the primary how many replicas confirm, and if some do not, asks each for the reason.
pub(super) async fn examine(
    address: &Address,
    primary: &Endpoint,
    listed: &[Listed],
) -> RedisResult<Vec<Replica>> {
    let mut replicas = presumed(listed);
    let wait = batch::wait_for(u16::try_from(listed.len()).unwrap_or(u16::MAX), batch::BRIEF_WAIT);
    let confirming: usize = dial::promptly(async {
        wait.query_async(&mut dial::open(address, primary, &address.login, 0).await?).await
    })
    .await?;
    if confirming >= listed.len() {
        return Ok(replicas);
    }
    let reports = join_all(listed.iter().map(|replica| report(address, replica))).await;
    let explained = reports.iter().flatten().filter(|(_, it)| !matches!(it, Standing::Following));
    let mut unexplained = (listed.len() - confirming).saturating_sub(explained.count());
    for (replica, report) in replicas.iter_mut().zip(reports) {
        match report {
            Some(report) => (replica.is_eligible, replica.standing) = report,
            // It may have the wrong password for its clients too.
            None if unexplained > 0 => {
                unexplained -= 1;
                replica.standing =
                    Standing::CutOff { age: None, limit: Settings::default().limit() };
            }
            None => {}
        }
    }
    Ok(replicas)
}

/// Whether a replica is eligible, and how it stands, if it will say.
async fn report(address: &Address, replica: &Listed) -> Option<(bool, Standing)> {
    let endpoint = replica.endpoint.as_ref()?;
    let mut questions = redis::pipe();
    questions.cmd("INFO").arg("replication");
    questions.cmd("CONFIG").arg(("GET", "cluster-*", "repl-ping-replica-period"));
    let replies = dial::promptly(async {
        let mut connection = dial::open(address, endpoint, &address.login, 0).await?;
        connection.req_packed_commands(&questions, 0, 2).await
    });
    let [link, settings] = replies.await.ok()?.try_into().ok()?;
    let link: InfoDict = redis::from_redis_value(link).ok()?;
    let settings = Settings(redis::from_redis_value(settings).unwrap_or_default());
    let cut_off = |age| Standing::CutOff { age, limit: settings.limit() };
    let standing = match link.get::<i64>("master_link_down_since_seconds").map(u64::try_from) {
        // It has been promoted, and the wait for it stops writes to the old primary.
        _ if link.get::<String>("role")? != "slave" => cut_off(None),
        None => Standing::Following,
        Some(Ok(seconds)) => cut_off(Some(Duration::from_secs(seconds))),
        // It has never had a link, which only a factor of zero forgives.
        Some(Err(_)) if settings.factor() == Some(0) => cut_off(None),
        Some(Err(_)) => Standing::Out,
    };
    Some((settings.0.get("cluster-replica-no-failover").is_none_or(|it| it != "yes"), standing))
}

#[derive(Default)]
struct Settings(HashMap<String, String>);

impl Settings {
    fn number(&self, name: &str) -> Option<u64> {
        self.0.get(name)?.parse().ok()
    }

    fn factor(&self) -> Option<u64> {
        self.number("cluster-replica-validity-factor")
    }

    /// How long after losing its link a replica still stands for election. A factor of zero means
    /// for ever, and new keys cannot be refused for that long.
    fn limit(&self) -> Duration {
        let factor = self.factor().filter(|factor| *factor > 0).unwrap_or(VALIDITY_FACTOR);
        let timeout = self.number("cluster-node-timeout").unwrap_or(NODE_TIMEOUT_MILLIS);
        let pings = self.number("repl-ping-replica-period").unwrap_or(PING_PERIOD_SECONDS);
        Duration::from_millis(timeout.saturating_mul(factor.saturating_add(1)))
            .saturating_add(Duration::from_secs(pings))
    }
}
