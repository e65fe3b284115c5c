//! Sends each command to the primary of its key, and keeps track of which server that is.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::RwLock;
use redis::{RedisResult, Value, cluster_routing::Slot};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{
    address::{Address, Endpoint, Topology},
    batch::Reply,
    census::Census,
    cluster::{self, Layout},
    errors::Failure,
    node::{Lane, Node, Request},
    sentinel::{self, Primary},
    shard,
};
use crate::background::Singleton;

const MOST_REDIRECTS: usize = 5;
const SENTINEL_POLL: Duration = Duration::from_millis(250);
const CLUSTER_POLL: Duration = Duration::from_secs(1);
/// Trouble on a link brings the next poll forward, but no closer to the last one than this.
const SHORTEST_POLL: Duration = Duration::from_millis(100);

pub(super) enum Router {
    /// One server, at the address in the URL or behind the app's connection. It has no census if
    /// the app has given the number of replicas.
    Fixed { node: Box<Node>, census: Option<Box<Census>> },
    /// The servers that the sentinels or the cluster name.
    Discovered { directory: Arc<Directory>, watcher: Singleton },
}

pub(super) struct Directory {
    address: Arc<Address>,
    trouble: Arc<Notify>,
    routes: RwLock<Routes>,
}

#[derive(Default)]
struct Routes {
    view: Option<View>,
    /// The primaries of the view, and the targets of redirects since the last poll.
    nodes: HashMap<Endpoint, Arc<Node>>,
    slots: HashMap<Slot, Arc<Node>>,
}

/// What the last successful poll found.
#[derive(Clone, PartialEq)]
enum View {
    Sentinel(Primary),
    Cluster(Layout),
}

impl View {
    fn is_primary(&self, endpoint: &Endpoint) -> bool {
        match self {
            Self::Sentinel(primary) => primary.endpoint == *endpoint,
            Self::Cluster(layout) => layout.is_primary(endpoint),
        }
    }
}

/// The connections that polls use. They belong to one runtime, so each watcher has its own.
#[derive(Default)]
struct Sources {
    sentinels: sentinel::Sentinels,
    cluster: cluster::Source,
}

impl Router {
    pub(super) async fn connect(address: Address) -> RedisResult<Self> {
        let (address, trouble) = (Arc::new(address), Arc::default());
        if address.topology == Topology::Single {
            let endpoint = address.nodes[0].clone();
            let census = address.options.replicas.is_none().then(Box::default);
            let node = Box::new(Node::new(address, endpoint, 0, trouble));
            return Ok(Self::Fixed { node, census });
        }
        let directory = Arc::new(Directory { address, trouble, routes: RwLock::default() });
        directory.poll(&mut Sources::default(), false).await?;
        Ok(Self::Discovered { directory, watcher: Singleton::new("redis_topology") })
    }

    pub(super) async fn send(&self, key: &[u8], request: &Request<'_>) -> Result<Reply, Failure> {
        match self {
            Self::Fixed { node, census: Some(census) } => census.send(node, request).await,
            Self::Fixed { node, census: None } => node.send(request, false).await,
            Self::Discovered { directory, watcher } => {
                watcher.ensure(|| watch(Arc::downgrade(directory)));
                Box::pin(directory.send(key, request)).await
            }
        }
    }

    pub(super) fn address(&self) -> &Address {
        match self {
            Self::Fixed { node, .. } => node.address(),
            Self::Discovered { directory, .. } => &directory.address,
        }
    }

    pub(super) fn is_cluster(&self) -> bool {
        self.address().topology == Topology::Cluster
    }

    /// Whether a write may have replicas to wait for now.
    pub(super) fn waits_for_replicas(&self) -> bool {
        match self {
            Self::Fixed { node, .. } => node.replicas() > 0,
            Self::Discovered { .. } => self.address().options.replicas != Some(0),
        }
    }

    /// Whether the number of replicas has been given, or can be learnt.
    pub(super) async fn knows_replicas(&self) -> Result<bool, Failure> {
        match self {
            Self::Fixed { node, census: Some(census) } => census.take(node, Lane::Plain).await,
            _ => Ok(true),
        }
    }

    /// Reads something of the primary of `key`, or gives the default if it has none.
    pub(super) fn of_primary<T: Default>(&self, key: &[u8], read: impl FnOnce(&Node) -> T) -> T {
        match self {
            Self::Fixed { node, .. } => read(node),
            Self::Discovered { directory, .. } => {
                directory.primary_of(key).map(|node| read(&node)).unwrap_or_default()
            }
        }
    }

    /// Which server has which keys, as far as is known.
    pub(super) fn layout(&self) -> Layout {
        match self {
            Self::Fixed { node, .. } => Layout::of_one(node.endpoint().clone()),
            Self::Discovered { directory, .. } => match &directory.routes.read().view {
                Some(View::Sentinel(primary)) => Layout::of_one(primary.endpoint.clone()),
                Some(View::Cluster(layout)) => layout.clone(),
                None => Layout::default(),
            },
        }
    }

    /// Keeps one of `items` for each primary that their keys lead to.
    pub(super) fn one_for_each_primary<T, K: AsRef<[u8]>>(
        &self,
        mut items: impl Iterator<Item = T>,
        key: impl Fn(&T) -> K,
    ) -> Vec<T> {
        let Self::Discovered { directory, .. } = self else {
            return items.next().into_iter().collect();
        };
        let (primaries, mut found) = (directory.routes.read().nodes.len(), HashMap::new());
        while found.len() < primaries
            && let Some(item) = items.next()
        {
            if let Some(node) = directory.primary_of(key(&item).as_ref()) {
                found.insert(node.endpoint().clone(), item);
            }
        }
        found.into_values().collect()
    }
}

impl Directory {
    async fn send(&self, key: &[u8], request: &Request<'_>) -> Result<Reply, Failure> {
        let Some(mut node) = self.primary_of(key) else {
            self.trouble.notify_one();
            return Err(Failure::not_sent("no node of the cluster serves this key's slot"));
        };
        let mut reply = node.send(request, false).await?;
        for _ in 0..MOST_REDIRECTS {
            let Value::ServerError(error) = &reply.value else { break };
            if matches!(error.code(), "MOVED" | "CLUSTERDOWN") {
                self.trouble.notify_one();
            }
            let Some((target, asking)) = cluster::redirect(error, node.endpoint()) else { break };
            // Until the next poll, a new primary is taken to have as many replicas as the old.
            node = self.node(&mut self.routes.write().nodes, &target, node.replicas());
            reply = node.send(request, asking).await?;
        }
        Ok(reply)
    }

    fn primary_of(&self, key: &[u8]) -> Option<Arc<Node>> {
        let routes = self.routes.read();
        match routes.view.as_ref()? {
            View::Sentinel(primary) => routes.nodes.get(&primary.endpoint).cloned(),
            View::Cluster(_) => routes.slots.get(&Slot::for_key(key)).cloned(),
        }
    }

    /// `replicas` counts only for a node that is new.
    fn node(
        &self,
        nodes: &mut HashMap<Endpoint, Arc<Node>>,
        endpoint: &Endpoint,
        replicas: u16,
    ) -> Arc<Node> {
        Arc::clone(nodes.entry(endpoint.clone()).or_insert_with(|| {
            let (address, trouble) = (Arc::clone(&self.address), Arc::clone(&self.trouble));
            Arc::new(Node::new(address, endpoint.clone(), replicas, trouble))
        }))
    }

    async fn poll(&self, sources: &mut Sources, troubled: bool) -> RedisResult<()> {
        let address = &*self.address;
        let (primary, layout) = match self.routes.read().view.clone() {
            Some(View::Sentinel(primary)) => (Some(primary), None),
            Some(View::Cluster(layout)) => (None, Some(layout)),
            None => (None, None),
        };
        let view = match &address.topology {
            Topology::Sentinel { service, login } => {
                let reports = sources.sentinels.ask(address, service, login).await?;
                View::Sentinel(sentinel::choose(address, reports, primary, troubled).await?)
            }
            _ => View::Cluster(sources.cluster.ask(address, layout, troubled).await?),
        };
        self.adopt(view.clone());
        if let (View::Cluster(layout), None) = (view, address.options.replicas) {
            let nodes: Vec<_> = self.routes.read().nodes.values().cloned().collect();
            join_all(nodes.iter().map(|node| self.examine(node, &layout))).await;
        }
        Ok(())
    }

    /// Counts the replicas of a cluster's primary afresh, if one of them has been missed.
    async fn examine(&self, node: &Node, layout: &Layout) {
        let listed = layout.replicas_of(node.endpoint());
        if node.take_doubt() && !listed.is_empty() {
            match shard::examine(&self.address, node.endpoint(), listed).await {
                Ok(replicas) => node.count_replicas(&replicas),
                Err(_) => node.doubt(),
            }
        }
    }

    fn adopt(&self, view: View) {
        let Routes { view: known, nodes, slots } = &mut *self.routes.write();
        nodes.retain(|endpoint, node| {
            let stays = view.is_primary(endpoint);
            if !stays && known.as_ref().is_some_and(|known| known.is_primary(endpoint)) {
                let (host, port) = endpoint;
                tracing::info!(host, port, "this Redis server is no longer a primary");
                node.retire();
            }
            stays
        });
        match &view {
            _ if known.as_ref() == Some(&view) => {}
            View::Sentinel(primary) => {
                self.node(nodes, &primary.endpoint, primary.replicas).set_replicas(primary.replicas)
            }
            View::Cluster(layout) => {
                slots.clear();
                for (range, owner) in &layout.ranges {
                    let (listed, node) = (layout.replicas_of(owner), self.node(nodes, owner, 0));
                    if !matches!(known, Some(View::Cluster(known))
                        if known.is_primary(owner) && known.replicas_of(owner) == listed)
                    {
                        node.count_replicas(&shard::presumed(listed));
                    }
                    let owned = range.clone().filter_map(Slot::new);
                    slots.extend(owned.map(|slot| (slot, Arc::clone(&node))));
                }
            }
        }
        *known = Some(view);
    }
}

/// Polls even while every call succeeds: a primary that was replaced can go on taking writes for
/// seconds, and one that is frozen reports nothing.
async fn watch(directory: Weak<Directory>) {
    let (mut sources, mut troubled, mut failing) = (Sources::default(), false, false);
    while let Some(directory) = directory.upgrade() {
        let polled = directory.poll(&mut sources, troubled).await;
        if let (Err(error), false) = (&polled, failing) {
            tracing::warn!(%error, "cannot learn which Redis server is the primary");
        }
        failing = polled.is_err();
        let interval = match directory.address.topology {
            Topology::Cluster => CLUSTER_POLL,
            _ => SENTINEL_POLL,
        };
        let trouble = Arc::clone(&directory.trouble);
        drop(directory);
        sleep(SHORTEST_POLL).await;
        troubled = timeout(interval - SHORTEST_POLL, trouble.notified()).await.is_ok();
    }
}
