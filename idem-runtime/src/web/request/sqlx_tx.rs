//! The `Tx` of each of sqlx's databases.

use std::ops::{Deref, DerefMut};

use axum::{extract::FromRequestParts, response::Response};
use http::request::Parts;

use crate::{
    engine::transaction::slot::{AnyTx, TxOf},
    store::sql::sqlx::SqlxTransaction,
};

macro_rules! sqlx_tx {
    ($(#[$docs:meta])* $database:ty => $connection:ty) => {
        use super::*;

        $(#[$docs])*
        pub struct Tx(TxOf<SqlxTransaction<$database>>);

        impl Tx {
            /// The transaction itself, for a function that takes a `&mut sqlx::Transaction`. It
            /// stays the attribute's to commit.
            pub fn as_transaction(&mut self) -> &mut sqlx::Transaction<'static, $database> {
                self.0.handle_mut().as_transaction()
            }
        }

        impl AnyTx for Tx {
            type Handle = SqlxTransaction<$database>;
        }

        impl From<TxOf<SqlxTransaction<$database>>> for Tx {
            fn from(tx: TxOf<SqlxTransaction<$database>>) -> Self {
                Self(tx)
            }
        }

        impl<S: Sync> FromRequestParts<S> for Tx {
            type Rejection = Response;

            async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Response> {
                TxOf::from_request_parts(parts, state).await.map(Self)
            }
        }

        impl Deref for Tx {
            type Target = $connection;

            fn deref(&self) -> &$connection {
                &self.0
            }
        }

        impl DerefMut for Tx {
            fn deref_mut(&mut self) -> &mut $connection {
                &mut self.0
            }
        }

        impl std::fmt::Debug for Tx {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }

        #[cfg(feature = "aide")]
        impl aide::OperationInput for Tx {}
    };
}

#[cfg(feature = "postgres")]
pub(crate) mod postgres {
    sqlx_tx! {
        /// An extractor for the PostgreSQL transaction that holds the request's key. What the
        /// handler writes through it commits exactly once, together with the stored response.
        ///
        /// ```
        /// # use axum::http::StatusCode;
        /// # use idem_runtime::{Tx, idempotent};
        /// #[idempotent(scope = "global")]
        /// async fn reload(mut tx: Tx) -> Result<StatusCode, StatusCode> {
        ///     sqlx::query("UPDATE balances SET cents = cents + 500")
        ///         .execute(&mut *tx)
        ///         .await
        ///         .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        ///     Ok(StatusCode::NO_CONTENT)
        /// }
        /// ```
        ///
        /// The store must be a [`PostgresStore`](crate::PostgresStore).
        ///
        #[doc = include_str!("tx.md")]
        sqlx::Postgres => sqlx::PgConnection
    }
}

/// `Tx` on MySQL and MariaDB.
#[cfg(feature = "mysql")]
pub mod mysql {
    sqlx_tx! {
        /// An extractor for the MySQL transaction that holds the request's key. What the handler
        /// writes to InnoDB tables through it commits exactly once, together with the stored
        /// response.
        ///
        /// The store must be a [`MySqlStore`](crate::MySqlStore). This is an XA transaction, so the
        /// server refuses whatever would commit it early, such as DDL, and every statement after a
        /// deadlock. Any other failed statement undoes only itself. `lease` is rounded up to seconds.
        ///
        #[doc = include_str!("tx.md")]
        sqlx::MySql => sqlx::MySqlConnection
    }
}

/// `Tx` on SQLite.
#[cfg(feature = "sqlite")]
pub mod sqlite {
    sqlx_tx! {
        /// An extractor for the SQLite transaction that holds the request's key. What the handler
        /// writes through it commits exactly once, together with the stored response.
        ///
        /// The store must be a [`SqliteStore`](crate::SqliteStore). The handler holds the file's one
        /// write lock, so it must not write through the pool, and is stopped once it has run for
        /// `lease`. Most failed statements undo only themselves. `Tx` replaces the connection's
        /// commit hook.
        ///
        #[doc = include_str!("tx.md")]
        sqlx::Sqlite => sqlx::SqliteConnection
    }
}
