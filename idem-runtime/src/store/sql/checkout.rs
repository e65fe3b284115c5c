//! A connection on loan from a pool, which goes back only if it is fit for the next caller.

use super::{
    driver::{Driver, Row, Session, Statement},
    error::{Classify, SqlError},
    pool::Place,
};
use crate::{identity::RecordId, store::StoreError};

/// Closes its connection if that went silent, leads to a demoted primary or is still in a
/// transaction. A pool would wait on the first for as long as TCP does, and would hand out the
/// others again.
pub(super) struct Checkout<S: Session> {
    /// Present until the drop.
    session: Option<S>,
    /// Its place in the store's own pool. A connection of the app's pool has none.
    place: Option<Place<S>>,
    classify: Classify,
    /// The last statement has had no answer, or one that the store does not understand.
    in_doubt: bool,
    read_only: bool,
    pub(super) in_transaction: bool,
    /// For a database whose transactions have names.
    pub(super) transaction_name: Option<RecordId>,
    /// The server's code for the last error.
    pub(super) last_code: Option<String>,
}

impl<S: Session> Checkout<S> {
    pub(super) fn of_pool(session: S, place: Place<S>, classify: Classify) -> Self {
        Self::new(session, Some(place), classify)
    }

    pub(super) fn of_transaction(session: S, name: RecordId, classify: Classify) -> Self {
        let mut checkout = Self::new(session, None, classify);
        checkout.transaction_name = Some(name);
        checkout
    }

    fn new(session: S, place: Option<Place<S>>, classify: Classify) -> Self {
        Self {
            session: Some(session),
            in_transaction: place.is_none(),
            place,
            classify,
            in_doubt: false,
            read_only: false,
            transaction_name: None,
            last_code: None,
        }
    }

    pub(super) fn session(&self) -> &S {
        self.session.as_ref().expect("taken only by the drop")
    }

    pub(super) fn session_mut(&mut self) -> &mut S {
        self.session.as_mut().expect("taken only by the drop")
    }

    pub(super) async fn fetch(&mut self, statement: Statement) -> Result<Vec<Row>, StoreError> {
        let result = self.sending().fetch(statement).await;
        self.answered(result)
    }

    pub(super) async fn fetch_first(
        &mut self,
        statement: Statement,
    ) -> Result<Option<Row>, StoreError> {
        Ok(self.fetch(statement).await?.into_iter().next())
    }

    /// The number in the first row, or zero.
    pub(super) async fn fetch_number(&mut self, statement: Statement) -> Result<i64, StoreError> {
        Ok(self.fetch_first(statement).await?.and_then(|row| row.number).unwrap_or(0))
    }

    pub(super) async fn execute(&mut self, statement: Statement) -> Result<u64, StoreError> {
        let result = self.sending().execute(statement).await;
        self.answered(result)
    }

    pub(super) async fn run_script(&mut self, sql: &str) -> Result<(), StoreError> {
        let result = self.sending().run_script(sql).await;
        self.answered(result)
    }

    pub(super) async fn commit<D: Driver<Transaction = S>>(
        &mut self,
        script: &str,
    ) -> Result<(), StoreError> {
        let result = D::commit(self.sending(), script).await;
        self.in_transaction = result.is_err();
        self.answered(result)
    }

    pub(super) async fn rollback<D: Driver<Transaction = S>>(mut self) -> Result<(), StoreError> {
        // A driver's rollback may return the connection to the pool. Closing it rolls back too.
        if self.read_only {
            return Ok(());
        }
        let result = D::rollback(self.sending()).await;
        self.in_transaction = result.is_err();
        self.answered(result)
    }

    /// The error for a server that turned out to refuse writes, although no statement failed.
    pub(super) fn refuses_writes(&mut self) -> StoreError {
        self.read_only = true;
        StoreError::ReadOnly("the server is a standby, or is set to be read-only".into())
    }

    fn sending(&mut self) -> &mut S {
        self.in_doubt = true;
        self.session_mut()
    }

    fn answered<T>(&mut self, result: Result<T, SqlError>) -> Result<T, StoreError> {
        let result = result.map_err(|error| {
            self.last_code = error.code().map(str::to_owned);
            error.in_statement(self.classify)
        });
        self.in_doubt = matches!(result, Err(StoreError::Interrupted(_) | StoreError::Failed(_)));
        self.read_only |= matches!(result, Err(StoreError::ReadOnly(_)));
        if let (Err(StoreError::Interrupted(_)), Some(place)) = (&result, &self.place) {
            place.close_idle();
        }
        result
    }
}

impl<S: Session> Drop for Checkout<S> {
    fn drop(&mut self) {
        let Some(session) = self.session.take() else { return };
        if let (true, Some(place)) = (self.read_only, &self.place) {
            place.close_idle();
        }
        if self.in_doubt || self.read_only || self.in_transaction {
            session.discard();
        } else if let Some(place) = self.place.take() {
            place.give_back(session);
        }
    }
}
