//! One suite for every adapter, on real servers.

mod bank;
mod cancellation;
mod crashes;
mod drivers;
mod galera;
mod locked_rows;
mod neighbours;
mod pools;
mod postgres;
mod recipes;
mod steps;
mod transactions;

macro_rules! tests {
    ($pool:ty, $database:ident, $($file:ident::$test:ident),+ $(,)?) => {$(
        #[tokio::test]
        async fn $test() {
            let bank = crate::bank::Bank::open::<$pool>(crate::bank::Database::$database).await;
            crate::$file::$test::<$pool>(bank).await;
        }
    )+};
}

macro_rules! on_any_database {
    ($pool:ty, $database:ident) => {
        tests! {
            $pool,
            $database,
            transactions::keeps_the_store_contract,
            transactions::keeps_the_transaction_contract_at_every_level,
            transactions::the_response_decides_what_commits,
            transactions::copies_at_once_commit_once_at_every_level,
            transactions::a_crash_keeps_the_fingerprint_of_an_attempt,
            transactions::once_commits_its_writes_with_its_value,
            transactions::a_silent_transaction_ends_with_its_lease,
            cancellation::nested_transactions_are_savepoints,
            cancellation::a_write_after_a_cancelled_savepoint_never_commits_alone,
            cancellation::a_savepoint_around_a_cancelled_one_never_commits_alone,
            cancellation::a_write_after_a_failed_savepoint_never_commits_alone,
            cancellation::a_cancelled_begin_leaves_no_transaction_in_the_pool,
            steps::a_step_commits_once_wherever_its_handler_crashes,
            pools::handlers_that_also_query_the_pool_do_not_deadlock,
            pools::replays_go_on_while_transactions_are_at_their_cap,
            pools::replays_and_renewals_go_on_while_the_pool_is_taken,
        }

        #[tokio::test]
        async fn commits_once_under_kill_9() {
            let database = crate::bank::Database::$database;
            crate::crashes::commits_once_under_kill_9::<$pool>(database).await;
        }
    };
}

macro_rules! on_postgres {
    ($($name:ident: $pool:ty,)+) => {$(
        mod $name {
            on_any_database!($pool, Postgres);
            tests! {
                $pool,
                Postgres,
                postgres::success_is_never_reported_for_writes_that_did_not_commit,
                transactions::a_lost_commit_reply_gives_503_and_then_the_replay,
                locked_rows::unrelated_keys_are_served_while_running_ones_are_locked,
                postgres::a_client_that_falls_silent_in_a_large_result_frees_its_key,
                postgres::a_handler_may_change_its_role_and_search_path,
                postgres::the_chosen_level_applies,
                postgres::own_connections_reach_the_schema_that_a_hook_chose,
                postgres::own_connections_set_nothing_in_a_session_without_a_hook,
                postgres::a_dead_server_behind_a_proxy_is_an_outage,
                postgres::a_login_that_a_pooler_refuses_is_no_outage,
                postgres::start_up_fails_behind_a_pooler_that_loses_prepared_statements,
                postgres::no_handler_starts_on_a_standby_and_its_connections_are_shed,
                postgres::a_refused_login_is_no_outage,
            }

            #[tokio::test]
            async fn a_login_that_the_driver_gives_up_on_is_no_outage() {
                crate::postgres::a_login_that_the_driver_gives_up_on_is_no_outage::<$pool>().await;
            }
        }
    )+};
}

on_postgres! {
    diesel_on_bb8: crate::drivers::diesel::DieselBb8,
    diesel_on_deadpool: crate::drivers::diesel::Diesel,
    sea_orm_on_postgres: crate::drivers::sea_orm::SeaOrm,
    sqlx08_on_postgres: crate::drivers::sqlx::v08::Sqlx,
    sqlx09_on_postgres: crate::drivers::sqlx::v09::Sqlx,
    tokio_postgres: crate::drivers::tokio_postgres::TokioPostgres,
}

mod sea_orm_on_mysql {
    on_any_database!(crate::drivers::sea_orm::SeaOrm, MySql);
    tests! {
        crate::drivers::sea_orm::SeaOrm,
        MySql,
        locked_rows::unrelated_keys_are_served_while_running_ones_are_locked,
        transactions::a_lost_commit_reply_gives_503_and_then_the_replay,
    }
}

mod sea_orm_on_galera {
    use crate::drivers::sea_orm::SeaOrm;

    #[tokio::test(flavor = "multi_thread")]
    async fn keys_run_once_and_transactions_are_refused() {
        crate::galera::keys_run_once_and_transactions_are_refused::<SeaOrm>().await;
    }
}

mod sea_orm_on_sqlite {
    on_any_database!(crate::drivers::sea_orm::SeaOrm, Sqlite);
}
