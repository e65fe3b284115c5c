//! Sentinel and Cluster, with a replica for each primary.

use std::ops::Range;

use super::Redis;
use crate::{eventually, free_port};

/// A cluster lists a replica only once something has reached it, which the pings see to.
const REPLICATION: &str = "repl-diskless-sync-delay 0\nrepl-ping-replica-period 1\n";
/// The slots that a migration moves between the first two shards.
const MOVING: Range<u16> = 0..1000;

/// How a primary comes to be replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failover {
    /// An operator asks for it.
    Planned,
    /// An operator asks for it, and a cluster does not first pause the primary.
    Forced,
    /// The primary is killed.
    Kill,
    /// The primary is stopped, and its connections stay open.
    Freeze,
}

/// A primary and its replica.
pub struct Shard {
    /// The server that takes writes.
    pub primary: Redis,
    /// After a failover, this is the server that was replaced.
    pub replica: Redis,
}

/// Redis servers that fail over by themselves.
pub struct Deployment {
    /// One under Sentinel, and three in a cluster.
    pub shards: Vec<Shard>,
    /// Three, or none in a cluster. They call their service `shop`.
    pub sentinels: Vec<Redis>,
    /// The shard that has the moving slots.
    holder: usize,
}

impl Deployment {
    /// One shard under three sentinels.
    pub async fn sentinel() -> Self {
        let primary = Redis::configured(REPLICATION).await;
        let follow = format!("{REPLICATION}replicaof 127.0.0.1 {}", primary.port);
        let replica = Redis::configured(&follow).await;
        replica.until_it_says("INFO replication", "master_link_status:up").await;
        let mut sentinels = Vec::new();
        for _ in 0..3 {
            sentinels.push(Redis::sentinel_of(primary.port).await);
        }
        for sentinel in &sentinels {
            sentinel.until_it_says("INFO sentinel", "slaves=1,sentinels=3").await;
        }
        Self::settled(vec![Shard { primary, replica }], sentinels).await
    }

    /// A cluster of three shards.
    pub async fn cluster() -> Self {
        let mut nodes: Vec<Redis> = Vec::new();
        for epoch in 1..=6 {
            let (node, bus) = cluster_node().await;
            let () = node.run(&format!("CLUSTER SET-CONFIG-EPOCH {epoch}")).await.unwrap();
            for known in &nodes {
                let meet = format!("CLUSTER MEET 127.0.0.1 {} {bus}", node.port);
                let () = known.run(&meet).await.unwrap();
            }
            nodes.push(node);
        }
        let mut shards = Vec::new();
        for slots in ["0 5460", "5461 10922", "10923 16383"] {
            let (primary, replica) = (nodes.remove(0), nodes.remove(0));
            let () = primary.run(&format!("CLUSTER ADDSLOTSRANGE {slots}")).await.unwrap();
            let follow = format!("CLUSTER REPLICATE {}", id_of(&primary).await);
            eventually("the nodes have met", async || replica.run::<()>(&follow).await.ok()).await;
            shards.push(Shard { primary, replica });
        }
        Self::settled(shards, Vec::new()).await
    }

    async fn settled(shards: Vec<Shard>, sentinels: Vec<Redis>) -> Self {
        let mut deployment = Self { shards, sentinels, holder: 0 };
        deployment.repair().await;
        deployment
    }

    /// Gives the first shard another replica, which is the second choice in a planned failover.
    pub async fn second_replica(&self) -> Redis {
        let primary = &self.shards[0].primary;
        let replica = if self.sentinels.is_empty() {
            let (node, bus) = cluster_node().await;
            let meet = format!("CLUSTER MEET 127.0.0.1 {} {bus}", node.port);
            for known in self.servers() {
                let () = known.run(&meet).await.unwrap();
            }
            let follow = format!("CLUSTER REPLICATE {}", id_of(primary).await);
            eventually("the nodes have met", async || node.run::<()>(&follow).await.ok()).await;
            for known in self.servers() {
                let listed = async || is_in_slots(known, &node).await.then_some(());
                eventually("the cluster lists the replica", listed).await;
            }
            node
        } else {
            let follow = format!("replicaof 127.0.0.1 {}\nreplica-priority 200", primary.port);
            Redis::configured(&format!("{REPLICATION}{follow}")).await
        };
        replica.until_it_says("INFO replication", "master_link_status:up").await;
        for sentinel in &self.sentinels {
            sentinel.until_it_says("SENTINEL REPLICAS shop", "slave-priority 200").await;
        }
        replica
    }

    /// Whether a sentinel, or a node of the cluster, takes `replica` for down.
    pub async fn has_written_off(&self, replica: &Redis) -> bool {
        let mut is_down = false;
        for sentinel in &self.sentinels {
            is_down |= sentinel.says("SENTINEL REPLICAS shop", "s_down").await;
        }
        if self.sentinels.is_empty() {
            for node in self.servers().filter(|node| node.port != replica.port) {
                is_down |= !is_in_slots(node, replica).await;
            }
        }
        is_down
    }

    /// Its URL, whose first host is down.
    pub fn url(&self) -> String {
        let hosts = |servers: Vec<&Redis>| {
            let ports = [free_port()].into_iter().chain(servers.iter().map(|server| server.port));
            ports.map(|port| format!("127.0.0.1:{port}")).collect::<Vec<_>>().join(",")
        };
        match &*self.sentinels {
            [] => format!("redis+cluster://{}", hosts(self.servers().step_by(2).collect())),
            sentinels => format!("redis+sentinel://{}/shop", hosts(sentinels.iter().collect())),
        }
    }

    /// Every primary and replica.
    pub fn servers(&self) -> impl Iterator<Item = &Redis> {
        self.shards.iter().flat_map(|shard| [&shard.primary, &shard.replica])
    }

    /// Has the replica of a shard promoted, and waits until all agree on that. A primary that was
    /// killed or frozen stays so until [`repair`](Self::repair).
    pub async fn fail_over(&mut self, shard: usize, how: Failover) {
        self.repair().await;
        let Shard { primary, replica } = &mut self.shards[shard];
        match how {
            Failover::Planned | Failover::Forced => {}
            Failover::Kill => primary.kill(),
            Failover::Freeze => primary.process().freeze(),
        }
        let promoted = async || {
            if replica.says("INFO replication", "role:master").await {
                return Some(());
            }
            // Both kinds give up after some seconds, and ignore or refuse a second request.
            let _ = match (how, self.sentinels.first()) {
                (Failover::Planned | Failover::Forced, Some(one)) => {
                    one.run("SENTINEL FAILOVER shop").await
                }
                (Failover::Planned, None) => replica.run("CLUSTER FAILOVER").await,
                (Failover::Forced, None) => replica.run("CLUSTER FAILOVER FORCE").await,
                _ => Ok(()),
            };
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            None
        };
        eventually("the replica is promoted", promoted).await;
        std::mem::swap(primary, replica);
        eventually("all know the new primary", async || self.is_agreed().await.then_some(())).await;
    }

    /// Brings back every server, and waits until each shard could fail over without a loss.
    pub async fn repair(&mut self) {
        for Shard { replica, .. } in &mut self.shards {
            match &replica.process {
                Some(process) => process.thaw(),
                None => replica.restart().await,
            }
        }
        let settled = async || {
            for Shard { primary, replica } in &mut self.shards {
                // On a starved machine, a shard may have failed over unasked.
                if primary.says("INFO replication", "role:slave").await {
                    std::mem::swap(primary, replica);
                }
                let written = offset(primary, "master_repl_offset:").await?;
                tokio::time::sleep(std::time::Duration::from_millis(10)).await;
                let is_following = primary.says("INFO replication", "state=online").await
                    && replica.says("INFO replication", "master_link_status:up").await
                    && offset(replica, "slave_repl_offset:").await? >= written;
                is_following.then_some(())?;
            }
            (self.is_agreed().await && self.replicas_are_known().await).then_some(())
        };
        eventually("every replica follows its primary", settled).await;
    }

    /// Whether every sentinel, or every primary of the cluster, names the same primaries as we do.
    async fn is_agreed(&self) -> bool {
        let mut agreed = true;
        for Shard { primary, .. } in &self.shards {
            for sentinel in &self.sentinels {
                let port = primary.port.to_string();
                agreed &= sentinel.says("SENTINEL GET-MASTER-ADDR-BY-NAME shop", &port).await;
            }
            if self.sentinels.is_empty() {
                agreed &= primary.says("CLUSTER INFO", "cluster_state:ok").await;
                for other in &self.shards {
                    agreed &= is_listed(primary, &other.primary, "master").await;
                }
            }
        }
        agreed
    }

    async fn replicas_are_known(&self) -> bool {
        let mut known = true;
        for sentinel in &self.sentinels {
            known &= sentinel.says("SENTINEL MASTER shop", "flags master ").await
                && sentinel.says("SENTINEL REPLICAS shop", "flags slave ").await
                && sentinel.says("SENTINEL REPLICAS shop", "master-link-status ok").await;
        }
        if self.sentinels.is_empty() {
            for Shard { replica, .. } in &self.shards {
                for voter in &self.shards {
                    known &= is_listed(&voter.primary, replica, "slave").await
                        && is_in_slots(&voter.primary, replica).await;
                }
            }
        }
        known
    }

    /// Moves a thousand slots from the first shard to the second, or back. `midway` runs while they
    /// are marked and no key has moved. Returns how many keys were moved.
    pub async fn migrate_slots(&mut self, midway: impl Future) -> usize {
        let [from, to] = [self.holder, 1 - self.holder].map(|shard| &self.shards[shard].primary);
        set_slots(to, "IMPORTING", from).await;
        set_slots(from, "MIGRATING", to).await;
        midway.await;
        let (mut source, mut moved) = (from.connection().await.unwrap(), 0);
        for slot in MOVING {
            let list = redis::cmd("CLUSTER").arg("GETKEYSINSLOT").arg(slot).arg(100_000).take();
            let keys: Vec<Vec<u8>> = list.query_async(&mut source).await.unwrap();
            if !keys.is_empty() {
                let mut migrate = redis::cmd("MIGRATE");
                migrate.arg(("127.0.0.1", to.port, "", 0, 60_000, "KEYS")).arg(&keys);
                migrate.exec_async(&mut source).await.unwrap();
                moved += keys.len();
            }
        }
        for node in [to, from, &self.shards[2].primary] {
            set_slots(node, "NODE", to).await;
        }
        self.holder = 1 - self.holder;
        moved
    }
}

/// A server that can join a cluster, and the port of its bus.
async fn cluster_node() -> (Redis, u16) {
    let bus = free_port();
    let config = format!(
        "{REPLICATION}cluster-enabled yes\ncluster-port {bus}\ncluster-node-timeout 2000\n\
         cluster-replica-validity-factor 0\ncluster-allow-replica-migration no"
    );
    (Redis::configured(&config).await, bus)
}

/// Whether `node` names `server` to its clients.
async fn is_in_slots(node: &Redis, server: &Redis) -> bool {
    node.says("CLUSTER SLOTS", &format!(" {} ", server.port)).await
}

async fn id_of(node: &Redis) -> String {
    node.run("CLUSTER MYID").await.unwrap()
}

async fn set_slots(node: &Redis, state: &str, other: &Redis) {
    let (mut connection, id) = (node.connection().await.unwrap(), id_of(other).await);
    // Valkey waits for its replica after each of these, and in a pipeline that takes seconds.
    for slot in MOVING {
        let set = redis::cmd("CLUSTER").arg(("SETSLOT", slot, state, &id)).take();
        set.exec_async(&mut connection).await.unwrap();
    }
}

/// Whether `node` takes `other` for a healthy server in this role.
async fn is_listed(node: &Redis, other: &Redis, role: &str) -> bool {
    let nodes: String = node.run("CLUSTER NODES").await.unwrap_or_default();
    let line = nodes.lines().find(|line| line.contains(&format!(":{}@", other.port)));
    let flags = line.and_then(|line| line.split(' ').nth(2));
    flags.is_some_and(|flags| flags.trim_start_matches("myself,") == role)
}

async fn offset(server: &Redis, field: &str) -> Option<u64> {
    let report: String = server.run("INFO replication").await.ok()?;
    report.lines().find_map(|line| line.strip_prefix(field))?.parse().ok()
}
