//! How much one sweep does.

use idem_runtime::{RedisStore, store::operations::Next};
use idem_tests::eventually;

use super::{
    HOUR, NOW, begin_all,
    faults::{Counter, refusing},
    id_in, state, unswept, version_of,
};

#[tokio::test]
async fn one_sweep_clears_a_backlog_and_does_not_spin_on_deletions_that_are_refused() {
    let redis = unswept().await;
    let (expired, kept) = ([0; 70].map(id_in), [1; 20].map(id_in));
    let writer = RedisStore::connect(&redis.url()).await.unwrap();
    begin_all(&writer, &kept, &state(Next::Deleted { after: HOUR })).await;
    // Their hints are due and they are not, as if their shard's clock were behind the index's.
    let [deletions]: [String; 1] = redis.run("KEYS idempotency:index:*:deletions").await.unwrap();
    let backdate = redis::cmd("ZUNIONSTORE").arg((&deletions, 1, &deletions, "WEIGHTS", 0)).take();
    assert_eq!(redis.query(&backdate).await, Ok(kept.len()));
    begin_all(&writer, &expired, &state(Next::Deleted { after: NOW })).await;
    drop(writer);

    let (batches, sweeps) = (Counter::default(), Counter::default());
    let (batch, sweep) = (batches.clone(), sweeps.clone());
    let store = refusing(&redis, move |command| {
        sweep.count(batch.count(command.is("chores")) && command.goes_to(2));
        // Under such a clock, settling would not put the hints off either.
        command.is("settle") && command.goes_to(1)
    })
    .await;
    // This loads the script, and starts the sweeper.
    assert!(version_of(&store, kept[0]).await.is_some());
    let () = redis.run("ACL SETUSER default +hscan").await.unwrap();
    let second = sweeps.get() + 2;
    let has_swept = async || {
        assert!(batches.get() < 16 * second + 50, "the sweep spins");
        (sweeps.get() >= second).then_some(())
    };
    eventually("a whole sweep is over", has_swept).await;
    for (ids, is_kept) in [(&expired[..], false), (&kept[..], true)] {
        for id in ids {
            assert_eq!(version_of(&store, *id).await.is_some(), is_kept);
        }
    }
}
