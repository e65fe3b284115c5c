//! The public store of each of sqlx's databases, as a thin shell around `SqlStore`.

/// With `concurrent`, the database runs several transactions at once, and has settings for that.
macro_rules! sqlx_store {
    ($(#[$docs:meta])* $name:ident($pool:ty), $schema:expr, concurrent) => {
        sqlx_store!($(#[$docs])* $name($pool), $schema);

        impl $name {
            /// Sets the isolation level of `Tx`. The default is the database's own.
            #[must_use]
            pub fn isolation(self, level: crate::store::sql::driver::Isolation) -> Self {
                Self(self.0.isolation(level))
            }

            /// Caps the connections that `Tx` holds: see
            /// [`SqlStore::max_transactions`](crate::store::sql::SqlStore::max_transactions).
            #[must_use]
            pub fn max_transactions(self, count: usize) -> Self {
                Self(self.0.max_transactions(count))
            }
        }
    };
    ($(#[$docs:meta])* $name:ident($pool:ty), $schema:expr) => {
        $(#[$docs])*
        ///
        /// The pool is the app's own, and serves only `Tx` and `commit` steps. For all else the
        /// store opens a few [connections of its own](Self::own_connections), which log in as the
        /// pool's do. From its first use, it [sweeps](Self::sweep) once a minute.
        #[derive(Clone)]
        pub struct $name(crate::store::sql::SqlStore);

        const _: () = {
            use std::fmt;

            use crate::{
                identity::RecordId,
                store::{
                    Admission, Entry, Index, Put, Source, Store, StoreError, TransactionalStore, Write,
                    connect_error::{ConnectError, in_time},
                    sql::{SqlStore, sqlx::SqlxDriver},
                },
            };

            impl $name {
                /// The SQL that [`migrate`](Self::migrate) runs, for apps that run their own
                /// migrations.
                pub const SCHEMA: &str = $schema;

                /// A store in tables whose names start with `idempotency_`. The pool's connections
                /// must find them under those names.
                pub fn new(pool: $pool) -> Self {
                    Self(SqlStore::new(Self::driver(pool)))
                }

                /// Sets how many connections the store may open beside the pool: see
                /// [`SqlStore::own_connections`].
                #[must_use]
                pub fn own_connections(self, count: usize) -> Self {
                    Self(self.0.own_connections(count))
                }

                /// The driver beneath this store, for an adapter whose library is built on sqlx.
                pub fn driver(pool: $pool) -> impl crate::store::sql::Driver {
                    SqlxDriver::new(pool)
                }

                /// Creates the tables and indexes that are missing.
                ///
                /// Any number of instances may call it at once. It does not use
                /// `_sqlx_migrations`, and needs no right to create anything once the schema is
                /// there.
                pub async fn migrate(&self) -> Result<(), StoreError> {
                    self.0.migrate().await
                }

                /// Deletes what has expired, and returns how much: see [`SqlStore::sweep`].
                pub async fn sweep(&self) -> Result<u64, StoreError> {
                    self.0.sweep().await
                }

                /// Uses every right that the store needs, so that a standby, a role without them
                /// or an unfit pooler is found at start-up.
                pub async fn check(&self) -> Result<(), StoreError> {
                    self.0.check().await
                }

                /// The last steps of connecting.
                async fn prepared(self, store: &'static str) -> Result<Self, ConnectError> {
                    in_time(store, self.migrate()).await?;
                    in_time(store, self.check()).await?;
                    Ok(self)
                }
            }

            impl Store for $name {
                async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
                    self.0.write(put).await
                }

                async fn read(
                    &self,
                    id: RecordId,
                    source: Source,
                ) -> Result<Option<Entry>, StoreError> {
                    self.0.read(id, source).await
                }

                async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
                    self.0.remove(id, prefix).await
                }

                fn transactions(&self) -> Option<&dyn TransactionalStore> {
                    self.0.transactions()
                }

                fn admission(&self) -> Option<&Admission> {
                    self.0.admission()
                }

                fn index(&self) -> Option<&dyn Index> {
                    self.0.index()
                }

                fn operations(&self) -> Option<&dyn crate::store::Operations> {
                    self.0.operations()
                }
            }

            impl fmt::Debug for $name {
                fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                    f.debug_struct(stringify!($name))
                        .field("isolation", &self.0.isolation)
                        .finish_non_exhaustive()
                }
            }
        };
    };
}

pub(super) use sqlx_store;
