//! Begins and ends a handler's transaction, in the same way on every driver.

use std::{any::Any, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;

use super::{
    checkout::Checkout,
    database::{AnyDatabase, Database},
    dialect::{LockOutcome, Locks, Sql},
    driver::{Driver, Isolation},
};
use crate::{
    identity::RecordId,
    store::{Begun, Commit, Hold, Source, StoreError, Transaction},
};

#[derive(Clone)]
pub(super) struct BeginOptions {
    pub(super) hold: Option<Hold>,
    pub(super) lease: Duration,
    pub(super) isolation: Option<Isolation>,
}

struct Open<D: Driver, L: Sql> {
    /// Present until the transaction ends.
    transaction: Option<(Checkout<D::Transaction>, Locks)>,
    lease: Duration,
    database: Arc<Database<D, L>>,
}

pub(super) async fn begin<D: Driver, L: Sql>(
    database: Arc<Database<D, L>>,
    options: BeginOptions,
) -> Result<Begun, StoreError> {
    database.probe().await?;
    let Some(locks) = L::lock_for_transaction(&database, options.hold.as_ref()).await? else {
        return Ok(Begun::Locked);
    };
    let opening = open(Arc::clone(&database), options.clone(), locks);
    let (open, outcome) = database.abandoned_transactions.finish(opening).await?;
    if let Ok(LockOutcome::Free) = outcome {
        return Ok(Begun::Open(open));
    }
    let rolled_back = open.rollback().await;
    let outcome = outcome?;
    rolled_back?;
    Ok(match (outcome, options.hold) {
        (LockOutcome::Found(found), _) => Begun::Found(found),
        (LockOutcome::Blocked, Some(hold)) => {
            let found = database.read(hold.id, Source::Primary).await?;
            found.filter(|it| hold.is_blocked_by(it)).map_or(Begun::Locked, Begun::Found)
        }
        _ => Begun::Locked,
    })
}

/// Waits for a connection of the app's pool, begins on it, and tries to hold the id.
async fn open<D: Driver, L: Sql>(
    database: Arc<Database<D, L>>,
    options: BeginOptions,
    (until_begun, until_ended): (Locks, Locks),
) -> Result<(Box<Open<D, L>>, Result<LockOutcome, StoreError>), StoreError> {
    let (sql, name) = (Arc::clone(&database.sql), RecordId::from_bytes(rand::random()));
    let begun = database.driver.begin(&sql.begin(name, &options)?).await;
    drop(until_begun);
    let begun = begun.map_err(|error| error.in_beginning(L::classify))?;
    let mut transaction = Checkout::of_transaction(begun, name, L::classify);
    let outcome = sql.look(&mut transaction, &options).await;
    let transaction = Some((transaction, until_ended));
    Ok((Box::new(Open { transaction, lease: options.lease, database }), outcome))
}

async fn commit<D: Driver, L: Sql>(
    sql: &L,
    transaction: &mut Checkout<D::Transaction>,
    record: Option<Commit>,
) -> Result<(), StoreError> {
    let script = sql.prepare_commit(transaction, record).await?;
    transaction.commit::<D>(&script).await.map_err(|error| match &transaction.last_code {
        Some(code) => L::explain_commit(code, error),
        None => error,
    })
}

async fn roll_back<D: Driver>(
    sql: &impl Sql,
    mut transaction: Checkout<D::Transaction>,
) -> Result<(), StoreError> {
    sql.prepare_rollback(&mut transaction).await?;
    transaction.rollback::<D>().await
}

impl<D: Driver, L: Sql> Open<D, L> {
    /// The rollback happens even if this future is dropped.
    fn start_rollback(&mut self) -> Option<BoxFuture<'static, Result<(), StoreError>>> {
        let (transaction, locks) = self.transaction.take()?;
        let sql = Arc::clone(&self.database.sql);
        Some(Box::pin(self.database.abandoned_transactions.finish(async move {
            let _locks = locks;
            roll_back::<D>(&*sql, transaction).await
        })))
    }
}

impl<D: Driver, L: Sql> Transaction for Open<D, L> {
    fn handle(&self) -> &dyn Any {
        self.transaction.as_ref().expect("taken only as the transaction ends").0.session()
    }

    fn handle_mut(&mut self) -> &mut dyn Any {
        self.transaction.as_mut().expect("taken only as the transaction ends").0.session_mut()
    }

    fn time_limit(&self) -> Option<Duration> {
        (!L::ENDS_IDLE_TRANSACTIONS).then_some(self.lease)
    }

    fn commit(
        mut self: Box<Self>,
        record: Option<Commit>,
    ) -> BoxFuture<'static, Result<(), StoreError>> {
        let (mut transaction, locks) = self.transaction.take().expect("it ends only once");
        let sql = Arc::clone(&self.database.sql);
        Box::pin(self.database.abandoned_transactions.finish(async move {
            let _locks = locks;
            let committed = commit::<D, L>(&sql, &mut transaction, record).await;
            if committed.is_err() {
                // The first error is the one to report.
                let _ = roll_back::<D>(&*sql, transaction).await;
            }
            committed
        }))
    }

    fn rollback(mut self: Box<Self>) -> BoxFuture<'static, Result<(), StoreError>> {
        self.start_rollback().expect("it ends only once")
    }
}

impl<D: Driver, L: Sql> Drop for Open<D, L> {
    fn drop(&mut self) {
        drop(self.start_rollback());
    }
}
