//! Lists the records, on one primary after another.

use std::hash::{DefaultHasher, Hash, Hasher};

use bytes::{Buf, Bytes};
use futures_util::future::try_join_all;

use super::{
    PREFIX, RedisStore,
    cluster::{self, Layout},
    errors::Failure,
    node::Lane,
    parse,
    scripts::SCAN_AT_KEY,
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

/// How far a scan has come.
struct Cursor {
    /// A hash of which server has which keys. If that changes, the scan starts again: a cursor
    /// means nothing on another server, and keys may have moved to one that is done.
    layout: u64,
    primary: u64,
    on_server: u64,
}

impl Cursor {
    fn decode(mut bytes: Bytes) -> Option<Self> {
        let mut next = || bytes.try_get_u64().ok();
        Some(Self { layout: next()?, primary: next()?, on_server: next()? })
    }

    fn encode(&self) -> Bytes {
        [self.layout, self.primary, self.on_server].map(u64::to_be_bytes).concat().into()
    }
}

impl RedisStore {
    pub(super) async fn scan_records(&self, cursor: Option<Bytes>) -> Result<RecordPage, Failure> {
        let (layout, is_cluster) = self.layout().await?;
        let mut hasher = DefaultHasher::new();
        layout.ranges.hash(&mut hasher);
        let start = Cursor { layout: hasher.finish(), primary: 0, on_server: 0 };
        let resumed = cursor.and_then(Cursor::decode).filter(|at| at.layout == start.layout);
        let mut at = resumed.unwrap_or(start);

        let primaries = layout.key_for_each_primary();
        let Some(route) = primaries.get(at.primary as usize) else {
            return Ok(RecordPage::new(Vec::new(), None));
        };
        let arguments = (at.on_server, "MATCH", PATTERN, "COUNT", PAGE_SIZE, "TYPE", "string");
        let (next, keys): (u64, Vec<Vec<u8>>) = parse(match is_cluster {
            // While this slot migrates, a call with one key would follow it to another server, and
            // skip this one. That server refuses a call with two keys that it lacks.
            true => {
                let neighbour = format!("idempotency:{{{route}}}");
                let keys = [route.as_bytes(), neighbour.as_bytes()];
                self.run(&SCAN_AT_KEY, &keys, Lane::Plain, 0, arguments).await?
            }
            false => self.ask(route.as_bytes(), redis::cmd("SCAN").arg(arguments).take()).await?,
        })?;
        let heads = try_join_all(keys.into_iter().map(|key| self.head(key))).await?;

        at.on_server = next;
        at.primary += u64::from(next == 0);
        let next = (at.primary < primaries.len() as u64).then(|| at.encode());
        Ok(RecordPage::new(heads.into_iter().flatten().collect(), next))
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
