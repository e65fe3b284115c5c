//! Lists the records, on one primary after another.
//!
//! A cursor means nothing on another server, and keys can migrate to a primary that is done. So a
//! round starts and ends by asking every primary who it is and which slots it has. It is whole only
//! if the answers are the same, and no slot is on its way. Otherwise the scan goes round again.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use bytes::{Buf, Bytes};
use futures_util::future::try_join_all;

use super::{
    PREFIX, RedisStore,
    cluster::{self, Layout},
    errors::Failure,
    node::{Lane, Node},
    parse,
    scripts::{DESCRIBE, SCAN_AT_KEY},
};
use crate::{
    identity::RecordId,
    store::{
        RecordPage,
        index::{HEAD_BYTES, PAGE_SIZE},
    },
};

/// Only the keys of records have this length.
const PATTERN: &str = "idempotency:????????????????";
const MOST_ROUNDS: u64 = 5;

/// How far a scan has come.
#[derive(Clone, Copy)]
struct Cursor {
    round: u64,
    /// A hash of which address had which slots when the round began.
    layout: u64,
    /// A hash of what the primaries said of themselves then.
    servers: u64,
    /// Past the last primary, only the closing check is left.
    primary: u64,
    on_server: u64,
}

impl Cursor {
    fn decode(mut bytes: Bytes) -> Option<Self> {
        let mut next = || bytes.try_get_u64().ok();
        let (round, layout, servers) = (next()?, next()?, next()?);
        Some(Self { round, layout, servers, primary: next()?, on_server: next()? })
    }

    fn encode(self) -> Bytes {
        let Self { round, layout, servers, primary, on_server } = self;
        [round, layout, servers, primary, on_server].map(u64::to_be_bytes).concat().into()
    }
}

impl RedisStore {
    pub(super) async fn scan_records(&self, cursor: Option<Bytes>) -> Result<RecordPage, Failure> {
        let (layout, is_cluster) = self.layout().await?;
        let (routes, layout_hash) = (layout.key_for_each_primary(), hash(&layout.ranges));
        let mut at = match cursor.and_then(Cursor::decode) {
            Some(at) if at.layout == layout_hash && at.primary < routes.len() as u64 => at,
            last => {
                let servers = self.describe_primaries(&layout, &routes, is_cluster).await?;
                if last.is_some_and(|at| (at.layout, at.servers) == (layout_hash, servers)) {
                    return Ok(RecordPage::new(Vec::new(), None));
                }
                let round = last.map_or(0, |at| at.round.saturating_add(1));
                if round >= MOST_ROUNDS {
                    return Err(Failure::Incomplete("the servers kept changing during the scan"));
                }
                Cursor { round, layout: layout_hash, servers, primary: 0, on_server: 0 }
            }
        };

        let route = routes.get(at.primary as usize).map(String::as_bytes);
        let route = route.ok_or(Failure::Incomplete("no primary is known"))?;
        let arguments = (at.on_server, "MATCH", PATTERN, "COUNT", PAGE_SIZE, "TYPE", "string");
        let (next, keys): (u64, Vec<Vec<u8>>) = parse(match is_cluster {
            true => self.run(&SCAN_AT_KEY, &[route], Lane::Plain, 0, arguments).await?,
            false => self.ask(route, redis::cmd("SCAN").arg(arguments).take()).await?,
        })?;
        let heads = try_join_all(keys.into_iter().map(|key| self.head(key))).await?;

        at.on_server = next;
        at.primary += u64::from(next == 0);
        // The closing check has a page of its own, so it also covers what the caller does with this one.
        Ok(RecordPage::new(heads.into_iter().flatten().collect(), Some(at.encode())))
    }

    /// A hash that changes with every restart, reconnect, failover and migration. Fails unless
    /// `routes` lead to primaries that have all the slots of `layout` between them, and keep them.
    async fn describe_primaries(
        &self,
        layout: &Layout,
        routes: &[String],
        is_cluster: bool,
    ) -> Result<u64, Failure> {
        let describe = async |route: &String| {
            let route = route.as_bytes();
            let reply = self.run(&DESCRIBE, &[route], Lane::Plain, 0, u8::from(is_cluster)).await?;
            let (run, line): (String, String) = parse(reply)?;
            if run.is_empty() && !is_cluster && self.router.address().lent.is_some() {
                return Err(Failure::Incomplete("without INFO a failover would go unnoticed"));
            }
            Ok((run, self.router.of_primary(route, Node::connections), Member::parse(&line)))
        };
        let primaries = try_join_all(routes.iter().map(describe)).await?;
        if is_cluster {
            let members = primaries.iter().map(|(.., member)| (&member.id, member.slot_count()));
            let owned: Option<usize> = members.collect::<HashMap<_, _>>().into_values().sum();
            if owned != Some(layout.ranges.iter().map(|(range, _)| range.len()).sum()) {
                return Err(Failure::Incomplete("slots are migrating"));
            }
        }
        Ok(hash(&primaries))
    }

    /// `None` if the record has gone since the scan saw it.
    async fn head(&self, key: Vec<u8>) -> Result<Option<(RecordId, Bytes)>, Failure> {
        let range = redis::cmd("GETRANGE").arg((&key, 0, HEAD_BYTES - 1)).take();
        let head: Vec<u8> = parse(self.ask(&key, range).await?)?;
        let id = key.strip_prefix(PREFIX).and_then(|id| id.try_into().ok());
        Ok(id.filter(|_| !head.is_empty()).map(|id| (RecordId::from_bytes(id), head.into())))
    }

    /// Which server has which keys, and whether they are a cluster.
    pub(super) async fn layout(&self) -> Result<(Layout, bool), Failure> {
        if self.router.address().lent.is_none() {
            return Ok((self.router.layout(), self.router.is_cluster()));
        }
        let unknown = (String::new(), 0);
        match self.ask(PREFIX, redis::cmd("CLUSTER").arg("SLOTS").take()).await {
            Err(refusal) if matches!(refusal.code(), Some("ERR" | "NOPERM")) => {
                Ok((Layout::of_one(unknown), false))
            }
            reply => Ok((cluster::parse(parse(reply?)?, &unknown)?, true)),
        }
    }
}

/// What a node of a cluster says of itself in `CLUSTER NODES`.
#[derive(Hash)]
struct Member {
    id: String,
    /// It rises when the node gains a slot, so it shows one that has left and come back.
    epoch: String,
    slots: Vec<String>,
}

impl Member {
    fn parse(line: &str) -> Self {
        let mut words = line.split_whitespace().map(str::to_owned);
        let (id, epoch) = (words.next().unwrap_or_default(), words.nth(5).unwrap_or_default());
        Self { id, epoch, slots: words.skip(1).collect() }
    }

    /// `None` if a slot is on its way to or from the node, which it shows in brackets.
    fn slot_count(&self) -> Option<usize> {
        let count = |range: &String| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some((first.parse::<u16>().ok()?..=last.parse().ok()?).len())
        };
        self.slots.iter().map(count).sum()
    }
}

fn hash(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
