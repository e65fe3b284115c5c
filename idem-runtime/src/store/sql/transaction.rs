//! Begins and ends a handler's transaction, in the same way on every driver.

use std::{any::Any, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, Either};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::{
    checkout::Checkout,
    database::{AnyDatabase, Database},
    dialect::{Finding, Sql},
    driver::{Driver, Isolation},
    pool::PATIENCE,
};
use crate::store::{Begun, Commit, Hold, Source, StoreError, Transaction};

#[derive(Clone)]
pub(super) struct Terms {
    pub(super) hold: Option<Hold>,
    pub(super) lease: Duration,
    pub(super) isolation: Option<Isolation>,
    /// One permit for each transaction that may be open.
    pub(super) places: Arc<Semaphore>,
    /// Locks to keep until the transaction has ended.
    pub(super) held: Option<Arc<dyn Send + Sync>>,
}

/// What is given back once a transaction has ended.
type Place = (OwnedSemaphorePermit, Option<Arc<dyn Send + Sync>>);

struct Open<D: Driver, L: Sql> {
    /// Present until the transaction ends.
    transaction: Option<(Checkout<D::Transaction>, Place)>,
    lease: Duration,
    database: Arc<Database<D, L>>,
}

pub(super) async fn begin<D: Driver, L: Sql>(
    database: Arc<Database<D, L>>,
    terms: Terms,
) -> Result<Begun, StoreError> {
    let opening = open(&database, &terms);
    let mut open = match &terms.hold {
        None => opening.await?,
        Some(hold) => match database.or_record(opening, hold.id, hold.replaces.as_deref()).await? {
            Either::Left(open) => open,
            Either::Right(found) => return Ok(Begun::Found(found)),
        },
    };
    let (sql, same_terms) = (Arc::clone(&database.sql), terms.clone());
    let look = async move { (sql.look(open.checkout(), &same_terms).await, open) };
    let (finding, open) = database.pool.background.finish(look).await;
    if let Ok(Finding::Free) = finding {
        return Ok(Begun::Open(open));
    }
    let rolled_back = open.rollback().await;
    let finding = finding?;
    rolled_back?;
    Ok(match (finding, terms.hold) {
        (Finding::Found(found), _) => Begun::Found(found),
        (Finding::Blocked, Some(Hold { id, replaces })) => {
            match database.read(id, Source::Primary).await? {
                Some(found) if replaces.is_none_or(|prefix| !found.record.starts_with(&prefix)) => {
                    Begun::Found(found)
                }
                _ => Begun::Locked,
            }
        }
        _ => Begun::Locked,
    })
}

async fn open<D: Driver, L: Sql>(
    database: &Arc<Database<D, L>>,
    terms: &Terms,
) -> Result<Box<Open<D, L>>, StoreError> {
    let Database { pool, sql, probed } = &**database;
    let Ok(Ok(place)) = timeout(PATIENCE, Arc::clone(&terms.places).acquire_owned()).await else {
        return Err(StoreError::Unreachable("`max_transactions` are open already".into()));
    };
    probed.get_or_try_init(|| async { sql.probe(&mut pool.checkout().await?).await }).await?;
    let id = terms.hold.as_ref().map(|hold| hold.id);
    let (place, lease, database) = ((place, terms.held.clone()), terms.lease, Arc::clone(database));
    let guard = move |begun| Box::new(Open { transaction: Some((begun, place)), lease, database });
    pool.begin(sql.begin(id, terms.isolation, lease), guard).await
}

async fn roll_back<D: Driver>(
    sql: &impl Sql,
    mut transaction: Checkout<D::Transaction>,
) -> Result<(), StoreError> {
    sql.prepare_rollback(&mut transaction).await?;
    transaction.rollback::<D>().await
}

impl<D: Driver, L: Sql> Open<D, L> {
    fn checkout(&mut self) -> &mut Checkout<D::Transaction> {
        &mut self.transaction.as_mut().expect("taken only as the transaction ends").0
    }

    /// The rollback happens even if this future is dropped.
    fn start_rollback(&mut self) -> Option<BoxFuture<'static, Result<(), StoreError>>> {
        let (transaction, place) = self.transaction.take()?;
        let sql = Arc::clone(&self.database.sql);
        Some(Box::pin(self.database.pool.background.finish(async move {
            let _place = place;
            roll_back::<D>(&*sql, transaction).await
        })))
    }
}

impl<D: Driver, L: Sql> Transaction for Open<D, L> {
    fn handle(&self) -> &dyn Any {
        self.transaction.as_ref().expect("taken only as the transaction ends").0.session()
    }

    fn handle_mut(&mut self) -> &mut dyn Any {
        self.checkout().session_mut()
    }

    fn time_limit(&self) -> Option<Duration> {
        (!L::ENDS_IDLE_TRANSACTIONS).then_some(self.lease)
    }

    fn commit(
        mut self: Box<Self>,
        record: Option<Commit>,
    ) -> BoxFuture<'static, Result<(), StoreError>> {
        let (mut transaction, place) = self.transaction.take().expect("it ends only once");
        let sql = Arc::clone(&self.database.sql);
        Box::pin(self.database.pool.background.finish(async move {
            let _place = place;
            if let Err(error) = sql.prepare_commit(&mut transaction, record).await {
                // The first error is the one to report.
                let _ = roll_back::<D>(&*sql, transaction).await;
                return Err(error);
            }
            transaction.commit::<D>().await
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
