//! What waits for a person stays until it is settled, with its steps.

use idem_runtime::{
    Idempotency, MemoryStore,
    operations::{Ending, Stage},
};
use tokio::time::sleep;

use super::{
    DAY, HOUR,
    bank::{Act, Bank},
    shop::*,
};
use crate::harness::Backend;

on_every_store!(a_payment_whose_key_is_lost_goes_on_from_its_steps);

async fn a_payment_whose_key_is_lost_goes_on_from_its_steps(backend: Backend) {
    let run: Work<_> = method!(|bank, steps| {
        step(bank, steps, "charge").await?;
        // The key is lost well before the next try.
        let ship = step(bank, steps, "ship").await;
        ship.map_err(|status| idem_runtime::Failure::retry_after(3 * super::SECOND, status))?;
        Ok(PAID)
    });
    let bank = Bank::default();
    let shop = Shop::open(backend.idempotency().await, &bank, Code { run, ..CAREFUL });
    bank.set("ship", Act::Gives(500));
    shop.pay().await.refused(503, "try_again");
    backend.lose(shop.idempotency.record_id(&payment()).unwrap()).await;
    // Its client may come back before recovery does.
    assert!([409, 503].contains(&shop.pay().await.status));
    bank.set("ship", Act::Works);
    assert_eq!(shop.ending().await.0, Ending::Finished);
    assert_eq!((shop.pay().await.status, bank.calls("charge").len()), (201, 1));
}

/// A payment whose receipt is parked, on an instance that has since been shut down.
async fn parked_in(store: &MemoryStore, set_up: impl Fn(Idempotency) -> Idempotency) -> Bank {
    let bank = Bank::default();
    let shop = Shop::open(set_up(Idempotency::new(store.clone())), &bank, CAREFUL);
    bank.set("receipt", Act::Gives(500));
    shop.pay().await.ran(201);
    sleep(4 * HOUR).await;
    shop.parked().await;
    bank
}

#[tokio::test(start_paused = true)]
async fn a_parked_payment_stays_for_years_and_a_raised_limit_reaches_it() {
    for limit in [None, Some(DAY)] {
        let store = MemoryStore::new();
        let bank =
            parked_in(&store, |it| limit.into_iter().fold(it, Idempotency::keep_parked_for)).await;
        for _ in 0..2 {
            tokio::time::advance(3620 * DAY).await;
            let shop = Shop::open(Idempotency::new(store.clone()), &bank, CAREFUL);
            sleep(HOUR).await;
            assert_eq!(shop.unfinished().await.unwrap().summary.stage, Stage::Parked);
        }
        bank.set("receipt", Act::Works);
        let shop = Shop::open(Idempotency::new(store), &bank, CAREFUL);
        shop.mend(async |operator, seen| operator.resume(seen).await).await;
        assert_eq!(shop.ending().await.0, Ending::Finished);
        assert_eq!(bank.effects(), "charge ship receipt");
    }
}
