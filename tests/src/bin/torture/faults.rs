//! The servers, each with its own link to the store, and what is done to them.

use std::{collections::HashSet, ops::Range, process::Command, time::Duration};

use futures_util::future::join_all;
use idem_tests::{Link, Postgres, Process, Proxy, Redis, eventually, free_port};
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use sqlx::{Connection, PgConnection};
use tempfile::NamedTempFile;
use tokio::{sync::Mutex, time::sleep};

use crate::{now, server::Run};

pub const INTERVAL: Duration = Duration::from_millis(250);
const SERVERS: usize = 4;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Kind {
    Redis,
    Postgres,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    Freeze,
    StallLink,
    CutLink,
    SlowLink,
    LoseReplies,
    LoseReplyToWrite,
    RestartStore,
}

#[derive(Debug)]
pub struct Injected {
    pub fault: Fault,
    /// `None` if it hit them all.
    pub server: Option<u16>,
    pub during: Range<Duration>,
}

pub struct Ledger {
    pub runs: Vec<Run>,
    /// The runs whose `Tx` committed.
    pub committed: HashSet<i64>,
}

enum Store {
    Redis(Redis),
    Postgres(Postgres),
}

pub struct Fleet {
    pub ports: Vec<u16>,
    servers: Vec<(Mutex<Option<Process>>, Proxy)>,
    store: Mutex<Store>,
    kind: Kind,
    url: String,
    ledger: NamedTempFile,
}

impl Fleet {
    pub async fn start(kind: Kind) -> Self {
        let (port, url, store) = match kind {
            Kind::Redis => {
                // Redis writes its log before it replies, so a kill loses nothing.
                let durable = "appendonly yes\nappendfsync no\nauto-aof-rewrite-percentage 0";
                let redis = Redis::configured(durable).await;
                (redis.port, redis.url(), Store::Redis(redis))
            }
            Kind::Postgres => {
                let postgres = Postgres::start().await;
                let mut connection = PgConnection::connect(&postgres.url()).await.unwrap();
                let create = sqlx::query("CREATE TABLE ledger (run bigint)");
                create.execute(&mut connection).await.unwrap();
                (postgres.port, postgres.url(), Store::Postgres(postgres))
            }
        };
        let ports = (0..SERVERS).map(|_| free_port()).collect();
        let links = join_all((0..SERVERS).map(|_| Proxy::to(port))).await;
        let servers = links.into_iter().map(|link| (Mutex::new(None), link)).collect();
        let ledger = NamedTempFile::new().unwrap();
        let fleet = Self { ports, servers, store: store.into(), kind, url, ledger };
        for (at, (process, _)) in fleet.servers.iter().enumerate() {
            *process.lock().await = Some(fleet.launch(at).await);
        }
        fleet
    }

    async fn launch(&self, at: usize) -> Process {
        let (port, store) = (self.ports[at], self.servers[at].1.reroute(&self.url));
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["serve", &port.to_string(), &store]).arg(self.ledger.path());
        Process::listening(&mut command, port).await
    }

    pub async fn torment(&self, random: &mut StdRng, count: u32) -> Vec<Injected> {
        use Fault::*;
        let faults = (0..count).map(|turn| {
            let usual = [Kill, Freeze, StallLink, CutLink, SlowLink, LoseReplies, LoseReplyToWrite];
            let fault = if turn % 40 == 20 { RestartStore } else { *usual.choose(random).unwrap() };
            // Most are too short to excuse a repeat.
            let millis = if random.random_bool(0.25) { 1100..1800 } else { 20..250 };
            let length = Duration::from_millis(random.random_range(millis));
            let markers: &[&[u8]] = match self.kind {
                Kind::Redis => &[b"\x01r", b"\x01a"],
                Kind::Postgres => &[b"\x01r", b"\x01a", b"COMMIT\0"],
            };
            let (at, marker) = (random.random_range(0..SERVERS), *markers.choose(random).unwrap());
            async move {
                sleep(INTERVAL * turn).await;
                match fault {
                    RestartStore => self.restart_store().await,
                    _ => self.hit(at, fault, length, marker).await,
                }
            }
        });
        let mut injected = join_all(faults).await;
        injected.sort_by_key(|fault| fault.during.start);
        injected
    }

    async fn hit(
        &self,
        at: usize,
        fault: Fault,
        length: Duration,
        marker: &'static [u8],
    ) -> Injected {
        let (process, link) = &self.servers[at];
        let mut process = process.lock().await;
        let from = now();
        let for_a_while = async |state| {
            link.set(state);
            sleep(length).await;
            link.set(Link::Open);
        };
        match fault {
            Fault::Kill => {
                *process = None;
                *process = Some(self.launch(at).await);
            }
            Fault::Freeze => {
                process.iter().for_each(Process::freeze);
                sleep(length).await;
                process.iter().for_each(Process::thaw);
            }
            Fault::StallLink => for_a_while(Link::Stalled).await,
            Fault::CutLink => for_a_while(Link::Cut).await,
            Fault::SlowLink => for_a_while(Link::Slow(Duration::from_millis(10))).await,
            Fault::LoseReplies => for_a_while(Link::LosingReplies).await,
            Fault::LoseReplyToWrite => link.lose_reply_to(marker),
            Fault::RestartStore => unreachable!("it hits no single server"),
        }
        Injected { fault, server: Some(self.ports[at]), during: from..now() }
    }

    async fn restart_store(&self) -> Injected {
        let mut store = self.store.lock().await;
        let from = now();
        match &mut *store {
            Store::Redis(redis) => {
                redis.restart().await;
                eventually("Redis has loaded", async || redis.run::<()>("DBSIZE").await.ok()).await;
            }
            Store::Postgres(postgres) => postgres.restart().await,
        }
        Injected { fault: Fault::RestartStore, server: None, during: from..now() }
    }

    pub async fn ledger(&self) -> Ledger {
        let lines = std::fs::read_to_string(&self.ledger).unwrap();
        let runs = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let committed = match self.kind {
            Kind::Redis => Vec::new(),
            Kind::Postgres => {
                let mut connection = PgConnection::connect(&self.url).await.unwrap();
                let all = sqlx::query_scalar("SELECT run FROM ledger");
                all.fetch_all(&mut connection).await.unwrap()
            }
        };
        Ledger { runs, committed: committed.into_iter().collect() }
    }
}
