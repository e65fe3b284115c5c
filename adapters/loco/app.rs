//! The samples of `docs/loco.md`.

use std::{net::SocketAddr, path::Path};

use axum::{Router, http::StatusCode};
use idem_runtime::{Idempotency, idempotent};
use idem_sea_orm::Tx;
use loco_rs::{
    app::Hooks,
    boot::{BootResult, ServeParams, StartMode, create_context, run_app, shutdown_signal},
    config::Config,
    controller::AppRoutes,
    environment::Environment,
    prelude::*,
    task::Tasks,
};
use tokio::net::TcpListener;

#[idempotent(scope = "global")]
async fn deposit(tx: Tx) -> Result<StatusCode> {
    tx.execute_unprepared("INSERT INTO ledger (entry) VALUES (500)").await?;
    Ok(StatusCode::CREATED)
}

pub struct App;

#[async_trait]
impl Hooks for App {
    async fn after_routes(router: Router, ctx: &AppContext) -> Result<Router> {
        let store = idem_sea_orm::store(ctx.db.clone()).map_err(Error::wrap)?;
        store.migrate().await.map_err(Error::wrap)?;
        let idempotency = Idempotency::new(store);
        ctx.shared_store.insert(idempotency.clone());
        Ok(router.layer(idempotency))
    }

    async fn serve(router: Router, ctx: &AppContext, params: &ServeParams) -> Result<()> {
        let listener = TcpListener::bind(format!("{}:{}", params.binding, params.port)).await?;
        let service = router.into_make_service_with_connect_info::<SocketAddr>();
        axum::serve(listener, service).with_graceful_shutdown(shutdown_signal()).await?;
        if let Some(idempotency) = ctx.shared_store.get::<Idempotency>() {
            idempotency.drain().await;
        }
        Self::on_shutdown(ctx).await;
        Ok(())
    }

    fn routes(_: &AppContext) -> AppRoutes {
        let deposits = Routes::new().add("/deposits", post(deposit));
        AppRoutes::empty().add_route(deposits).add_route(crate::routes())
    }

    fn app_name() -> &'static str {
        "my_app"
    }

    async fn boot(
        mode: StartMode,
        environment: &Environment,
        config: Config,
    ) -> Result<BootResult> {
        run_app::<Self>(&mode, create_context::<Self>(environment, config).await?).await
    }

    async fn connect_workers(_: &AppContext, _: &Queue) -> Result<()> {
        Ok(())
    }

    fn register_tasks(_: &mut Tasks) {}

    async fn truncate(_: &AppContext) -> Result<()> {
        Ok(())
    }

    async fn seed(_: &AppContext, _: &Path) -> Result<()> {
        Ok(())
    }
}
