//! Stores that are up but refuse writes or the login, and claims that end in doubt.

use std::time::Duration;

use idem_runtime::{
    KeyState, OnCrash, OnStoreError, Operation, Refusal, Scope, Store, StoreError,
    store::{Entry, Write},
};
use tokio::time::sleep;

use super::scripted::{DENIED, DOWN, Fault, Scripted, answer, release};

const READ_ONLY: Fault = Fault::Fail(|| StoreError::ReadOnly("a standby".into()));
const FULL: Fault = Fault::Fail(|| StoreError::Full);
const UNAVAILABLE: Result<String, Refusal> = Err(Refusal::StoreUnavailable);

fn operation() -> Operation {
    Operation::once(Scope::global(), "work", 1)
}

/// Starts work that takes an hour, and returns its record as it will look once the lease is over.
async fn running_and_lapsed(store: &Scripted) -> Entry {
    let work = store.healthy().once("work", 1).run(async {
        sleep(Duration::from_hours(1)).await;
        Ok::<_, ()>(String::new())
    });
    tokio::spawn(work);
    sleep(Duration::from_secs(1)).await;
    let id = store.healthy().record_id(&operation()).unwrap();
    Entry::new(
        store.read(id, idem_runtime::store::Source::Any).await.unwrap().unwrap().record,
        Duration::from_hours(23),
    )
}

#[tokio::test(start_paused = true)]
async fn replays_go_on_while_writes_are_refused_and_new_keys_leave_no_work() {
    for fault in [READ_ONLY, FULL] {
        let (store, idempotency) = Scripted::new();
        let once = |key| idempotency.once("work", key);
        answer(once(2), "first").await.unwrap();
        release(&idempotency).await;
        store.on_claims(fault);
        assert_eq!(answer(once(2), "again").await.unwrap(), "first");
        assert_eq!(answer(once(2).fingerprint(1), "again").await, Err(Refusal::KeyReused));
        for key in [1, 3] {
            assert_eq!(answer(once(key), "new").await, UNAVAILABLE);
        }
        sleep(Duration::from_secs(60)).await;
        assert_eq!(store.removals(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn running_unprotected_takes_an_outage_or_a_full_store_without_the_key() {
    let (store, idempotency) = Scripted::new();
    let run =
        |key, text| answer(idempotency.once("work", key).on_store_error(OnStoreError::Run), text);
    run(1, "first").await.unwrap();
    store.on_claims(FULL);
    assert_eq!(run(1, "again").await.unwrap(), "first");
    assert_eq!(run(2, "unprotected").await.unwrap(), "unprotected");
    store.on_claims(READ_ONLY);
    assert_eq!(run(1, "again").await.unwrap(), "first");
    assert_eq!(run(2, "unprotected").await, UNAVAILABLE);
    store.on_claims(DOWN);
    assert_eq!(run(2, "unprotected").await.unwrap(), "unprotected");
}

#[tokio::test(start_paused = true)]
async fn a_refusal_after_a_broken_connection_is_no_outage() {
    let refusals: [fn() -> StoreError; 2] =
        [|| StoreError::Denied("wrong password".into()), || StoreError::Rejected("no".into())];
    for refusal in refusals {
        let (store, idempotency) = Scripted::new();
        let once = || idempotency.once("work", 1).on_store_error(OnStoreError::Run);
        answer(once(), "first").await.unwrap();
        let mut first = Some(Fault::Fail(|| StoreError::Interrupted("broken pipe".into())));
        store.on_writes(move |_| first.take().unwrap_or(Fault::Fail(refusal)));
        assert_eq!(answer(once(), "again").await, UNAVAILABLE);
        idempotency.drain().await;
        assert!(store.removals() > 0, "the first send is still in doubt");
    }
}

#[tokio::test(start_paused = true)]
async fn a_standby_that_lags_causes_neither_a_424_nor_a_takeover() {
    let (store, idempotency) = Scripted::new();
    let stale = running_and_lapsed(&store).await;
    store.on_claims(READ_ONLY);
    let run = |choice| answer(idempotency.once("work", 1).on_crash(choice), "again");
    assert_eq!(run(OnCrash::Refuse).await, Err(Refusal::InProgress));

    // The standby has missed the renewals.
    sleep(Duration::from_secs(60)).await;
    store.answer_reads_with(stale);
    assert_eq!(run(OnCrash::Refuse).await, UNAVAILABLE);
    assert_eq!(run(OnCrash::Retry).await, UNAVAILABLE);
    store.heal();
    assert_eq!(run(OnCrash::Refuse).await, Err(Refusal::InProgress));
}

#[tokio::test(start_paused = true)]
async fn a_stale_read_does_not_end_a_lease_that_has_been_renewed_since() {
    let (store, idempotency) = Scripted::new();
    let stale = running_and_lapsed(&store).await;
    sleep(Duration::from_secs(60)).await;
    store.answer_reads_with(stale);
    assert_eq!(answer(idempotency.once("work", 1), "again").await, Err(Refusal::InProgress));
}

#[tokio::test(start_paused = true)]
async fn a_withdrawn_takeover_puts_the_vacancy_back() {
    let (store, idempotency) = Scripted::new();
    release(&idempotency).await;
    store.on_takeovers(Fault::Hold);
    assert_eq!(answer(idempotency.once("work", 1), "again").await, UNAVAILABLE);
    sleep(Duration::from_secs(1)).await;
    assert_eq!(store.deliver_held().await, [Write::Done]);
    sleep(Duration::from_secs(60)).await;
    let found = idempotency.inspect(&operation()).await.unwrap().unwrap();
    assert_eq!(found.state, KeyState::Released);
}

#[tokio::test(start_paused = true)]
async fn a_key_stays_forgotten_while_a_takeover_is_withdrawn() {
    for lands_late in [false, true] {
        let (store, idempotency) = Scripted::new();
        release(&idempotency).await;
        store.on_takeovers(Fault::Hold);
        assert_eq!(answer(idempotency.once("work", 1), "again").await, UNAVAILABLE);
        assert_eq!(idempotency.forget(&operation(), KeyState::Released).await, Ok(true));
        sleep(Duration::from_secs(1)).await;
        if lands_late {
            assert_eq!(store.deliver_held().await, [Write::Missing]);
        }
        sleep(Duration::from_secs(60)).await;
        assert_eq!(idempotency.inspect(&operation()).await, Ok(None));
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_stays_forgotten_if_the_store_repeats_the_calls_of_a_withdrawal() {
    let (store, idempotency) = Scripted::new();
    release(&idempotency).await;
    store.on_takeovers(Fault::Hold);
    assert_eq!(answer(idempotency.once("work", 1), "again").await, UNAVAILABLE);
    store.on_writes(|_| Fault::Repeat);
    assert_eq!(idempotency.forget(&operation(), KeyState::Released).await, Ok(true));
    sleep(Duration::from_secs(1)).await;
    assert_eq!(store.deliver_held().await, [Write::Missing]);
    sleep(Duration::from_secs(60)).await;
    assert_eq!(idempotency.inspect(&operation()).await, Ok(None));
}

#[tokio::test(start_paused = true)]
async fn the_withdrawal_of_a_takeover_that_never_landed_sends_nothing_that_could_undo_forget() {
    let (store, idempotency) = Scripted::new();
    release(&idempotency).await;
    store.on_takeovers(Fault::Fail(|| StoreError::Interrupted("broken pipe".into())));
    assert_eq!(answer(idempotency.once("work", 1), "again").await, UNAVAILABLE);
    store.on_next(b'f', [Fault::Hold]);
    sleep(Duration::from_secs(1)).await;
    assert_eq!(idempotency.forget(&operation(), KeyState::Released).await, Ok(true));
    store.deliver_held().await;
    assert_eq!(idempotency.inspect(&operation()).await, Ok(None));
}

#[tokio::test(start_paused = true)]
async fn a_withdrawal_backs_off_through_an_outage_until_detached_timeout() {
    for (outage, state) in [(290, KeyState::Released), (310, KeyState::Crashed)] {
        let (store, idempotency) = Scripted::new();
        release(&idempotency).await;
        let mut faults = [Fault::None, Fault::LoseReply].into_iter();
        store.on_writes(move |_| faults.next().unwrap_or(DENIED));
        assert_eq!(answer(idempotency.once("work", 1), "again").await, UNAVAILABLE);
        sleep(Duration::from_secs(10)).await;
        assert!(store.writes_of(0) < 40, "{}", store.writes_of(0));
        sleep(Duration::from_secs(outage - 10)).await;
        store.heal();
        sleep(Duration::from_secs(1)).await;
        assert_eq!(idempotency.inspect(&operation()).await.unwrap().unwrap().state, state);
    }
}

#[tokio::test(start_paused = true)]
async fn a_changed_request_learns_nothing_of_an_unstored_response_while_writes_are_refused() {
    let (store, idempotency) = Scripted::new();
    let idempotency = idempotency.max_response_bytes(1);
    let once = || idempotency.once("work", 1);
    answer(once(), "too large").await.unwrap();
    store.on_claims(READ_ONLY);
    assert!(matches!(answer(once(), "again").await, Err(Refusal::ResponseNotStored { .. })));
    assert_eq!(answer(once().fingerprint(1), "again").await, Err(Refusal::KeyReused));
}

#[tokio::test(start_paused = true)]
async fn a_key_without_steps_can_be_forgotten_while_the_store_is_full() {
    let (store, idempotency) = Scripted::new();
    release(&idempotency).await;
    store.on_writes(|_| FULL);
    assert_eq!(idempotency.forget(&operation(), KeyState::Released).await, Ok(true));
}

#[tokio::test(start_paused = true)]
async fn a_claim_does_not_take_its_own_unconfirmed_write_for_a_duplicate() {
    let (store, idempotency) = Scripted::new();
    store.on_next(b'r', [Fault::LoseReply, READ_ONLY]);
    assert_eq!(answer(idempotency.once("work", 1), "first").await, UNAVAILABLE);
}
