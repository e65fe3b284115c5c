//! What a store must answer on a server that is read-only and out of date.

use std::{fmt::Debug, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{
    contract::{LONG, answer},
    operations_contract::probe::{FENCE, Known, Probe, beginning, new_key, record, state},
};
use crate::{
    identity::RecordId,
    store::{
        Condition, Hold, Priority, Put, Source, Store, StoreError, Write,
        operations::{Begin, Next, Operations, Save, State, Which},
    },
};

const PAUSE: Duration = Duration::from_millis(10);

/// Checks that a store never passes off a standby's stale record as the truth, and panics with the
/// rule that it breaks.
///
/// `standby` is the same kind of store as `primary`, on a read-only server that replicates from
/// it. The check waits until some records have arrived there, and then calls `fall_behind`, which
/// must stop the replication and leave the standby serving reads.
pub async fn check_standby(
    primary: impl Store,
    standby: impl Store,
    fall_behind: impl AsyncFnOnce(),
) {
    let primary = Arc::new(primary);
    let [changed, removed, added] = [(); 3].map(|()| RecordId::from_bytes(rand::random()));
    let (old, new): (Arc<[u8]>, Arc<[u8]>) = (Arc::from(*b"old"), Arc::from(*b"new"));
    let write = async |id, record| {
        let put = Put::new(id, record, 10 * LONG).condition(Condition::AbsentOrPrefix(b""));
        assert_eq!(answer("write", || primary.write(put)).await, Write::Done);
    };
    let stale = async |id| {
        answer("a read from any server", || standby.read(id, Source::Any)).await.map(|it| it.record)
    };

    let deadline = Instant::now() + LONG;
    for id in [changed, removed] {
        write(id, &old).await;
        while stale(id).await.is_none() {
            assert!(Instant::now() < deadline, "the standby never got the primary's record");
            sleep(PAUSE).await;
        }
    }
    let mut replicated = None;
    if let Some((probe, operations)) = Probe::of(&primary).zip(standby.operations()) {
        replicated = Some(Replicated::begin(probe, operations).await);
    }
    fall_behind().await;
    if let Some(replicated) = replicated {
        replicated.check().await;
    }
    write(changed, &new).await;
    write(added, &new).await;
    assert!(answer("remove", || primary.remove(removed, b"old")).await);

    for id in [changed, removed, added] {
        for prefix in [&b"old"[..], b"new"] {
            for (condition, priority) in [
                (Condition::Absent, Priority::New),
                (Condition::Prefix(prefix), Priority::Renewal),
                (Condition::Prefix(prefix), Priority::Outcome),
                (Condition::AbsentOrPrefix(prefix), Priority::Outcome),
            ] {
                let put = Put::new(id, &new, LONG).condition(condition).priority(priority);
                refuses(&format!("a write on {condition:?}"), || standby.write(put)).await;
            }
            refuses("a removal", || standby.remove(id, prefix)).await;
        }
        refuses("a read from the primary", || standby.read(id, Source::Primary)).await;
        if let Some(transactions) = standby.transactions() {
            for hold in [None, Some(Hold { id, replaces: None })] {
                let begin = async || transactions.begin(hold.clone(), LONG).await.map(drop);
                refuses("a transaction", begin).await;
            }
        }
        let rule = "the standby must still serve the records that it had when it fell behind";
        assert_eq!(stale(id).await.as_deref(), (id != added).then_some(&*old), "{rule}");
    }
    if let Some(index) = standby.index() {
        let (list, key) = rand::random();
        refuses("a write to the index", || index.put(list, key, Arc::clone(&new))).await;
        refuses("a removal from the index", || index.delete(list, key)).await;
    }
}

/// An operation that has reached the standby.
struct Replicated<'a, S> {
    primary: Probe<S>,
    standby: &'a dyn Operations,
    begin: Begin,
    queue: u64,
}

impl<'a, S: Store> Replicated<'a, S> {
    async fn begin(primary: Probe<S>, standby: &'a dyn Operations) -> Self {
        let queue = rand::random();
        let state = State { next: Next::Due { queue, after: Duration::ZERO }, ..state() };
        let begin = Begin { subject: Some(new_key()), ..beginning(state) };
        let which = Which::Id(primary.start(begin.clone()).await.id);
        let deadline = Instant::now() + LONG;
        while answer("a load from any server", || standby.load(which, Source::Any)).await.is_none()
        {
            assert!(Instant::now() < deadline, "the standby never got the primary's operation");
            sleep(PAUSE).await;
        }
        Self { primary, standby, begin, queue }
    }

    /// Sends writes that the stale copy would take, refuse, or know as an earlier send.
    async fn check(self) {
        let Self { primary, standby, begin, queue } = self;
        let old = Known::of(&begin);
        let new = primary.change(old.saving(State { holds_subject: false, ..state() })).await;
        let rival = Begin { subject: begin.subject, ..beginning(state()) };
        let added = primary.start(rival.clone()).await;
        for begin in [&begin, &rival, &Begin { id: old.id, ..beginning(state()) }] {
            refuses("`begin`", || standby.begin(begin.clone())).await;
        }
        for known in [old, new, added] {
            refuses("`append`", || standby.append(known.version, known.checkpoint(0, b"one")))
                .await;
            refuses("`renew`", || standby.renew(known.id, known.version, LONG)).await;
            let resend = Save { state: begin.state.clone(), ..known.taking_over() };
            for save in [known.adding(0, &[FENCE]), resend] {
                refuses("`save`", || standby.save(save.clone())).await;
                refuses("`finish`", || standby.finish(save.clone(), record(b"answer"))).await;
            }
            let subjects = begin.subject.map(Which::Subject);
            for which in [Which::Id(known.id), Which::Key(known.id.key)].into_iter().chain(subjects)
            {
                refuses("a load from the primary", || standby.load(which, Source::Primary)).await;
            }
        }
        for queue in [queue, !queue] {
            refuses("`claim`", || standby.claim(queue, 1, LONG)).await;
        }
        let stale =
            answer("a load from any server", || standby.load(Which::Id(old.id), Source::Any));
        let rule = "the standby must still serve the operations that it had when it fell behind";
        assert_eq!(stale.await.map(|it| it.stored.version), Some(old.version), "{rule}");
        primary.clean_up().await;
    }
}

/// A store may reconnect after each refusal, so a call that had no effect is sent again.
async fn refuses<T: Debug, F: Future<Output = Result<T, StoreError>>>(
    call: &str,
    send: impl Fn() -> F,
) {
    let deadline = Instant::now() + LONG;
    loop {
        match send().await {
            Err(StoreError::ReadOnly(_)) => return,
            Err(StoreError::Unreachable(_) | StoreError::Busy(_)) if Instant::now() < deadline => {
                sleep(PAUSE).await;
            }
            other => panic!("a standby must answer {call} with `ReadOnly`, and gave {other:?}"),
        }
    }
}
