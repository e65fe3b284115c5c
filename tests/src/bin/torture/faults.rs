//! The servers, each with its own link to the store, and what is done to them.

use std::{ops::Range, process::Command, time::Duration};

use idem_tests::{Link, Process, Proxy, free_port};
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use tempfile::NamedTempFile;
use tokio::{sync::Mutex, time::sleep};

use crate::{
    checkouts::bank::Bank,
    ledger::{self, Ledger},
    now,
    observed::{ANSWER, CHECKPOINT, CLAIM, ENDING, OPERATION, RELEASE, STATUS},
    provider::Provider,
    stores::{Kind, Store},
};

fn count_of_servers(kind: Kind) -> usize {
    if kind == Kind::Memory { 1 } else { 4 }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    // These hit one server, or its link.
    Kill,
    Freeze,
    StallLink,
    CutLink,
    SlowLink,
    LoseReplies,
    LoseReplyToWrite,
    // These hit the store.
    RestartStore,
    FreezeStore,
    PlannedFailover,
    KillPrimary,
    FreezePrimary,
    MigrateSlots,
    /// Many large responses at once.
    Burst,
}

#[derive(Clone, Copy)]
pub struct Planned {
    pub fault: Fault,
    /// `None` if it hits the store.
    pub server: Option<usize>,
    length: Duration,
    /// Makes whatever other choice the fault needs.
    pick: u8,
}

#[derive(Debug)]
pub struct Injected {
    pub fault: Fault,
    /// `None` if it hit the store.
    pub server: Option<u16>,
    pub during: Range<Duration>,
}

pub fn plan(random: &mut StdRng, kind: Kind, count: u32, store_fault_every: u32) -> Vec<Planned> {
    use Fault::*;
    let on_a_server = match kind.has_links() {
        true => &[Kill, Freeze, StallLink, CutLink, SlowLink, LoseReplies, LoseReplyToWrite][..],
        false if kind == Kind::Memory => &[Freeze],
        false => &[Kill, Freeze, Freeze],
    };
    let mut on_the_store = kind.faults().iter().cycle();
    let planned = |turn| {
        let (fault, server) = match turn % store_fault_every == store_fault_every / 2 {
            true => (on_the_store.next(), None),
            false => {
                (on_a_server.choose(random), Some(random.random_range(0..count_of_servers(kind))))
            }
        };
        // Most are too short to excuse a repeat.
        let millis = if random.random_bool(0.25) { 1100..1800 } else { 20..250 };
        let length = Duration::from_millis(random.random_range(millis));
        Planned { fault: *fault.unwrap(), server, length, pick: random.random() }
    };
    (0..count).map(planned).collect()
}

pub struct Fleet {
    pub ports: Vec<u16>,
    /// The store's URL, past the links.
    url: String,
    servers: Vec<(Mutex<Option<Process>>, Option<Proxy>)>,
    store: Mutex<Store>,
    kind: Kind,
    provider: Provider,
    runs: NamedTempFile,
    events: NamedTempFile,
}

impl Fleet {
    pub async fn start(kind: Kind) -> Self {
        let (store, mut servers) = (Store::start(kind).await, Vec::new());
        for _ in 0..count_of_servers(kind) {
            let link = match store.server() {
                Some((port, _)) => Some(Proxy::to(port).await),
                None => None,
            };
            servers.push((Mutex::new(None), link));
        }
        let ports = servers.iter().map(|_| free_port()).collect();
        let [runs, events] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let (url, provider) = (store.url(), Provider::start().await);
        let fleet = Self { ports, url, servers, store: store.into(), kind, provider, runs, events };
        for (at, (process, _)) in fleet.servers.iter().enumerate() {
            *process.lock().await = Some(fleet.launch(at).await);
        }
        fleet
    }

    async fn launch(&self, at: usize) -> Process {
        let (port, link) = (self.ports[at], self.servers[at].1.as_ref());
        let store = link.map_or(self.url.clone(), |link| link.reroute(&self.url));
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["serve", &port.to_string(), &store]);
        command.args([self.runs.path(), self.events.path()]).arg(self.provider.port.to_string());
        Process::listening(&mut command, port).await
    }

    pub async fn inject(&self, Planned { fault, server, length, pick }: Planned) -> Injected {
        let Some(at) = server else {
            let (mut store, from) = (self.store.lock().await, now());
            store.suffer(fault, length, pick.into()).await;
            return Injected { fault, server: None, during: from..now() };
        };
        let (process, link) = &self.servers[at];
        let (mut process, from) = (process.lock().await, now());
        let for_a_while = async |state| {
            link.iter().for_each(|link| link.set(state));
            sleep(length).await;
            link.iter().for_each(|link| link.set(Link::Open));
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
            Fault::LoseReplyToWrite => {
                // The scripts that begin a transaction mention `COMMIT` too.
                let commit: &[u8] = if matches!(self.kind, Kind::Mysql) {
                    b"XA COMMIT"
                } else {
                    b"COMMIT AND CHAIN"
                };
                let markers = [
                    CLAIM, ANSWER, ENDING, RELEASE, OPERATION, STATUS, CHECKPOINT, b"COMMIT",
                    commit,
                ];
                let marker = markers[usize::from(pick) % if self.kind.is_sql() { 9 } else { 7 }];
                link.iter().for_each(|link| link.lose_reply_to(marker));
            }
            _ => unreachable!("{fault:?} hits no single server"),
        }
        Injected { fault, server: Some(self.ports[at]), during: from..now() }
    }

    pub fn bank(&self) -> Bank {
        self.provider.bank.clone()
    }

    pub async fn ledger(&self) -> Ledger {
        let committed = self.store.lock().await.committed().await.into_iter().collect();
        Ledger {
            runs: ledger::read(self.runs.path()),
            events: ledger::read(self.events.path()),
            committed,
            books: self.provider.books(),
        }
    }
}
