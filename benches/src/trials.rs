//! Trials of payments, each in a process of its own, which prints its figures as a JSON array.
//!
//! `scripts/bench` builds this file against an earlier release too. What differs is in `sale` and `spy`.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::{Body, to_bytes},
    http::{Request, StatusCode},
};
use futures_util::{StreamExt, stream};
use idem_console::{Access, NotSignedIn};
use idem_runtime::{Idempotency, PostgresStore, operations::Stage};
use serde::{Deserialize, Serialize};
use tokio::{
    runtime::Builder,
    sync::oneshot,
    time::{interval, sleep},
};
use tower::ServiceExt;

use crate::{sale, spy::Spy};

/// How many payments [`Trial::Calls`] finishes, and [`Trial::Park`] parks.
pub const PAYMENTS: u32 = 1000;
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Trial {
    /// The store calls for each payment of three steps, on PostgreSQL.
    Calls,
    /// A retry's store calls until its next step runs, after a crash behind 3 steps and behind 30.
    Takeover,
    /// Receipts a second, and the longest wait for a refund to start, in milliseconds.
    Receipts,
    /// Recoveries a second.
    Recoveries,
    /// Parks payments, for a copy of them to be made.
    Park,
    /// The milliseconds of each of five loads of the console's first page.
    FirstPage,
}

pub async fn run(trial: Trial, url: &str) {
    let connect = async || Idempotency::connect(url).await.unwrap();
    let figures = match trial {
        Trial::Calls => vec![calls(url).await],
        Trial::Takeover => vec![takeover(url, 3).await, takeover(url, 30).await],
        Trial::Receipts => receipts(connect().await).await.into(),
        Trial::Recoveries => vec![recoveries(connect().await, connect().await).await],
        Trial::Park => {
            park(&connect().await, PAYMENTS).await;
            Vec::new()
        }
        Trial::FirstPage => time_page(&connect().await, "/", "100,000", 5).await,
    };
    println!("{}", serde_json::to_string(&figures).unwrap());
}

/// An instance on PostgreSQL, and the count of its calls.
async fn counted(url: &str) -> (Idempotency, Arc<AtomicU32>) {
    let store = PostgresStore::new(sqlx::Pool::connect(url).await.unwrap());
    store.migrate().await.unwrap();
    let spy = Spy::on(store);
    let calls = Arc::clone(&spy.calls);
    (Idempotency::new(spy), calls)
}

/// Runs `count` steps, and then one more with `last`.
async fn pay_in_steps(
    idempotency: &Idempotency,
    key: String,
    count: u32,
    last: impl Future<Output = ()> + Send + 'static,
) {
    let payment = idempotency.once("pay", key).lease(2 * SECOND);
    let paid = payment.run_with_steps(async move |mut steps| {
        for step in 0..count {
            steps.run(&step.to_string(), async |_| Ok::<_, String>(step)).await?;
        }
        let last = async move |_| {
            last.await;
            Ok::<_, String>(())
        };
        steps.run("last", last).await
    });
    paid.await.unwrap();
}

async fn calls(url: &str) -> f64 {
    let (idempotency, calls) = counted(url).await;
    let pay = |number: u32| pay_in_steps(&idempotency, number.to_string(), 2, async {});
    stream::iter(0..PAYMENTS).for_each_concurrent(8, pay).await;
    // What is left to the background counts too.
    let mut before = 0;
    while calls.load(Relaxed) > before + PAYMENTS / 100 {
        before = calls.load(Relaxed);
        sleep(2 * SECOND).await;
    }
    f64::from(calls.load(Relaxed)) / f64::from(PAYMENTS)
}

async fn takeover(url: &str, steps: u32) -> f64 {
    let (key, own_url) = (format!("crash-{steps}"), url.to_owned());
    let own_key = key.clone();
    let crash = move || {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let (arrive, arrived) = oneshot::channel();
        runtime.spawn(async move {
            let stop = async move {
                arrive.send(()).unwrap();
                std::future::pending().await
            };
            pay_in_steps(&counted(&own_url).await.0, own_key, steps, stop).await;
        });
        runtime.block_on(arrived).unwrap();
        // Nothing runs it again, and no destructor releases the key.
        std::mem::forget(runtime);
    };
    tokio::task::spawn_blocking(crash).await.unwrap();

    let (idempotency, calls) = counted(url).await;
    pay_in_steps(&idempotency, format!("first-{steps}"), 0, async {}).await;
    sleep(3 * SECOND).await;
    let (before, (report, reported)) = (calls.load(Relaxed), oneshot::channel());
    let last = async move { report.send(calls.load(Relaxed)).unwrap() };
    pay_in_steps(&idempotency, key, steps, last).await;
    f64::from(reported.await.unwrap() - before)
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Order {
    pub number: u32,
    /// It is refused after its charge, and so refunded.
    pub is_sold_out: bool,
}

/// The services that a sale calls.
#[derive(Default)]
pub struct Services {
    is_down: AtomicBool,
    charge_takes: Duration,
    receipt_takes: Duration,
    charges: AtomicU32,
    receipts: AtomicU32,
    /// When each refund started.
    refunds: Mutex<Vec<(u32, Instant)>>,
}

impl Services {
    pub async fn charge(&self) -> Result<(), StatusCode> {
        if self.is_down.load(Relaxed) {
            return Err(StatusCode::BAD_GATEWAY);
        }
        sleep(self.charge_takes).await;
        self.charges.fetch_add(1, Relaxed);
        Ok(())
    }

    pub async fn send_receipt(&self) -> Result<(), StatusCode> {
        sleep(self.receipt_takes).await;
        self.receipts.fetch_add(1, Relaxed);
        Ok(())
    }

    pub async fn refund(&self, order: Order) -> Result<(), StatusCode> {
        self.refunds.lock().unwrap().push((order.number, Instant::now()));
        Ok(())
    }
}

async fn buy(shop: Router, order: Order) -> StatusCode {
    let request = Request::post("/sales").header("content-type", "application/json");
    let request = request.header("idempotency-key", order.number);
    let body = Body::from(serde_json::to_vec(&order).unwrap());
    shop.oneshot(request.body(body).unwrap()).await.unwrap().status()
}

/// Sells 200 a second for ten seconds, with a refusal in each. The first two seconds are a warm-up,
/// and a refund that has not started two seconds after the end counts with its wait until then.
async fn receipts(idempotency: Idempotency) -> [f64; 2] {
    const RATE: u32 = 200;
    let services = Arc::new(Services { receipt_takes: SECOND / 2, ..Services::default() });
    let shop = sale::shop(idempotency, &services, true);
    let (mut arrivals, mut sales, mut sent_early) = (interval(SECOND / RATE), Vec::new(), 0);
    for number in 0..10 * RATE {
        arrivals.tick().await;
        if number == 2 * RATE {
            sent_early = services.receipts.load(Relaxed);
        }
        let order = Order { number, is_sold_out: number % RATE == RATE / 2 };
        sales.push((order, Instant::now(), tokio::spawn(buy(shop.clone(), order))));
    }
    let per_second = f64::from(services.receipts.load(Relaxed) - sent_early) / 8.0;
    sleep(2 * SECOND).await;

    let (refunds, end) = (services.refunds.lock().unwrap().clone(), Instant::now());
    let mut longest_wait = Duration::ZERO;
    for (order, sent_at, sale) in sales {
        assert_eq!(sale.await.unwrap(), if order.is_sold_out { 410 } else { 200 });
        if order.is_sold_out {
            let refund = refunds.iter().find(|(number, _)| *number == order.number);
            longest_wait = longest_wait.max(refund.map_or(end, |(_, at)| *at) - sent_at);
        }
    }
    [per_second, longest_wait.as_secs_f64() * 1e3]
}

/// An outage leaves payments unfinished. When they are all due, a new instance starts, and is timed
/// until it has recovered nine in ten, or for five seconds.
async fn recoveries(in_outage: Idempotency, afterwards: Idempotency) -> f64 {
    const LEFT: u32 = 3000;
    let down = Arc::new(Services { is_down: true.into(), ..Services::default() });
    let shop = sale::shop(in_outage.clone(), &down, false);
    let fail = async |number| {
        assert!(buy(shop.clone(), Order { number, is_sold_out: false }).await.is_server_error());
    };
    let start = Instant::now();
    stream::iter(0..LEFT).for_each_concurrent(32, fail).await;
    in_outage.drain().await;
    drop((shop, in_outage));
    // The pause before a try is at most about as long as its payment has been failing.
    sleep((start.elapsed() + SECOND).mul_f32(1.5)).await;

    let up = Arc::new(Services { charge_takes: SECOND * 3 / 10, ..Services::default() });
    let shop = sale::shop(afterwards, &up, false);
    assert_eq!(buy(shop.clone(), Order { number: LEFT, is_sold_out: false }).await, 200);
    // An instance looks only so often, so the time counts from the start of the first recovery.
    while up.charges.load(Relaxed) < 2 {
        sleep(SECOND / 100).await;
    }
    let start = Instant::now();
    while up.charges.load(Relaxed) < LEFT / 10 * 9 && start.elapsed() < 5 * SECOND {
        sleep(SECOND / 100).await;
    }
    f64::from(up.charges.load(Relaxed) - 1) / (start.elapsed() + up.charge_takes).as_secs_f64()
}

/// Starts payments whose charge fails, and waits until their deadline has parked them.
pub async fn park(idempotency: &Idempotency, count: u32) {
    let fail = async |order: u32| {
        let payment = idempotency.once("pay", order).deadline(SECOND);
        let failed = payment.run_with_steps(async move |mut steps| {
            steps.label("order", order);
            steps.run("order", async |_| Ok::<_, &str>("x".repeat(200))).await?;
            steps.run("charge", async |_| Err::<(), _>("The provider is down.")).await
        });
        failed.await.unwrap_err();
    };
    stream::iter(0..count).for_each_concurrent(16, fail).await;
    let is_parked = async || {
        let counts = idempotency.overview().await.unwrap().counts;
        counts.iter().map(|it| (it.stage, it.count)).eq([(Stage::Parked, count.into())])
    };
    while !is_parked().await {
        sleep(SECOND / 5).await;
    }
    idempotency.drain().await;
}

/// The milliseconds of each load of a page of the console, which must have `shown` in it.
pub async fn time_page(idempotency: &Idempotency, path: &str, shown: &str, loads: u32) -> Vec<f64> {
    let anyone = async |_| Ok::<_, NotSignedIn>(Access::named("on call").read(true));
    let console: Router = idem_console::router(idempotency.clone(), anyone);
    let mut times = Vec::new();
    for _ in 0..loads {
        let (request, start) = (Request::get(path).body(Body::empty()).unwrap(), Instant::now());
        let page = console.clone().oneshot(request).await.unwrap().into_body();
        let page = to_bytes(page, usize::MAX).await.unwrap();
        times.push(start.elapsed().as_secs_f64() * 1e3);
        assert!(str::from_utf8(&page).unwrap().contains(shown), "{page:?}");
    }
    times
}
