//! The contract of [`TransactionalStore`], as checks that run on any implementation.

use std::{marker::PhantomData, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::join;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{
    contract::{LONG, answer},
    operations_contract::probe::{FENCE, Known, Probe, beginning, state},
};
use crate::{
    engine::transaction::slot::{AnyTx, TransactionSlot},
    identity::RecordId,
    store::{
        Begun, Commit, Committed, Hold, Put, Source, Store, Transaction, TransactionalStore,
        operations::{Changed, Next, State},
    },
};

/// How long a commit waits for other calls. A database with one writer makes them wait for it.
const HEAD_START: Duration = Duration::from_secs(1);

/// Checks that `store` keeps the contract of [`TransactionalStore`], and panics with the rule that
/// it breaks. That includes the commit of a checkpoint, if it has operations.
///
/// `insert` adds one row to a table of yours through the store's `Tx`, and `count` says how many
/// rows of that table another connection sees. The pool needs two connections.
///
/// ```no_run
/// # #[cfg(feature = "postgres")]
/// # async fn example(pool: sqlx::PgPool) {
/// use idem_runtime::{PostgresStore, Tx, testing::check_transactions};
///
/// let insert = async |tx: &mut Tx| {
///     sqlx::query("INSERT INTO ledger DEFAULT VALUES").execute(&mut **tx).await.unwrap();
/// };
/// let count = async || {
///     sqlx::query_scalar("SELECT count(*) FROM ledger").fetch_one(&pool).await.unwrap()
/// };
/// check_transactions(PostgresStore::new(pool.clone()), insert, count).await;
/// # }
/// ```
pub async fn check_transactions<X: AnyTx>(
    store: impl Store,
    insert: impl AsyncFn(&mut X),
    count: impl AsyncFn() -> i64,
) {
    let rows = count().await;
    let mut suite = Suite { store: Arc::new(store), insert, count, rows, tx: PhantomData };
    suite.writes_and_record_commit_together().await;
    suite.a_rollback_or_a_drop_leaves_nothing().await;
    suite.a_held_id_is_locked().await;
    suite.a_record_can_commit_without_the_writes().await;
    suite.a_prefix_guards_the_hold().await;
    suite.a_record_in_the_way_fails_the_commit().await;
    if let Some(probe) = Probe::of(&suite.store) {
        suite.writes_and_checkpoint_commit_together(&probe).await;
        suite.a_taken_position_fails_the_commit(&probe).await;
        suite.a_checkpoint_commits_while_its_state_changes(&probe).await;
        suite.a_commit_or_a_fence_wins(&probe).await;
        probe.clean_up().await;
    }
}

struct Suite<S, I, C, X> {
    store: Arc<S>,
    insert: I,
    count: C,
    /// How many rows there should be.
    rows: i64,
    tx: PhantomData<X>,
}

fn new_id() -> RecordId {
    RecordId::from_bytes(rand::random())
}

fn hold(id: RecordId, replaces: Option<&'static [u8]>) -> Option<Hold> {
    Some(Hold { id, replaces: replaces.map(Bytes::from_static) })
}

fn commit(id: RecordId, replaces: Option<&'static [u8]>) -> Commit {
    commit_for(LONG, id, replaces)
}

fn commit_for(lifetime: Duration, id: RecordId, replaces: Option<&'static [u8]>) -> Commit {
    let (record, replaces) = (Arc::from(*b"new"), replaces.map(Bytes::from_static));
    Commit { what: Committed::Record { id, record, lifetime, replaces }, undo_writes: false }
}

fn checkpoint(known: Known, position: u32) -> Commit {
    Commit { what: Committed::Checkpoint(known.checkpoint(position, b"step")), undo_writes: false }
}

/// Commits once `calls` have ended or had their `head_start`. Says whether the commit succeeded.
async fn commit_behind<T>(
    transaction: Box<dyn Transaction>,
    commit: Commit,
    head_start: Duration,
    calls: impl Future<Output = T>,
) -> (bool, T) {
    let ended = Notify::new();
    let commit = async {
        if !head_start.is_zero() {
            let _ = timeout(head_start, ended.notified()).await;
        }
        transaction.commit(Some(commit)).await.is_ok()
    };
    let calls = async {
        let value = calls.await;
        ended.notify_one();
        value
    };
    join(commit, calls).await
}

impl<S: Store, I: AsyncFn(&mut X), C: AsyncFn() -> i64, X: AnyTx> Suite<S, I, C, X> {
    async fn begin(&self, hold: Option<Hold>) -> Begun {
        let store: &dyn TransactionalStore =
            self.store.transactions().expect("`Store::transactions` must lend transactions");
        answer("begin", || store.begin(hold.clone(), LONG)).await
    }

    /// A transaction in which one row has been inserted.
    async fn with_row(&self, hold: Option<Hold>) -> Box<dyn Transaction> {
        let Begun::Open(transaction) = self.begin(hold).await else {
            panic!("a transaction must begin when nothing is in the way");
        };
        let (slot, mut tx) = TransactionSlot::with_tx::<X>();
        assert!(slot.fill(transaction), "the transaction's handle must be that of the `Tx`");
        (self.insert)(&mut tx).await;
        drop(tx);
        slot.recall().expect("the `Tx` was dropped")
    }

    async fn plant(&self, id: RecordId) {
        let record = Arc::from(*b"old");
        answer("write", || self.store.write(Put::new(id, &record, LONG))).await;
    }

    async fn expect(&mut self, new_rows: i64, id: RecordId, record: Option<&[u8]>, rule: &str) {
        self.rows += new_rows;
        let found =
            answer("read", || self.store.read(id, Source::Any)).await.map(|entry| entry.record);
        assert_eq!(((self.count)().await, found.as_deref()), (self.rows, record), "{rule}");
    }

    async fn writes_and_record_commit_together(&mut self) {
        let id = new_id();
        let transaction = self.with_row(hold(id, None)).await;
        self.expect(0, id, None, "nothing must show before the commit").await;
        transaction.commit(Some(commit(id, None))).await.expect("the commit failed");
        self.expect(1, id, Some(b"new"), "the writes and the record must commit").await;
        let is_found = matches!(
            self.begin(hold(id, None)).await,
            Begun::Found(entry) if entry.record == "new" && (LONG / 2..=LONG).contains(&entry.remaining)
        );
        assert!(is_found, "a live record must block a hold, and be returned with its lifetime");

        let id = new_id();
        self.with_row(None).await.commit(None).await.expect("the commit failed");
        self.expect(1, id, None, "a transaction without a record must commit").await;
        let for_a_year = commit_for(Duration::from_hours(365 * 24), id, None);
        self.with_row(None).await.commit(Some(for_a_year)).await.expect("the commit failed");
        self.expect(1, id, Some(b"new"), "a record must commit without a hold").await;
    }

    async fn a_rollback_or_a_drop_leaves_nothing(&mut self) {
        let id = new_id();
        self.with_row(hold(id, None)).await.rollback().await.expect("the rollback failed");
        drop(self.with_row(hold(id, None)).await);
        let deadline = Instant::now() + LONG / 2;
        let transaction = loop {
            match self.begin(hold(id, None)).await {
                Begun::Open(transaction) => break transaction,
                _ => assert!(Instant::now() < deadline, "a dropped transaction must free its id"),
            }
            sleep(Duration::from_millis(5)).await;
        };
        transaction.commit(None).await.expect("the commit failed");
        self.expect(0, id, None, "a rollback or a drop must undo the writes").await;
    }

    async fn a_held_id_is_locked(&mut self) {
        let id = new_id();
        let holder = self.with_row(hold(id, None)).await;
        let is_locked = matches!(self.begin(hold(id, None)).await, Begun::Locked);
        assert!(is_locked, "an id that another transaction holds must be reported as locked");
        holder.rollback().await.expect("the rollback failed");
    }

    async fn a_record_can_commit_without_the_writes(&mut self) {
        let id = new_id();
        let alone = Commit { undo_writes: true, ..commit(id, None) };
        self.with_row(hold(id, None)).await.commit(Some(alone)).await.expect("the commit failed");
        self.expect(0, id, Some(b"new"), "`undo_writes` must commit the record alone").await;
    }

    async fn a_prefix_guards_the_hold(&mut self) {
        let id = new_id();
        self.plant(id).await;
        let is_found = matches!(self.begin(hold(id, Some(b"ld"))).await, Begun::Found(_));
        assert!(is_found, "a record that does not start with `replaces` must block a hold");
        let transaction = self.with_row(hold(id, Some(b"ol"))).await;
        transaction.commit(Some(commit(id, Some(b"ol")))).await.expect("the commit failed");
        let rule = "a record that starts with `replaces` must be replaced";
        self.expect(1, id, Some(b"new"), rule).await;
    }

    async fn a_record_in_the_way_fails_the_commit(&mut self) {
        let id = new_id();
        self.plant(id).await;
        let rule = "a live record must fail a commit, and undo its writes";
        for replaces in [None, Some(&b"ld"[..])] {
            let committed = self.with_row(None).await.commit(Some(commit(id, replaces))).await;
            assert!(committed.is_err(), "{rule}");
            self.expect(0, id, Some(b"old"), rule).await;
        }
    }

    async fn expect_steps(
        &mut self,
        new_rows: i64,
        probe: &Probe<S>,
        known: Known,
        steps: &[&str],
        rule: &str,
    ) {
        self.rows += new_rows;
        assert_eq!(probe.loaded(known).await.checkpoints, steps, "{rule}");
        assert_eq!((self.count)().await, self.rows, "{rule}");
    }

    async fn writes_and_checkpoint_commit_together(&mut self, probe: &Probe<S>) {
        let known = probe.start(beginning(state())).await;
        self.with_row(None)
            .await
            .commit(Some(checkpoint(known, 0)))
            .await
            .expect("the commit failed");
        self.expect_steps(1, probe, known, &["step"], "the writes and the checkpoint must commit")
            .await;
        let rule = "a commit must leave the version, and take its position as `append` does";
        assert_eq!(probe.save(&known.adding(0, &[FENCE])).await, Changed::Conflict, "{rule}");
        assert_eq!(probe.append(known, 0, b"other").await, Changed::Conflict, "{rule}");
        assert_eq!(probe.append(known, 1, b"other").await, Changed::Done, "{rule}");

        let alone = Commit { undo_writes: true, ..checkpoint(known, 2) };
        self.with_row(None).await.commit(Some(alone)).await.expect("the commit failed");
        let rule = "`undo_writes` must commit the checkpoint alone";
        self.expect_steps(0, probe, known, &["step", "other", "step"], rule).await;
        probe.end(known.saving(state())).await;
        self.expect_steps(0, probe, known, &[], "`finish` must delete what a commit stored").await;
    }

    async fn a_taken_position_fails_the_commit(&mut self, probe: &Probe<S>) {
        let known = probe.start(beginning(state())).await;
        let known = probe.change(known.adding(0, &[b"step", FENCE])).await;
        let rule = "a fence or a checkpoint, even of the same bytes, must fail a commit";
        for position in [0, 1] {
            let committed =
                self.with_row(None).await.commit(Some(checkpoint(known, position))).await;
            assert!(committed.is_err(), "{rule}");
            self.expect_steps(0, probe, known, &["step", ""], rule).await;
        }
        probe.end(known.adding(2, &[FENCE])).await;
        let rule = "a fence must keep its position through `finish`, and fail a commit";
        for position in [1, 2] {
            let committed =
                self.with_row(None).await.commit(Some(checkpoint(known, position))).await;
            assert!(committed.is_err(), "{rule}");
            self.expect_steps(0, probe, known, &["", ""], rule).await;
        }
    }

    async fn a_checkpoint_commits_while_its_state_changes(&mut self, probe: &Probe<S>) {
        let leased =
            || State { next: Next::Leased { queue: rand::random(), lease: LONG }, ..state() };
        let known = probe.start(beginning(leased())).await;
        let transaction = self.with_row(None).await;
        let calls = async {
            let renewed = probe.renew(known, LONG).await;
            (renewed, probe.save(&known.saving(leased())).await)
        };
        let results = commit_behind(transaction, checkpoint(known, 0), HEAD_START, calls).await;
        let rule = "a checkpoint must commit while its operation is renewed and saved";
        assert_eq!(results, (true, (Changed::Done, Changed::Done)), "{rule}");
        self.expect_steps(1, probe, known, &["step"], rule).await;
    }

    async fn a_commit_or_a_fence_wins(&mut self, probe: &Probe<S>) {
        let head_starts = [0, 0, 0, 0, 1, 1, 2, 4].map(Duration::from_millis);
        for head_start in head_starts.into_iter().chain([HEAD_START]) {
            let known = probe.start(beginning(state())).await;
            let (transaction, fence) = (self.with_row(None).await, known.adding(0, &[FENCE]));
            // A `save` that gives `Busy` is sent again.
            let (has_committed, fenced) =
                commit_behind(transaction, checkpoint(known, 0), head_start, probe.save(&fence))
                    .await;
            let rule = "of a commit and a fence at its position, one must win and the other change nothing";
            let (expected, version, step) = if has_committed {
                (Changed::Conflict, known.version, "step")
            } else {
                (Changed::Done, fence.state.version, "")
            };
            assert_eq!(
                (fenced, probe.loaded(known).await.stored.version),
                (expected, version),
                "{rule}"
            );
            self.expect_steps(has_committed.into(), probe, known, &[step], rule).await;
        }
    }
}
