//! The links to one primary, and which of them a command takes.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use redis::Cmd;
use tokio::sync::Notify;

use super::{
    address::{Address, Endpoint},
    batch::{Packing, Reply},
    errors::Failure,
    link::{Link, Replication, Server},
    replicas::{Replica, Roster, Standing},
};

/// What a command is for, which decides what it may have to wait behind.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lane {
    /// A read, which never waits for replicas.
    Plain,
    /// The first write of a key.
    Claim,
    Renewal,
    /// Any other small write, or a removal.
    Small,
    /// The same, by a call of `WRITE` that may share its script with others.
    Merged,
    /// A write of a large record.
    Bulk,
}

pub(super) struct Request<'a> {
    pub(super) lane: Lane,
    /// About how many bytes the command has.
    pub(super) size: usize,
    pub(super) command: &'a (dyn Fn() -> Cmd + Sync),
}

pub(super) struct Node {
    server: Arc<Server>,
    plain: Link,
    renewals: Link,
    bulk: Link,
    /// `WAIT` blocks its connection, so with replicas these two lanes leave the plain link.
    claims: Link,
    small: Link,
    roster: Mutex<Roster>,
}

impl Node {
    pub(super) fn new(
        address: Arc<Address>,
        endpoint: Endpoint,
        replicas: u16,
        trouble: Arc<Notify>,
    ) -> Self {
        let (retired, demotions) = Default::default();
        let server = Arc::new(Server {
            address,
            endpoint,
            counted_replicas: replicas.into(),
            // No replica has confirmed anything yet.
            is_short: true.into(),
            retired,
            demotions,
            trouble,
        });
        let link = |replication| Link::new(Arc::clone(&server), replication);
        Self {
            plain: link(Replication::Ignore),
            renewals: link(Replication::Wait),
            bulk: link(Replication::Wait),
            // Only claims are refused for want of replicas. A running handler's writes still go to
            // the primary, or its lease would end there.
            claims: link(Replication::WaitOrRefuse),
            small: link(Replication::Wait),
            roster: Mutex::default(),
            server,
        }
    }

    pub(super) fn address(&self) -> &Address {
        &self.server.address
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        &self.server.endpoint
    }

    /// How many replicas must have a write now.
    pub(super) fn replicas(&self) -> u16 {
        self.server.replicas()
    }

    pub(super) fn longest_wait(&self) -> Duration {
        self.server.longest_wait()
    }

    pub(super) fn set_replicas(&self, count: u16) {
        let before = self.server.counted_replicas.swap(count, Relaxed);
        if count < before && self.address().options.replicas.is_none() {
            let (host, port) = self.endpoint();
            tracing::warn!(
                host,
                port,
                replicas = count,
                "Redis writes now wait for fewer replicas"
            );
        }
    }

    /// Counts the replicas. While one is not sound, the node [is in doubt](Self::take_doubt).
    pub(super) fn count_replicas(&self, replicas: &[Replica]) {
        self.set_replicas(self.roster.lock().count(replicas));
        let is_sound = |it: &Replica| it.is_eligible && matches!(it.standing, Standing::Following);
        if !replicas.iter().all(is_sound) {
            self.doubt();
        }
    }

    pub(super) fn doubt(&self) {
        self.server.is_short.store(true, Relaxed);
    }

    /// Whether a replica has been seen to be missing since the last call.
    pub(super) fn take_doubt(&self) -> bool {
        self.server.is_short.swap(false, Relaxed)
    }

    /// Makes every link connect again, once it has the replies that it waits for.
    pub(super) fn reconnect(&self) {
        self.server.demotions.fetch_add(1, Relaxed);
    }

    /// How many connections have served its reads so far.
    pub(super) fn connections(&self) -> usize {
        self.plain.connections()
    }

    /// Ends every call to this server at once. It may be frozen, or be taking writes that the new
    /// primary will never see.
    pub(super) fn retire(&self) {
        self.server.retired.cancel();
    }

    pub(super) async fn send(&self, request: &Request<'_>, asking: bool) -> Result<Reply, Failure> {
        let Request { lane, size, command } = *request;
        let waits = lane != Lane::Plain && self.replicas() > 0;
        if !waits && let Some(lent) = &self.address().lent {
            return Ok(Reply { value: lent.command(command()).await?, confirmed: true });
        }
        let packing = match lane {
            _ if asking => Packing::Asking,
            Lane::Merged => Packing::Merged,
            _ => Packing::Alone,
        };
        let small = if waits { &self.small } else { &self.plain };
        let link = match lane {
            Lane::Claim if waits => &self.claims,
            Lane::Plain | Lane::Claim => &self.plain,
            Lane::Renewal => &self.renewals,
            Lane::Small | Lane::Merged => small,
            Lane::Bulk => &self.bulk,
        };
        match link.send(size, packing, command).await {
            // A server that has a new password, or is at `maxclients`, still serves the connections
            // that it has. It grants claims there, so their leases must be renewed there too.
            Err(Failure::NotSent(_)) if matches!(lane, Lane::Renewal | Lane::Bulk) => {
                small.send(size, packing, command).await
            }
            reply => reply,
        }
    }
}
