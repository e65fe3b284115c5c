//! Learns from a cluster which node serves each slot, and which replicas it has.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use futures_util::future::select_ok;
use redis::{
    ErrorKind, RedisError, RedisResult, ServerError, Value, aio::MultiplexedConnection,
    cluster_routing::Slot,
};
use tokio::time::sleep;

use super::{
    address::{Address, Endpoint},
    dial,
};

/// How long one node has to answer before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Layout {
    /// Slots, with their primary.
    pub(super) ranges: Vec<(RangeInclusive<u16>, Endpoint)>,
    /// A replica is listed until most primaries agree that it has failed. So a primary that is cut
    /// off from the cluster never gets to do without its replicas.
    replicas: BTreeMap<Endpoint, Vec<Listed>>,
    /// The primaries and the replicas, any of which can be asked next time.
    members: Vec<Endpoint>,
}

/// A replica, as the cluster lists it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Listed {
    pub(super) id: String,
    pub(super) endpoint: Option<Endpoint>,
}

impl Layout {
    /// One server that has every key.
    pub(super) fn of_one(primary: Endpoint) -> Self {
        Self { ranges: vec![(0..=16383, primary)], ..Self::default() }
    }

    /// A key in some slot of each primary. The same layout always gives the same keys.
    pub(super) fn key_for_each_primary(&self) -> Vec<String> {
        let mut keys = BTreeMap::new();
        for (range, primary) in &self.ranges {
            keys.entry(primary).or_insert_with(|| {
                let slot = Slot::new(*range.end())?;
                (0..u32::MAX).map(|n| format!("idempotency:{n}")).find(|k| Slot::for_key(k) == slot)
            });
        }
        keys.into_values().flatten().collect()
    }

    pub(super) fn replicas_of(&self, primary: &Endpoint) -> &[Listed] {
        self.replicas.get(primary).map_or(&[], Vec::as_slice)
    }

    pub(super) fn is_primary(&self, endpoint: &Endpoint) -> bool {
        self.ranges.iter().any(|(_, owner)| owner == endpoint)
    }
}

/// The node that answered last.
#[derive(Default)]
pub(super) struct Source(Option<(Endpoint, MultiplexedConnection)>);

impl Source {
    /// A primary that comes back after a failover names itself until it has heard the news. So a
    /// node that says that it has become a primary needs the word of another.
    pub(super) async fn ask(
        &mut self,
        address: &Address,
        known: Option<Layout>,
        troubled: bool,
    ) -> RedisResult<Layout> {
        let members = known.as_ref().map_or(&[][..], |known| &known.members);
        let layout = self.ask_one(address, members, troubled).await?;
        match (&known, &self.0) {
            (Some(known), Some((asked, _)))
                if layout.is_primary(asked) && !known.is_primary(asked) =>
            {
                self.ask_one(address, members, true).await
            }
            _ => Ok(layout),
        }
    }

    /// Asks the node that answered last. After trouble it asks the next one, in case the last is
    /// cut off from the rest and has missed a failover.
    async fn ask_one(
        &mut self,
        address: &Address,
        members: &[Endpoint],
        troubled: bool,
    ) -> RedisResult<Layout> {
        let mut members = members.to_vec();
        members.extend_from_slice(&address.nodes);
        members.sort();
        members.dedup();
        let last = self.0.take();
        if let Some(at) = last.as_ref().and_then(|(last, _)| members.iter().position(|m| m == last))
        {
            members.rotate_left(at + usize::from(troubled));
        }

        let mut questions = Vec::new();
        for (turn, endpoint) in (0..).zip(members) {
            let open = last.clone().filter(|(last, _)| *last == endpoint);
            questions.push(Box::pin(async move {
                sleep(HEAD_START * turn).await;
                let mut connection = match open {
                    Some((_, connection)) => connection,
                    None => dial::open(address, &endpoint, &address.login, 0).await?,
                };
                let question = redis::cmd("CLUSTER").arg("SLOTS").take();
                let reply = dial::promptly(question.query_async(&mut connection)).await?;
                RedisResult::Ok((parse(reply, &endpoint)?, (endpoint, connection)))
            }));
        }
        let ((layout, source), _) = select_ok(questions).await?;
        self.0 = Some(source);
        Ok(layout)
    }
}

/// Reads the reply to `CLUSTER SLOTS`: for each range its ends, its primary and then its replicas.
pub(super) fn parse(reply: Vec<Value>, asked: &Endpoint) -> RedisResult<Layout> {
    let member = |value: &Value| {
        let [host, Value::Int(port), ..] = value.as_sequence()? else { return None };
        let host: Option<String> = redis::from_redis_value_ref(host).ok()?;
        endpoint(&host.unwrap_or_default(), (*port).try_into().ok()?, asked)
    };
    let listed = |value: &Value| {
        let id = value.as_sequence().and_then(|parts| parts.get(2));
        let id = id.and_then(|id| redis::from_redis_value_ref(id).ok());
        Listed { id: id.unwrap_or_else(|| format!("{value:?}")), endpoint: member(value) }
    };
    let mut layout = Layout::default();
    for range in reply.iter().filter_map(Value::as_sequence) {
        if let [Value::Int(first), Value::Int(last), members @ ..] = range
            && let (Ok(first), Ok(last)) = (u16::try_from(*first), u16::try_from(*last))
            && let Some(primary) = members.first().and_then(member)
        {
            let mut replicas: Vec<_> = members[1..].iter().map(listed).collect();
            replicas.sort_by(|one, other| one.id.cmp(&other.id));
            layout.replicas.insert(primary.clone(), replicas);
            layout.ranges.push((first..=last, primary));
            layout.members.extend(members.iter().filter_map(member));
        }
    }
    if layout.ranges.is_empty() {
        return Err(RedisError::from((ErrorKind::Client, "the cluster has no slots assigned")));
    }
    layout.ranges.sort_by_key(|(range, _)| *range.start());
    layout.members.sort();
    layout.members.dedup();
    Ok(layout)
}

/// Where a `MOVED` or `ASK` reply points, and whether it is `ASK`.
pub(super) fn redirect(error: &ServerError, asked: &Endpoint) -> Option<(Endpoint, bool)> {
    let asking = match error.code() {
        "MOVED" => false,
        "ASK" => true,
        _ => return None,
    };
    let (_slot, target) = error.details()?.split_once(' ')?;
    let (host, port) = target.rsplit_once(':')?;
    Some((endpoint(host, port.parse().ok()?, asked)?, asking))
}

/// A node that gives no host means the one that it was reached at. `?` is a host that it lacks.
fn endpoint(host: &str, port: u16, asked: &Endpoint) -> Option<Endpoint> {
    match host.trim_matches(['[', ']']) {
        "?" => None,
        "" | "0.0.0.0" | "::" => Some((asked.0.clone(), port)),
        host => Some((host.to_owned(), port)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_may_name_an_ipv6_host_or_none() {
        let target = |reply: &str| match redis::parse_redis_value(reply.as_bytes()).unwrap() {
            Value::ServerError(error) => redirect(&error, &("asked".into(), 1)),
            other => panic!("{other:?}"),
        };
        assert_eq!(target("-MOVED 7 ::1:6380\r\n"), Some((("::1".into(), 6380), false)));
        assert_eq!(target("-ASK 7 :6380\r\n"), Some((("asked".into(), 6380), true)));
        assert_eq!(target("-MOVED 7 ?:6380\r\n"), None);
    }
}
