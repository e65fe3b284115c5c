//! Learns from the sentinels which server is the primary, and how many replicas it has.
//!
//! Any one sentinel may have missed a failover, so all are asked. Each failover raises the
//! service's configuration epoch, and the highest epoch wins.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use redis::{
    ErrorKind, RedisError, RedisResult, Value,
    aio::{ConnectionLike, MultiplexedConnection},
};
use tokio::time::timeout;

use super::{
    address::{Address, Endpoint, Login},
    dial, errors,
    replicas::{Replica, Roster, Standing},
};

/// How long the other sentinels have to answer, once half have named a primary that they can reach.
const GRACE: Duration = Duration::from_millis(250);

/// A sentinel promotes no replica that it has not heard from for this many milliseconds.
const LONGEST_SILENCE: i64 = 5000;
/// Nor one that lost its link more than this many `down-after-milliseconds` before the primary failed.
const VALIDITY_FACTOR: u32 = 10;

#[derive(Clone, PartialEq)]
pub(super) struct Primary {
    pub(super) endpoint: Endpoint,
    epoch: u64,
    /// How many replicas could take its place.
    pub(super) replicas: u16,
}

/// What one sentinel says.
pub(super) struct Report {
    primary: Primary,
    /// The sentinel itself cannot reach that primary.
    is_down: bool,
    /// Its replicas, with those that are down.
    known_replicas: u16,
}

#[derive(Default)]
pub(super) struct Sentinels {
    /// To those that answered last time.
    connections: HashMap<Endpoint, MultiplexedConnection>,
    rosters: HashMap<Endpoint, Roster>,
}

impl Sentinels {
    /// Returns at least one report.
    pub(super) async fn ask(
        &mut self,
        address: &Address,
        service: &str,
        login: &Login,
    ) -> RedisResult<Vec<Report>> {
        let mut questions = FuturesUnordered::new();
        for endpoint in &address.nodes {
            let open = self.connections.remove(endpoint);
            questions.push(async move {
                let mut connection = match open {
                    Some(connection) => connection,
                    None => dial::open(address, endpoint, login, 0).await?,
                };
                let report = dial::promptly(report(&mut connection, address, service)).await?;
                RedisResult::Ok((report, endpoint.clone(), connection))
            });
        }
        let (mut reports, mut failure) = (Vec::<Report>::new(), None::<RedisError>);
        loop {
            let sure = reports.iter().filter(|report| !report.is_down).count();
            let next = match sure * 2 >= address.nodes.len() {
                true => timeout(GRACE, questions.next()).await.unwrap_or(None),
                false => questions.next().await,
            };
            match next {
                Some(Ok(((mut report, replicas), endpoint, connection))) => {
                    let roster = self.rosters.entry(endpoint.clone()).or_default();
                    report.primary.replicas = roster.count(&replicas);
                    reports.push(report);
                    self.connections.insert(endpoint, connection);
                }
                // A sentinel's refusal says more about the cause than another's silence.
                Some(Err(error)) => {
                    failure = failure.filter(|known| !known.is_io_error()).or(Some(error));
                }
                None => return failure.filter(|_| reports.is_empty()).map_or(Ok(reports), Err),
            }
        }
    }
}

/// The address comes from `GET-MASTER-ADDR-BY-NAME`, which changes as soon as a replica has been
/// promoted. `MASTER` adds the epoch and the flags, if the sentinel's ACL allows it.
async fn report(
    sentinel: &mut MultiplexedConnection,
    address: &Address,
    service: &str,
) -> RedisResult<(Report, Vec<Replica>)> {
    let mut questions = redis::pipe();
    questions.cmd("SENTINEL").arg("MASTER").arg(service);
    questions.cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(service);
    if address.options.replicas.is_none() {
        questions.cmd("SENTINEL").arg("REPLICAS").arg(service);
    }
    let mut replies =
        sentinel.req_packed_commands(&questions, 0, questions.len()).await?.into_iter();
    let state = replies.next().map(State::read).unwrap_or_default();
    let endpoint: Endpoint = match replies.next().unwrap_or(Value::Nil).extract_error()? {
        Value::Nil => {
            let problem = "the sentinels know no service of that name";
            return Err((ErrorKind::MasterNameNotFoundBySentinel, problem).into());
        }
        endpoint => redis::from_redis_value(endpoint)?,
    };
    let replicas: Vec<State> = match replies.next() {
        None => Vec::new(),
        Some(Value::Array(replicas)) => replicas.into_iter().map(State::read).collect(),
        Some(refusal) => {
            let problem = "keeping records through a failover needs SENTINEL REPLICAS; allow it, or \
                           give their number as replicas=N in the URL's query";
            return Err((ErrorKind::Client, problem, format!("{refusal:?}")).into());
        }
    };
    // Until a failover has ended, the flags are still those of the old primary.
    let is_down = (state.text("ip"), state.number("port")) == (&endpoint.0, endpoint.1.into())
        && state.is_down();
    let epoch = state.text("config-epoch").parse().unwrap_or_default();
    // Under a second address, the primary can be listed among its own replicas.
    let replicas = replicas.iter().map(|row| row.as_replica_of(&state));
    let replicas: Vec<_> = replicas.filter(|row| row.server != state.text("runid")).collect();
    let servers: HashSet<_> = replicas.iter().map(|row| &row.server).collect();
    let known_replicas = u16::try_from(servers.len()).unwrap_or(u16::MAX);
    let primary = Primary { endpoint, epoch, replicas: known_replicas };
    Ok((Report { primary, is_down, known_replicas }, replicas))
}

/// What a sentinel knows of one server.
#[derive(Default)]
struct State(HashMap<String, String>);

impl State {
    fn read(reply: Value) -> Self {
        Self(redis::from_redis_value(reply).unwrap_or_default())
    }

    fn text(&self, field: &str) -> &str {
        self.0.get(field).map_or("", String::as_str)
    }

    fn number(&self, field: &str) -> i64 {
        self.text(field).parse().unwrap_or_default()
    }

    fn is_down(&self) -> bool {
        self.text("flags").split(',').any(|flag| matches!(flag, "s_down" | "o_down"))
    }

    /// `None` if the sentinel does not know, which it shows as a negative time.
    fn duration(&self, field: &str) -> Option<Duration> {
        self.text(field).parse().ok().map(Duration::from_millis)
    }

    /// Follows the rule by which a sentinel selects a replica.
    ///
    /// The role `master` and the flag `disconnected` do not put it out. A replica that is being
    /// promoted shows both, and it is the wait for it that stops writes to the old primary.
    fn as_replica_of(&self, primary: &Self) -> Replica {
        let limit = self.duration("down-after-milliseconds").unwrap_or_default();
        let limit = (limit.saturating_mul(VALIDITY_FACTOR))
            .saturating_add(primary.duration("s-down-time").unwrap_or_default());
        let standing = if self.is_down() || self.number("last-ok-ping-reply") > LONGEST_SILENCE {
            Standing::Out
        } else if self.text("master-link-status") == "ok" && self.text("role-reported") != "master"
        {
            Standing::Following
        } else {
            let age = self.duration("master-link-down-time").filter(|age| !age.is_zero());
            Standing::CutOff { age, limit }
        };
        let server = match self.text("runid") {
            "" => self.text("name"),
            id => id,
        };
        Replica { server: server.into(), is_eligible: self.text("slave-priority") != "0", standing }
    }
}

/// How many replicas to wait for on `endpoint`. Only a majority can write one off: a sentinel that is
/// cut off together with the primary sees them all as down, just while the others promote one.
fn replicas_to_await(
    address: &Address,
    reports: &[Report],
    endpoint: &Endpoint,
    current: Option<&Primary>,
) -> u16 {
    let agreeing = || reports.iter().filter(|report| report.primary.endpoint == *endpoint);
    let live = agreeing().map(|report| report.primary.replicas).max().unwrap_or_default();
    match current.filter(|current| current.endpoint == *endpoint) {
        _ if agreeing().count() * 2 > address.nodes.len() => live,
        Some(current) => live.max(current.replicas),
        None => agreeing().map(|report| report.known_replicas).max().unwrap_or_default(),
    }
}

/// Picks the primary from the reports. A server that is new to us must confirm its role.
pub(super) async fn choose(
    address: &Address,
    mut reports: Vec<Report>,
    current: Option<Primary>,
    troubled: bool,
) -> RedisResult<Primary> {
    let epoch = reports.iter().map(|report| report.primary.epoch).max().unwrap_or_default();
    // Epochs start again when the sentinels are set up anew, so a majority can go back to a lower one.
    if let Some(current) = &current
        && epoch < current.epoch
        && reports.len() * 2 <= address.nodes.len()
    {
        return Ok(current.clone());
    }
    reports.retain(|report| report.primary.epoch == epoch);
    if reports.iter().any(|report| !report.is_down) {
        reports.retain(|report| !report.is_down);
    }

    let primary = |endpoint| {
        let replicas = replicas_to_await(address, &reports, &endpoint, current.as_ref());
        Primary { endpoint, epoch, replicas }
    };
    let current = current.as_ref().map(|current| current.endpoint.clone());
    let votes = |named: &Endpoint| reports.iter().filter(|r| r.primary.endpoint == *named).count();
    let mut named: Vec<_> = reports.iter().map(|report| report.primary.endpoint.clone()).collect();
    named.sort_by_key(|it| (Reverse(votes(it)), Some(it) != current.as_ref(), it.clone()));
    named.dedup();

    let in_dispute = troubled && named.len() > 1;
    let mut failure = RedisError::from((ErrorKind::Client, "the sentinels name no primary"));
    for endpoint in named {
        if Some(&endpoint) == current.as_ref() && !in_dispute {
            return Ok(primary(endpoint));
        }
        match check_role(address, &endpoint).await {
            Ok(()) => return Ok(primary(endpoint)),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// Passes a server that will not say. Its ACL may lack `ROLE`, and if it refuses the login, calls
/// must learn that from it and not take the old primary's silence for an outage.
async fn check_role(address: &Address, endpoint: &Endpoint) -> RedisResult<()> {
    let mut connection = match dial::open(address, endpoint, &address.login, 0).await {
        Err(error) if !errors::is_link_failure(&error) => return Ok(()),
        opened => opened?,
    };
    let reply = dial::promptly(connection.req_packed_command(&redis::cmd("ROLE"))).await?;
    match reply.as_sequence() {
        Some([Value::BulkString(role), ..]) if role == b"slave" || role == b"sentinel" => {
            Err((ErrorKind::Client, "the sentinels name a replica as the primary").into())
        }
        _ => Ok(()),
    }
}
