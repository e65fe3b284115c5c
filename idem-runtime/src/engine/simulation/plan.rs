//! Everything about a schedule that is fixed before it starts.

use std::{fmt, ops::Range, time::Duration};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{Time, link::Fate};
use crate::{
    background::Load,
    engine::{
        jobs::Caps,
        policy::{Correction, OnCrash, OnStoreError, Policy},
    },
};

pub(super) const LEASE: Time = 3_000;
pub(super) const STORE_TIMEOUT: Time = 800;
pub(super) const DETACHED_TIMEOUT: Time = 6_000;
pub(super) const SETTLE_TIME: Time = 5_000;
/// The shorter `ttl`. Some processes have twice that, as during a deploy.
pub(super) const TTL: Time = 600_000;
/// Clients and faults begin before this time.
const BUSY_UNTIL: Time = 5_000;
/// From this time on, handlers and steps succeed at once.
pub(super) const CALM_FROM: Time = 25_000;
/// A provider that hangs answers again from this time on.
pub(super) const PROVIDER_BACK: Time = 60_000;
/// By this time every fault is over, and all that it set off should be too.
pub(super) const QUIET_FROM: Time = 200_000;
pub(super) const DAY: Time = 86_400_000;
/// With a limit, nothing at all may be left in the end.
pub(super) const PARKED_FOR: Time = 90 * DAY;
pub(super) const NEVER: Time = Time::MAX;

/// A record of this size or more is large.
pub(super) const LARGE: usize = 400;
pub(super) const MAX_RESPONSE_BYTES: usize = 2 * LARGE;

pub(super) const KEYS: usize = 2;
/// If any key's handler has steps, this one's has.
const STEPPED_KEY: usize = 0;

pub(super) const PATH: &str = "POST /pay";
/// The process that has newer code than the others, if its route drifts.
pub(super) const DEPLOYED: usize = 1;

const MACHINES: usize = 3;

pub(super) struct Dice(Xoshiro256PlusPlus);

impl Dice {
    pub(super) fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    pub(super) fn below(&mut self, end: u64) -> u64 {
        self.0.random_range(0..end)
    }

    pub(super) fn percent(&mut self, chance: u64) -> bool {
        self.below(100) < chance
    }

    pub(super) fn index(&mut self, length: usize) -> usize {
        self.below(length as u64) as usize
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.index(choices.len())]
    }
}

#[derive(Clone, Debug)]
pub(super) struct Plan {
    /// For what is decided on the way: the fate of calls, and what clients and handlers do.
    pub(super) dice_seed: u64,
    pub(super) caps: Caps,
    pub(super) encrypts: bool,
    pub(super) withholds: bool,
    /// How many calls, and how many transactions, a process has at once, if that is limited.
    pub(super) places: Option<usize>,
    /// The share of all calls, in percent, that meet a fault of their own.
    pub(super) noise: u64,
    pub(super) keys: Vec<Key>,
    /// The last one meets no faults, and checks on the keys at the end.
    pub(super) processes: Vec<Process>,
    pub(super) outages: Vec<Outage>,
    pub(super) clients: Vec<Client>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Key {
    pub(super) handler: Handler,
    pub(super) wait: Time,
    pub(super) correction: Correction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Handler {
    Plain(OnCrash, OnStoreError),
    /// `binds` says that it also takes an `Attempt`.
    Tx {
        binds: bool,
    },
    Steps(Route),
}

/// A route whose handler has steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub(super) form: Form,
    /// Otherwise it starts with a `try_commit`.
    pub(super) starts_with_call: bool,
    /// Its steps fail more often, hang and race timers, and its code does anything with their errors.
    pub(super) is_careless: bool,
    /// The process [`DEPLOYED`] has a step more, and does not declare it.
    pub(super) drifts: bool,
    /// The handler tries another step when its charge has failed.
    pub(super) branches: bool,
    /// Charges land, and none is answered.
    pub(super) provider_hangs: bool,
    /// Charges land late, and show in the search later still.
    pub(super) provider_lags: bool,
    pub(super) has_operator: bool,
    /// Each of its saga's methods waits for the bank, for so long at most.
    pub(super) wait_limit: Option<Time>,
    /// Its saga has a subject, which webhooks wake.
    pub(super) has_subject: bool,
    /// The other key has this route too, and so the same subject.
    pub(super) has_rival: bool,
    pub(super) is_cancelled: bool,
    pub(super) deadline: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    /// The handler calls its steps itself.
    Simple,
    Saga,
    SagaWithThen,
}

#[derive(Clone, Debug)]
pub(super) struct Process {
    pub(super) life: Range<Time>,
    /// Whether its connections are closed when it dies. After a power cut they are not.
    pub(super) closes_connections: bool,
    pub(super) freeze: Range<Time>,
    pub(super) ttl: Time,
}

/// A time in which calls meet the same fate.
#[derive(Clone, Debug)]
pub(super) struct Outage {
    /// `None` for all of them.
    pub(super) process: Option<usize>,
    pub(super) during: Range<Time>,
    pub(super) fate: Fate,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Client {
    pub(super) key: usize,
    /// Stands for the request's content, and so for its fingerprint.
    pub(super) content: u8,
    pub(super) starts: Time,
    pub(super) tries: u8,
    /// Where its first try goes, unless that is left to the dice.
    pub(super) process: Option<usize>,
}

impl Plan {
    pub(super) fn new(seed: u64) -> Self {
        let dice = &mut Dice::new(seed);
        let tight = Caps {
            detached_handlers: 1,
            pending_writes: Load { jobs: 1 + dice.index(2), bytes: LARGE * dice.pick(&[1, 2]) },
            withdrawals: 1,
        };
        let mut keys: Vec<_> = (0..KEYS).map(|_| Key::new(dice)).collect();
        if dice.percent(40) {
            keys[STEPPED_KEY].handler = Handler::Steps(Route::new(dice));
        } else if dice.percent(35) {
            let route = Route::checkout(dice);
            keys[..if route.has_rival { KEYS } else { 1 }]
                .iter_mut()
                .for_each(|key| key.handler = Handler::Steps(route));
        }
        let mut processes = Process::all(dice);
        let places = dice.percent(20).then(|| 1 + dice.index(2));
        let crowd = if places.is_some() { 10 } else { 4 };
        let mut clients: Vec<_> =
            (0..2 + dice.below(crowd)).map(|_| Client::new(dice, keys.len())).collect();
        // Few freezes would fall between two steps by chance.
        let is_among_steps =
            matches!(keys[STEPPED_KEY].handler, Handler::Steps(_)) && dice.percent(15);
        if is_among_steps || dice.percent(12) {
            // One process freezes while it holds a key, and a rival comes when the lease is over.
            let (key, delays) = match is_among_steps {
                true => (STEPPED_KEY, [100, 100, 100, 400]),
                false => (clients[0].key, [3, 3, 100, 400]),
            };
            let first = Client { key, process: Some(0), ..clients[0] };
            let frozen = first.starts + dice.pick(&delays);
            processes[0].freeze = frozen..frozen + 2 * LEASE;
            let rival = Client { starts: frozen + LEASE + 200, process: Some(1), ..first };
            clients.splice(..1, [first, rival]);
        }
        Self {
            dice_seed: dice.below(u64::MAX),
            caps: if dice.percent(25) { tight } else { Caps::DEFAULT },
            encrypts: cfg!(feature = "encryption") & dice.percent(10),
            withholds: dice.percent(15),
            noise: dice.pick(&[0, 0, 5, 25]),
            outages: (0..dice.below(4)).map(|_| Outage::new(dice, processes.len() - 1)).collect(),
            places,
            clients,
            keys,
            processes,
        }
    }

    pub(super) fn inspector(&self) -> usize {
        self.processes.len() - 1
    }

    pub(super) fn route(&self) -> Option<Route> {
        match self.keys[STEPPED_KEY].handler {
            Handler::Steps(route) => Some(route),
            _ => None,
        }
    }

    pub(super) fn stepped_keys(&self) -> impl Iterator<Item = usize> {
        (0..KEYS).filter(|key| matches!(self.keys[*key].handler, Handler::Steps(_)))
    }

    pub(super) fn policy(&self, key: usize, process: usize) -> Policy {
        let mut policy = Policy {
            ttl: Duration::from_millis(self.processes[process].ttl),
            lease: Duration::from_millis(LEASE),
            wait: Duration::from_millis(self.keys[key].wait),
            correction: self.keys[key].correction,
            ..Policy::DEFAULT
        };
        if let Handler::Plain(on_crash, on_store_error) = self.keys[key].handler {
            (policy.on_crash, policy.on_store_error) = (on_crash, on_store_error);
        }
        if let Handler::Steps(route) = self.keys[key].handler {
            policy.deadline = Duration::from_millis(route.deadline);
        }
        policy
    }
}

impl Route {
    fn new(dice: &mut Dice) -> Self {
        Self {
            form: dice.pick(&[Form::Simple, Form::Saga, Form::SagaWithThen, Form::SagaWithThen]),
            is_careless: dice.percent(50),
            drifts: dice.percent(15),
            provider_lags: dice.percent(30),
            starts_with_call: dice.percent(50),
            branches: dice.percent(30),
            provider_hangs: dice.percent(10),
            has_operator: dice.percent(40),
            deadline: dice.pick(&[2_000, 8_000, 15_000]),
            wait_limit: None,
            has_subject: false,
            has_rival: false,
            is_cancelled: false,
        }
    }

    /// A saga that waits, or has a subject, or both.
    fn checkout(dice: &mut Dice) -> Self {
        let has_subject = dice.percent(85);
        Self {
            form: dice.pick(&[Form::Saga, Form::SagaWithThen]),
            wait_limit: (!has_subject || dice.percent(75))
                .then(|| dice.pick(&[1_500, 6_000, 12_000])),
            has_subject,
            has_rival: has_subject && dice.percent(50),
            is_cancelled: has_subject && dice.percent(45),
            ..Self::new(dice)
        }
    }

    /// How long the provider knows a key. As in life, the deadline leaves a margin.
    pub(super) fn provider_memory(self) -> Time {
        self.deadline + 10_000
    }
}

impl Key {
    fn new(dice: &mut Dice) -> Self {
        let handler = match dice.below(100) {
            0..30 => Handler::Plain(OnCrash::Retry, OnStoreError::Refuse),
            30..60 => Handler::Plain(OnCrash::Refuse, OnStoreError::Refuse),
            60..70 => Handler::Plain(OnCrash::Retry, OnStoreError::Run),
            _ => Handler::Tx { binds: dice.percent(50) },
        };
        let correction = if dice.percent(30) { Correction::Allow } else { Correction::Refuse };
        Self { handler, wait: dice.pick(&[0, 0, 0, 400]), correction }
    }
}

impl Process {
    /// A process that dies is followed by a new one, and the first machine never dies.
    fn all(dice: &mut Dice) -> Vec<Self> {
        let mut lives = Vec::new();
        for machine in 0..MACHINES {
            let dies = (machine > 0 && dice.percent(25)).then(|| 1 + dice.below(2 * BUSY_UNTIL));
            lives.push(0..dies.unwrap_or(NEVER));
            lives.extend(dies.map(|at| at + 500..NEVER));
        }
        let new = |life| Self {
            life,
            closes_connections: dice.percent(50),
            freeze: if dice.percent(25) { span(dice) } else { 0..0 },
            ttl: TTL * dice.pick(&[1, 1, 2]),
        };
        let inspector = Self { life: 0..NEVER, closes_connections: true, freeze: 0..0, ttl: TTL };
        lives.into_iter().map(new).chain([inspector]).collect()
    }
}

impl Outage {
    fn new(dice: &mut Dice, processes: usize) -> Self {
        let process = dice.percent(60).then(|| dice.index(processes));
        Self { process, during: span(dice), fate: Fate::random(dice) }
    }
}

impl Client {
    fn new(dice: &mut Dice, keys: usize) -> Self {
        let starts = bunch(dice);
        Self {
            key: dice.index(keys),
            content: 1 + u8::from(dice.percent(15)),
            starts,
            tries: dice.pick(&[1, 4, 4]),
            process: None,
        }
    }
}

/// Clients come in bunches, so that their claims race.
fn bunch(dice: &mut Dice) -> Time {
    dice.below(5) * BUSY_UNTIL / 5 + dice.below(4)
}

fn span(dice: &mut Dice) -> Range<Time> {
    let start = dice.below(BUSY_UNTIL);
    start..start + dice.pick(&[200, 900, 1_500, LEASE, 2 * LEASE, DETACHED_TIMEOUT + LEASE])
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { caps, encrypts, withholds, places, keys, processes, outages, .. } = self;
        writeln!(f, "{caps:?}, encrypts: {encrypts}, withholds: {withholds}, places: {places:?}")?;
        writeln!(f, "{keys:?}\n{outages:?}")?;
        processes.iter().enumerate().try_for_each(|(at, it)| writeln!(f, "process {at}: {it:?}"))
    }
}
