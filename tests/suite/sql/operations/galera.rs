//! Operations on two Galera nodes that both take writes.

use std::time::Duration;

use futures_util::{StreamExt, future::join, stream};
use idem_runtime::{
    MySqlStore,
    store::operations::{
        Changed::{self, Conflict, Done, SubjectTaken},
        Next, Which,
    },
    testing::probe::{FENCE, HOUR, Known, Probe, beginning, new_key, record, state},
};
use idem_tests::Galera;
use sqlx::{Executor, MySqlPool, mysql::MySqlPoolOptions};

use super::{DUE, beginning_with, probe};

type Nodes = [Probe<MySqlStore>; 2];

async fn nodes(cluster: &Galera) -> Nodes {
    let stores = cluster.urls().map(|url| MySqlStore::new(MySqlPool::connect_lazy(&url).unwrap()));
    stores[0].migrate().await.unwrap();
    stores.map(probe)
}

/// Says whether it was the first.
#[track_caller]
fn one_won(answers: (Changed, Changed), refusal: Changed) -> bool {
    assert!([(Done, refusal), (refusal, Done)].contains(&answers), "{answers:?}");
    answers.0 == Done
}

async fn begins_race([a, b]: &Nodes) {
    // First for a new subject, and then for one that is no longer held.
    let subject = new_key();
    for _ in 0..2 {
        let begins = [(); 2].map(|()| {
            let mut begin = beginning_with(DUE);
            begin.subject = Some(subject);
            begin
        });
        let first = one_won(join(a.begin(&begins[0]), b.begin(&begins[1])).await, SubjectTaken);
        let (won, lost) = (&begins[usize::from(!first)], &begins[usize::from(first)]);
        assert_eq!(a.id_of(Which::Subject(subject)).await, Some(won.id));
        assert_eq!(b.loaded(Known::of(won)).await.checkpoints, ["value"]);
        assert_eq!(
            (a.id_of(Which::Id(lost.id)).await, b.read_key(lost.id.key).await),
            (None, None)
        );
        let mut freed = state();
        freed.holds_subject = false;
        a.change(Known::of(won).saving(freed)).await;
    }
    let (one, mut other) = (beginning(state()), beginning(state()));
    (other.id.key, other.id.number, other.record) = (one.id.key, 2, record(b"other"));
    let won =
        if one_won(join(a.begin(&one), b.begin(&other)).await, Conflict) { one } else { other };
    assert!(a.key_has(won.id.key, &won.record).await);
    assert_eq!(b.id_of(Which::Key(won.id.key)).await, Some(won.id));
}

async fn saves_race([a, b]: &Nodes) {
    let known = a.start(beginning(state())).await;
    let saves = [known.adding(0, &[FENCE]), known.saving(state())];
    let answer = record(b"answer");
    let saved = one_won(join(a.save(&saves[0]), b.finish(&saves[1], &answer)).await, Conflict);
    let loaded = b.loaded(known).await;
    assert_eq!(loaded.stored.version, saves[usize::from(!saved)].state.version);
    assert_eq!(loaded.checkpoints.len(), usize::from(saved));
    assert_eq!(a.key_has(known.id.key, &answer).await, !saved);
}

/// The two write no checkpoint in common, so only the operation's row can keep them apart.
async fn an_append_races_a_finish([a, b]: &Nodes) {
    let known = a.start(beginning(state())).await;
    let _ = join(a.append(known, 0, b"value"), b.end(known.saving(state()))).await;
    assert_eq!(a.loaded(known).await.checkpoints.len(), 0);
}

async fn leases_race([a, b]: &Nodes) {
    let (mut begin, queue) = (beginning(state()), rand::random());
    begin.state.next = Next::Due { queue, after: Duration::ZERO };
    let known = a.start(begin).await;
    tokio::time::sleep(Duration::from_millis(2)).await;
    let claims = join(a.claim(queue, 1, HOUR), b.claim(queue, 1, HOUR)).await;
    assert_eq!([claims.0, claims.1].concat(), [known.id]);
    one_won(join(a.renew(known, HOUR), b.save(&known.taking_over())).await, Conflict);
}

#[tokio::test(flavor = "multi_thread")]
async fn of_writes_that_race_on_two_nodes_one_wins_whole_and_the_other_changes_nothing() {
    let cluster = Galera::start().await;
    let nodes = nodes(&cluster).await;
    let round = async |_| {
        begins_race(&nodes).await;
        saves_race(&nodes).await;
        an_append_races_a_finish(&nodes).await;
        leases_race(&nodes).await;
    };
    stream::iter(0..300).for_each_concurrent(3, round).await;
}

#[tokio::test]
async fn a_node_that_lags_gives_no_stale_operation() {
    let cluster = Galera::start().await;
    let [ahead, behind] = nodes(&cluster).await;
    let known = ahead.start(beginning(state())).await;
    behind.loaded(known).await;
    let admin =
        MySqlPoolOptions::new().max_connections(1).connect_lazy(&cluster.urls()[1]).unwrap();
    admin.execute("FLUSH TABLES WITH READ LOCK").await.unwrap();
    let known = ahead.change(known.saving(state())).await;
    let catch_up = async {
        tokio::time::sleep(Duration::from_millis(500)).await;
        admin.execute("UNLOCK TABLES").await.unwrap();
    };
    let (loaded, appended, ()) =
        tokio::join!(behind.loaded(known), behind.append(known, 0, b"value"), catch_up);
    assert_eq!((loaded.stored.version, appended), (known.version, Done));
}
