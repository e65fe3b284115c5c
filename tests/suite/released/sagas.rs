//! Today's code for the payments that 4a2913d left.

use axum::{Json, http::StatusCode};
use futures_util::future::BoxFuture;
use idem_runtime::{Failure, Idempotency, Outcome, Saga, Steps};
use serde::{Deserialize, Serialize};

use super::payments::{
    Build, Fate, HANDLERS_STEPS, Payment, RECOVERYS_STEPS, Receipt, TODAY, Values,
};

/// The release's handler, with nothing in the place of its recovery function.
pub const WITHOUT_SAGAS: Build = Build {
    name: TODAY,
    register: |idempotency, _| idempotency.on_parked(async |_| Ok::<_, String>(())),
    handle: Payment::handle,
};

/// A saga takes over each route.
pub const WITH_SAGAS: Build = Build { name: TODAY, register, handle };

/// The steps of the payment's saga. They go on in the way that the release had taken.
pub fn steps_of(fate: Fate) -> &'static [&'static str] {
    if fate == Fate::Recovering { &RECOVERYS_STEPS } else { &HANDLERS_STEPS }
}

macro_rules! sagas {
    ($($fate:ident)+) => {
        $(
            /// It reads the value of the step `order`.
            #[derive(Default, Serialize, Deserialize)]
            struct $fate(String, String);

            impl Saga for $fate {
                const NAME: &'static str = stringify!($fate);
                const TAKES_OVER: &'static [&'static str] = &[concat!("POST /", stringify!($fate))];
                type State = Payment;
                type Answer = Values;

                async fn run(&self, payment: &Payment, steps: &mut Steps) -> Result<Outcome<Values>, Failure> {
                    Ok(Outcome::Finished(payment.take(steps, steps_of(payment.fate), false).await?))
                }

                async fn undo(&self, payment: &Payment, steps: &mut Steps) -> Result<(), Failure> {
                    undo(payment, steps).await
                }
            }
        )+

        fn register(idempotency: Idempotency, payment: Payment) -> Idempotency {
            match payment.fate {
                $(Fate::$fate => idempotency.saga::<$fate>(payment),)+
            }
        }

        fn handle(payment: Payment, steps: Steps) -> BoxFuture<'static, Receipt> {
            Box::pin(async move {
                let values = match payment.fate {
                    $(Fate::$fate => steps.start($fate::default()).await,)+
                };
                values.map(Json).or(Err(StatusCode::SERVICE_UNAVAILABLE))
            })
        }
    };
}

sagas!(Finished Released Crashed Running Begun Recovering);

/// Calls `undo` with the provider's key for the step in doubt, as a refund would need it.
async fn undo(payment: &Payment, steps: &mut Steps) -> Result<(), Failure> {
    let key = steps.key(payment.fate.unfinished_step().unwrap()).to_string();
    steps.run("undo", async move |_| payment.call("undo", key, false).await).await?;
    Ok(())
}
