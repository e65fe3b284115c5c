//! A payment that is finished, undone or parked, wherever it crashes: `cargo run --example payments`.
//!
//! It keeps `payments.db` and the stand-in provider's `provider.db` in the current directory, and
//! prints what to try. `PORT` sets the port, and `DEADLINE` the seconds that a payment may take.
//! `STORE_TIMEOUT` sets the seconds that a call of the store may take.

mod app;
#[path = "../checkout/auth.rs"]
mod auth;
mod crash;
mod orders;
mod pay;
mod provider;
mod staff;

use std::{num::NonZeroU16, path::Path, time::Duration};

use anyhow::Context;
use idem_examples::{Server, setting, stand_in, store_timeout};
use tracing_subscriber::{layer::SubscriberExt, util::SubscriberInitExt};
use uuid::Uuid;

use crate::app::App;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let seconds = setting("DEADLINE")?.unwrap_or_else(|| "30".into());
    let seconds: NonZeroU16 = seconds
        .parse()
        .with_context(|| format!("DEADLINE is from 1 to 65535 seconds, unlike {seconds:?}"))?;
    tracing_subscriber::fmt().with_writer(std::io::stderr).finish().with(crash::EndOfStep).init();
    let server = Server::bind(3005).await?;
    let deadline = Duration::from_secs(seconds.get().into());
    let app = App::open(Path::new("."), deadline, store_timeout()?).await?;

    let (url, alice) = (&server.url, "-H 'Authorization: Bearer alice'");
    let buy = |item: &str| {
        format!(
            r#"curl -i {url}/payments {alice} -H 'Idempotency-Key: {key}' -H 'Content-Type: application/json' -d '{{"item":"{item}","card":"tok_visa"}}'"#,
            key = Uuid::new_v4(),
        )
    };
    println!(
        "The console is at {url}/console.
The stand-in provider is at {provider}.

Buy tea. The receipt goes out after the response:

{tea}
curl {url}/books {alice}

The teapot turns out to be sold out after the charge, which is refunded:

{teapot}

Make the provider take a charge and never answer. After {seconds} seconds the books show one charge
and its refund:

curl {url}/provider/charges -d hang
{more_tea}
sleep {wait}
curl {url}/books {alice}
curl {url}/provider/charges -d work

Get a payment stuck by making its receipt fail. It is parked after {seconds} seconds:

curl {url}/provider/receipts -d fail
{stuck_tea}

Search the console for the order number in that response. There you can undo the payment, close it,
or resolve its receipt with the value null and then resume it. To resume it without that, first mend
the provider:

curl {url}/provider/receipts -d work

The card tok_declined is declined, and a charge on tok_disputed cannot be refunded. Charges,
refunds and receipts can each be told to:

{moods}

To kill this process in mid-payment, use a new key and add -H 'X-Crash: before-charge-is-recorded'.
Start it again, and then retry without that header, or just wait ten seconds. A retry gets 409 for
up to five seconds.

The header is {points},
with one of: {steps}.
Only an undo reaches the last three, and the first payment to reach the step is the one that crashes.
",
        provider = app.provider.url,
        tea = buy("tea"),
        teapot = buy("teapot"),
        more_tea = buy("tea"),
        wait = u32::from(seconds.get()) + 5,
        stuck_tea = buy("tea"),
        moods = stand_in::MOODS,
        points = crash::POINTS,
        steps = crash::STEPS.join(", "),
    );
    server.run(crash::add_to(app.router), &app.idempotency).await
}
