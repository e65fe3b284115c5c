//! What an operator sees of a saga after a crash, and verbs that meet a later phase or a lost reply.

use idem_runtime::{
    Idempotency, MemoryStore, Refusal,
    operations::{Filter, MendError},
};
use tokio::time::{Instant, sleep};

use super::{
    HOUR, MINUTE, SECOND, SOON,
    shop::{Bank, CAREFUL, Run, Shop},
};
use crate::engine::scripted::{DENIED, DOWN, Fault, Scripted};

#[tokio::test(start_paused = true)]
async fn a_crash_leaves_a_call_in_doubt_that_goes_stale_unless_it_is_given_a_value() {
    let (bank, (store, cut_off)) = (Bank::default(), Scripted::new());
    bank.set(|rules| rules.held.insert("receipt"));
    Shop::open(cut_off, &bank).pay_briefly("7", "K").await.ran(201);
    bank.has_had("receipt", 1).await;
    store.on_writes(|_| DENIED);
    sleep(2 * MINUTE).await;

    let tool = store.healthy();
    let listed = tool.list(&Filter::default()).await.unwrap().operations.remove(0);
    assert_eq!((listed.has_call_in_doubt, listed.has_stale_call), (true, true));
    let is_stale =
        async || tool.examine(&listed.seen.into()).await.unwrap().unwrap().summary.has_stale_call;
    assert!(is_stale().await);
    tool.operator("grace", "It was sent.").resolve(listed.seen, "receipt", &()).await.unwrap();
    assert!(!is_stale().await);
}

#[tokio::test(start_paused = true)]
async fn a_name_that_run_has_recorded_means_the_step_of_then_only_if_that_is_in_doubt() {
    let confirms: Run = |bank, steps| {
        Box::pin(async move {
            bank.call(steps, "receipt").await?;
            CAREFUL(bank, steps).await
        })
    };
    let bank = Bank::pending();
    let shop = Shop::with(Idempotency::default(), &bank, confirms);
    shop.pay("K").await.ran(202);
    bank.set(|rules| rules.failing.insert("receipt"));
    bank.approve();
    shop.order().wake().await.unwrap();
    sleep(SOON).await;

    let (operator, seen) = (shop.operator(), shop.seen().await);
    // The second is too long only with `then/` before it.
    for (step, cause) in [("ship", "cannot be changed"), (&"x".repeat(251), "255 bytes")] {
        let refused = operator.resolve(seen, step, &()).await;
        assert!(
            matches!(refused, Err(MendError::Invalid(why)) if why.contains(cause)),
            "{refused:?}"
        );
    }
    operator.resolve(seen, "receipt", &()).await.unwrap();
    let given = shop.unfinished().await.steps.pop().unwrap();
    assert_eq!((&*given.name, given.is_resolved), ("then/receipt", true));
}

#[tokio::test(start_paused = true)]
async fn a_verb_whose_reply_is_lost_is_done_once_the_store_confirms_it_wherever_the_saga_is() {
    // Three seconds outlast the first send and its resends.
    let outages = [(3 * SECOND, Ok(())), (HOUR, Err(MendError::Store(Refusal::StoreUnavailable)))];
    for (has_worker, (outage, outcome)) in outages.iter().flat_map(|it| [(false, it), (true, it)]) {
        let (bank, memory) = (Bank::pending(), MemoryStore::new());
        let shop = Shop::open(Idempotency::new(memory.clone()), &bank);
        shop.pay("K").await.ran(202);
        sleep(SECOND).await;
        let (seen, worker) = (shop.seen().await, has_worker.then_some(shop));

        let store = Scripted::around(memory);
        let (mut first, back_at) = (Some(Fault::LoseReply), Instant::now() + *outage);
        let later = move || if Instant::now() < back_at { DOWN } else { Fault::None };
        store.on_writes(move |_| first.take().unwrap_or_else(later));
        let operator = Idempotency::new(store.clone()).operator("grace", "Ticket 7");
        let lets_it_end = async {
            sleep(SOON).await;
            if let Some(shop) = &worker {
                shop.order().wake().await.unwrap();
            }
        };
        let (outcomes, ()) = tokio::join!(operator.many([seen]).undo(), lets_it_end);
        assert_eq!(outcomes.unwrap(), [(seen, outcome.clone())]);
        assert_eq!(bank.count("refund"), usize::from(has_worker));
    }
}
