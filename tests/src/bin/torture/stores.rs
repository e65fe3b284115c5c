//! The store that the servers share, and the faults that hit it.

use std::{fmt, time::Duration};

use clap::ValueEnum;
use idem_tests::{Deployment, Failover, MySql, Postgres, Process, Redis, eventually};
use tempfile::TempDir;
use tokio::time::sleep;

use crate::{faults::Fault, pair::Pair, sql};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Kind {
    Redis,
    Sentinel,
    Cluster,
    Postgres,
    /// PostgreSQL with a synchronous standby.
    Standby,
    Mysql,
    Sqlite,
    /// In the one server that there is then, which is never killed.
    Memory,
}

impl Kind {
    pub fn is_sql(self) -> bool {
        matches!(self, Self::Postgres | Self::Standby | Self::Mysql | Self::Sqlite)
    }

    /// Whether it is a Redis whose writes wait for a replica.
    pub fn is_replicated(self) -> bool {
        matches!(self, Self::Sentinel | Self::Cluster)
    }

    /// Whether the servers reach it at one address, where a proxy can stand.
    pub fn has_links(self) -> bool {
        matches!(self, Self::Redis | Self::Postgres | Self::Standby | Self::Mysql)
    }

    /// They come in this order, so that a short run has one of each.
    pub fn faults(self) -> &'static [Fault] {
        use Fault::*;
        match self {
            Self::Redis | Self::Postgres | Self::Mysql => &[RestartStore, FreezeStore, Burst],
            Self::Sentinel | Self::Standby => &[PlannedFailover, KillPrimary, FreezePrimary, Burst],
            Self::Cluster => &[MigrateSlots, PlannedFailover, KillPrimary, FreezePrimary, Burst],
            Self::Sqlite | Self::Memory => &[Burst],
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

pub enum Store {
    Redis(Redis),
    Replicated(Deployment),
    Postgres(Postgres),
    Pair(Box<Pair>),
    MySql(MySql),
    Sqlite(TempDir),
    Memory,
}

impl Store {
    pub async fn start(kind: Kind) -> Self {
        // Redis writes its log before it replies, so a kill loses nothing.
        let durable = "appendonly yes\nappendfsync no\nauto-aof-rewrite-percentage 0";
        let store = match kind {
            Kind::Redis => Self::Redis(Redis::configured(durable).await),
            Kind::Sentinel => Self::Replicated(Deployment::sentinel().await),
            Kind::Cluster => Self::Replicated(Deployment::cluster().await),
            Kind::Postgres => Self::Postgres(Postgres::start().await),
            Kind::Standby => Self::Pair(Box::new(Pair::start().await)),
            Kind::Mysql => Self::MySql(MySql::start().await),
            Kind::Sqlite => Self::Sqlite(TempDir::new().unwrap()),
            Kind::Memory => Self::Memory,
        };
        match store {
            Self::Postgres(_) | Self::Pair(_) => sql::postgres::prepare(&store.url()).await,
            Self::MySql(_) => sql::mysql::prepare(&store.url()).await,
            Self::Sqlite(_) => sql::sqlite::prepare(&store.url()).await,
            Self::Redis(_) | Self::Replicated(_) | Self::Memory => {}
        }
        store
    }

    pub fn url(&self) -> String {
        match self {
            Self::Redis(redis) => redis.url(),
            Self::Replicated(servers) => servers.url(),
            Self::Postgres(postgres) => postgres.url(),
            Self::Pair(pair) => pair.url.clone(),
            Self::MySql(mysql) => mysql.url(),
            Self::Sqlite(files) => format!("sqlite://{}/idem.db?mode=rwc", files.path().display()),
            Self::Memory => "memory://".into(),
        }
    }

    /// The port and the process of a store that is one server.
    pub fn server(&self) -> Option<(u16, &Process)> {
        match self {
            Self::Redis(redis) => Some((redis.port, redis.process())),
            Self::Postgres(postgres) => Some((postgres.port, postgres.process())),
            Self::Pair(pair) => Some((pair.name.port, pair.primary.process())),
            Self::MySql(mysql) => Some((mysql.port, mysql.process())),
            Self::Replicated(_) | Self::Sqlite(_) | Self::Memory => None,
        }
    }

    pub async fn committed(&self) -> Vec<i64> {
        match self {
            Self::Postgres(_) | Self::Pair(_) => sql::postgres::committed(&self.url()).await,
            Self::MySql(_) => sql::mysql::committed(&self.url()).await,
            Self::Sqlite(_) => sql::sqlite::committed(&self.url()).await,
            Self::Redis(_) | Self::Replicated(_) | Self::Memory => Vec::new(),
        }
    }

    /// Returns when the store is whole again. `pick` chooses among a cluster's shards.
    pub async fn suffer(&mut self, fault: Fault, length: Duration, pick: usize) {
        match (fault, self) {
            // The clients cause this one.
            (Fault::Burst, _) => {}
            (Fault::FreezeStore, store) => {
                let (_, process) = store.server().unwrap();
                process.freeze();
                sleep(length).await;
                process.thaw();
            }
            (Fault::MigrateSlots, Self::Replicated(cluster)) => {
                cluster.repair().await;
                cluster.migrate_slots(sleep(length)).await;
            }
            (_, Self::Replicated(servers)) => {
                let how = match fault {
                    Fault::PlannedFailover => Failover::Planned,
                    Fault::KillPrimary => Failover::Kill,
                    _ => Failover::Freeze,
                };
                servers.fail_over(pick % servers.shards.len(), how).await;
                servers.repair().await;
            }
            (_, Self::Redis(redis)) => {
                redis.restart().await;
                eventually("Redis has loaded", async || redis.run::<()>("DBSIZE").await.ok()).await;
            }
            (_, Self::Postgres(postgres)) => postgres.restart().await,
            (_, Self::Pair(pair)) => pair.fail_over(fault, length).await,
            (_, Self::MySql(mysql)) => mysql.restart().await,
            (_, Self::Sqlite(_) | Self::Memory) => unreachable!("it has no server"),
        }
    }
}
