//! How the two kinds of write differ while they wait for the one writer.

use super::{
    Sqlite,
    changes::{self, check_renewal},
    sidecar::Sidecar,
};
use crate::store::{
    StoreError, Write,
    operations::Changed,
    sql::{
        batch::Batched,
        checkout::Checkout,
        dialect::{Put, Sql},
        driver::Session,
        operations::{change::Change, dialect::OperationSql},
        pool::Lane,
        queue::{Outcome, Queueable},
    },
};

pub(super) trait WaitingWrite: Batched {
    /// The connection must hold the write lock.
    fn apply(
        self,
        sql: &Sqlite,
        connection: &mut Checkout<impl Session>,
    ) -> impl Future<Output = Outcome<Self>> + Send;

    /// Gives the answer if a read is enough for it. Otherwise a renewal extends its lease in the
    /// sidecar.
    fn try_without_lock(
        self,
        sql: &Sqlite,
        connection: &mut Checkout<impl Session>,
    ) -> impl Future<Output = Result<Option<Self::Answer>, StoreError>> + Send;

    /// Removes the extensions that this write has outdated. Call it once the write has committed.
    fn forget_extensions(&self, answer: &Self::Answer, sidecar: &Sidecar);
}

impl WaitingWrite for Put {
    async fn apply(self, sql: &Sqlite, connection: &mut Checkout<impl Session>) -> Outcome<Self> {
        sql.write(connection, self).await
    }

    async fn try_without_lock(
        self,
        sql: &Sqlite,
        connection: &mut Checkout<impl Session>,
    ) -> Result<Option<Write>, StoreError> {
        let live = sql.live(connection, self.id).await?;
        let stored = live.as_ref().map(|live| live.stored);
        let refusal = self.refusal(live.map(|live| live.entry));
        if let (None, Lane::Renewal, Some(stored)) = (&refusal, self.lane(), stored) {
            sql.sidecar(connection).await?.extend_record(self.id, stored, self.lifetime)?;
        }
        Ok(refusal)
    }

    fn forget_extensions(&self, answer: &Write, sidecar: &Sidecar) {
        if *answer == Write::Done {
            sidecar.forget_record(self.id);
        }
    }
}

impl WaitingWrite for Change {
    async fn apply(self, sql: &Sqlite, connection: &mut Checkout<impl Session>) -> Outcome<Self> {
        sql.change(connection, self).await
    }

    async fn try_without_lock(
        self,
        sql: &Sqlite,
        connection: &mut Checkout<impl Session>,
    ) -> Result<Option<Changed>, StoreError> {
        match self {
            Self::Renew { id, version, lease } => {
                let refusal = check_renewal(connection, id, version).await?;
                if refusal.is_none() {
                    sql.sidecar(connection).await?.extend_operation(id, version, lease)?;
                }
                Ok(refusal)
            }
            Self::Save(save) => {
                let stored = changes::version(connection, save.id).await?;
                Ok((stored == Some(save.state.version)).then_some(Changed::Done))
            }
            _ => Ok(None),
        }
    }

    fn forget_extensions(&self, answer: &Changed, sidecar: &Sidecar) {
        if *answer != Changed::Done || matches!(self, Self::Append { .. }) {
            return;
        }
        sidecar.forget_operation(self.id(), self.state().map(|state| state.version));
        if self.record().is_some() {
            sidecar.forget_record(self.id().key);
        }
    }
}
