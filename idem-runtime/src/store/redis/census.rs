//! Learns from a lone primary which replicas it has. Whatever promotes them is out of sight.
//!
//! The question travels beside a write, so it costs no round trip and an idle store sends none.

use std::time::Duration;

use parking_lot::Mutex;
use redis::{InfoDict, Value};
use tokio::time::Instant;

use super::{
    COMMAND_BYTES,
    batch::Reply,
    errors::Failure,
    node::{Lane, Node, Request},
    replicas::{Replica, Roster, Standing},
};

/// One write in this time takes the question along.
const INTERVAL: Duration = Duration::from_millis(250);
/// Every write does while the last answer is older than this.
const LONGEST_TRUST: Duration = Duration::from_millis(750);
/// A replica that the primary no longer lists is taken to be promotable for this long.
const LIMIT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Census(Mutex<State>);

#[derive(Default)]
struct State {
    asked_at: Option<Instant>,
    answered_at: Option<Instant>,
    hides_info: bool,
    /// The replication id, which a promotion changes. `ROLE` does not show it.
    history: Option<String>,
    /// Replicas behind a proxy can all show one address, so only their number is remembered.
    places: usize,
    roster: Roster,
}

impl Census {
    /// Sends a request. A write counts as confirmed only if it waited for every replica.
    pub(super) async fn send(&self, node: &Node, request: &Request<'_>) -> Result<Reply, Failure> {
        if request.lane == Lane::Plain || !self.is_due() {
            return node.send(request, false).await;
        }
        // A renewal must not wait behind large replays.
        let lane = if request.lane == Lane::Renewal { Lane::Renewal } else { Lane::Plain };
        let awaited = node.replicas();
        let both = async { tokio::join!(biased; node.send(request, false), self.take(node, lane)) };
        let (reply, counted) = Box::pin(both).await;
        let is_enough = counted.is_ok() && node.replicas() <= awaited;
        reply.map(|reply| Reply { confirmed: reply.confirmed && is_enough, ..reply })
    }

    fn is_due(&self) -> bool {
        let (mut state, now) = (self.0.lock(), Instant::now());
        let is_older = |at: Option<Instant>, age| at.is_none_or(|at| now - at >= age);
        let is_due =
            is_older(state.asked_at, INTERVAL) || is_older(state.answered_at, LONGEST_TRUST);
        if is_due {
            state.asked_at = Some(now);
        }
        is_due
    }

    /// Tells the node how many replicas to wait for. Says false if the server hides them, and the
    /// last count then stands.
    pub(super) async fn take(&self, node: &Node, lane: Lane) -> Result<bool, Failure> {
        let (asked_at, hides_info) = (Instant::now(), self.0.lock().hides_info);
        let mut found = None;
        for by_role in [hides_info, !hides_info] {
            let command = &|| match by_role {
                true => redis::cmd("ROLE"),
                false => redis::cmd("INFO").arg("replication").take(),
            };
            let reply =
                match node.send(&Request { lane, size: COMMAND_BYTES, command }, false).await {
                    Err(Failure::Sent(refusal)) if refusal.code().is_some() => continue,
                    reply => reply?.value,
                };
            found = if by_role { read_role(&reply) } else { read_info(reply) };
            if found.is_some() {
                self.0.lock().hides_info = by_role;
                break;
            }
        }
        let mut state = self.0.lock();
        let is_latest = state.answered_at.is_none_or(|at| at <= asked_at);
        if is_latest {
            state.answered_at = Some(asked_at);
            if let Some(Role::Primary { online, history }) = &mut found {
                state.adopt(node, *online, history.take());
            }
        }
        Ok(found.is_some())
    }
}

impl State {
    fn adopt(&mut self, node: &Node, online: usize, history: Option<String>) {
        let is_another =
            self.history.as_ref().zip(history.as_ref()).is_some_and(|(old, new)| old != new);
        self.places = if is_another { online } else { self.places.max(online) };
        self.history = history;
        let cut_off = Standing::CutOff { age: None, limit: LIMIT };
        let replica = |place: usize| Replica {
            server: place.to_string(),
            is_eligible: true,
            standing: if place < online { Standing::Following } else { cut_off },
        };
        let count = self.roster.count(&Vec::from_iter((0..self.places).map(replica)));
        // The missing replica may be the primary by now. A connection that still leads to the old
        // one must not go on there without the wait.
        if is_another || count < node.replicas() {
            node.reconnect();
        }
        node.set_replicas(count);
    }
}

enum Role {
    /// A replica is online from the end of its sync until the primary drops its connection.
    Primary {
        online: usize,
        history: Option<String>,
    },
    Replica,
}

fn read_info(reply: Value) -> Option<Role> {
    let report: InfoDict = redis::from_redis_value(reply).ok()?;
    if report.get::<String>("role").as_deref() == Some("slave") {
        return Some(Role::Replica);
    }
    let is_online = |place: &u16| {
        let row = report.get::<String>(&format!("slave{place}"));
        row.is_none_or(|row| row.contains("state=online"))
    };
    let online = (0..report.get("connected_slaves")?).filter(is_online).count();
    Some(Role::Primary { online, history: report.get("master_replid") })
}

fn read_role(reply: &Value) -> Option<Role> {
    match reply.as_sequence()? {
        [_, Value::Int(_), online] => {
            Some(Role::Primary { online: online.as_sequence()?.len(), history: None })
        }
        [Value::BulkString(role), ..] if role == b"slave" => Some(Role::Replica),
        _ => None,
    }
}
