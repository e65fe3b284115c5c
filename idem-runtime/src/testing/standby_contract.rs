//! What a store must answer on a server that is read-only and out of date.

use std::{fmt::Debug, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::contract::{LONG, answer};
use crate::{
    identity::RecordId,
    store::{Condition, Hold, Priority, Put, Source, Store, StoreError, Write},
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
    fall_behind().await;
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
        refuses("a write to the index", || index.put(list, key, Arc::clone(&new), LONG)).await;
        refuses("a removal from the index", || index.delete(list, key)).await;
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
