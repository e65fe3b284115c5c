//! The links to one primary, and which of them a command takes.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use redis::Cmd;
use tokio::sync::Notify;

use super::{
    address::{Address, Endpoint},
    batch::{Packing, Reply},
    errors::Failure,
    link::{Link, Replication, Server},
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
    claims: Option<Link>,
    small: Option<Link>,
}

impl Node {
    pub(super) fn new(
        address: Arc<Address>,
        endpoint: Endpoint,
        live_replicas: u16,
        trouble: Arc<Notify>,
    ) -> Self {
        let waits = address.waits_for_replicas();
        let live_replicas = live_replicas.into();
        let (retired, demotions) = Default::default();
        let server =
            Arc::new(Server { address, endpoint, live_replicas, retired, demotions, trouble });
        let link = |replication| Link::new(Arc::clone(&server), replication);
        let for_writes = if waits { Replication::Wait } else { Replication::Ignore };
        Self {
            plain: link(Replication::Ignore),
            renewals: link(for_writes),
            bulk: link(for_writes),
            // Only claims are refused for want of replicas. A running handler's writes still go to
            // the primary, or its lease would end there.
            claims: waits.then(|| link(Replication::WaitOrRefuse)),
            small: waits.then(|| link(for_writes)),
            server,
        }
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        &self.server.endpoint
    }

    /// How many replicas must have a write now.
    pub(super) fn replicas(&self) -> u16 {
        self.server.replicas()
    }

    pub(super) fn set_live_replicas(&self, count: u16) {
        self.server.live_replicas.store(count, Relaxed);
    }

    /// Ends every call to this server at once. It may be frozen, or be taking writes that the new
    /// primary will never see.
    pub(super) fn retire(&self) {
        self.server.retired.cancel();
    }

    pub(super) async fn send(&self, request: &Request<'_>, asking: bool) -> Result<Reply, Failure> {
        let Request { lane, size, command } = *request;
        let packing = match lane {
            _ if asking => Packing::Asking,
            Lane::Merged => Packing::Merged,
            _ => Packing::Alone,
        };
        let small = self.small.as_ref().unwrap_or(&self.plain);
        let link = match lane {
            Lane::Plain => &self.plain,
            Lane::Claim => self.claims.as_ref().unwrap_or(&self.plain),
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
