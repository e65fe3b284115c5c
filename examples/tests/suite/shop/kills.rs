//! Each way that a payment can go, on each store, with the shop killed at each of its writes.
//!
//! A second instance then starts. While the order's page shows a sale under way, the customer does not
//! retry, so that is left to webhooks and background tries.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::Router;
use futures_util::{
    StreamExt,
    future::{BoxFuture, join_all},
    stream,
};
use idem_examples::stand_in::WEBHOOK_SECRET;
use idem_runtime::{Idempotency, MemoryStore, Operation, SqliteStore, Store};
use idem_tests::eventually;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sqlx::SqlitePool;
use tokio::{
    sync::OnceCell,
    time::{sleep, timeout},
};

use super::{
    mortal::{self, Fuse, Link, Point},
    routes::App,
    sale::Sale,
    world::{APPROVAL, Balancer, Books, HOUR, World, ask, balancer, books, call, pay, unsynced},
};

/// Many orders are followed at once, so each is asked about seldom.
const PAUSE: Duration = Duration::from_millis(400);
/// Only a hang takes so long.
const PATIENCE: Duration = Duration::from_secs(55);
/// So many kills are under way at once on each store. With many more, the leases run out unkilled.
const AT_ONCE: usize = 28;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Story {
    Approved,
    Declined,
    Abandoned,
    /// The approval comes as the check at the limit reaches the provider, with no webhook.
    ApprovedAtTheLastMoment,
    /// The approval comes as the undo's cancel reaches the provider.
    ApprovedAfterTheUndoBegan,
    ApprovedWithNoWebhook,
}

use Story::*;

impl Story {
    /// The slowest is first.
    const ALL: [Self; 6] = [
        ApprovedWithNoWebhook,
        ApprovedAfterTheUndoBegan,
        Abandoned,
        ApprovedAtTheLastMoment,
        Declined,
        Approved,
    ];

    /// What the customer says at the bank, if that is in good time.
    fn choice(self) -> Option<bool> {
        match self {
            Approved | ApprovedWithNoWebhook => Some(true),
            Declined => Some(false),
            Abandoned | ApprovedAtTheLastMoment | ApprovedAfterTheUndoBegan => None,
        }
    }

    /// What the order's page shows in the end, the status of a late retry, and the books.
    fn end(self) -> (&'static str, u16, Books) {
        match self {
            Approved | ApprovedAtTheLastMoment | ApprovedWithNoWebhook => {
                ("paid", 200, books(Some("sold"), &["succeeded"]))
            }
            Declined => ("unpaid", 402, books(None, &["canceled"])),
            Abandoned => ("unpaid", 410, books(None, &["canceled"])),
            ApprovedAfterTheUndoBegan => ("unpaid", 410, books(None, &["refund succeeded"])),
        }
    }
}

struct Rig<S> {
    world: Arc<World>,
    store: Arc<S>,
}

impl<S: Store> Rig<S> {
    /// Makes an instance for one order, whose namespace keeps the other orders' instances off it.
    fn instance(
        &self,
        order: i64,
        time_to_approve: Duration,
        fuse: &Arc<Fuse>,
    ) -> impl FnOnce() -> Router + Send + use<S> {
        let (link, shop) = (Link::new(&self.store, fuse), self.world.shop(order, time_to_approve));
        move || {
            let idempotency = (Idempotency::new(link).namespace(order.to_string()))
                .default_lease(Duration::from_secs(1))
                .settle_time(Duration::from_millis(100));
            App::new(idempotency, shop, WEBHOOK_SECRET).router()
        }
    }

    /// Starts an instance with this fuse, and another once that has blown.
    async fn shop(&self, order: i64, story: Story, fuse: &Arc<Fuse>) -> Balancer {
        let time = if story.choice().is_some() { HOUR } else { Duration::from_secs(1) };
        let first = mortal::start(fuse.clone(), self.instance(order, time, fuse)).await;
        let start = parking_lot::Mutex::new(Some(self.instance(order, time, &Fuse::at(None))));
        let (second, fuse) = (OnceCell::new(), fuse.clone());
        Arc::new(move |request| match fuse.has_blown() {
            false => first(request),
            true => {
                if let Some(start) = start.lock().take() {
                    second.set(balancer(start())).ok();
                }
                second.get().unwrap()(request)
            }
        })
    }

    fn approve_late(&self, order: i64, story: Story) {
        let (world, checks) = (Arc::downgrade(&self.world), AtomicUsize::new(0));
        let hook = move |path: String| -> BoxFuture<'static, ()> {
            let is_check =
                path.starts_with("/v1/payment_intents/") && path.matches('/').count() == 3;
            let approves = match story {
                // Nothing else is due before the limit, so without a kill the second check is the last.
                ApprovedAtTheLastMoment => is_check && checks.fetch_add(1, SeqCst) > 0,
                ApprovedAfterTheUndoBegan => path.ends_with("/cancel"),
                _ => false,
            };
            let world = world.upgrade().filter(|_| approves);
            Box::pin(async move {
                if let Some(world) = world {
                    world.decide(order, true).await;
                }
            })
        };
        self.world.wiring.before_call.lock().insert(order, Arc::new(hook));
    }

    /// Plays the story with a kill at this point, and gives the points that the first instance reached.
    async fn play(&self, story: Story, point: Option<Point>) -> Vec<Point> {
        let (world, fuse) = (&self.world, Fuse::at(point));
        let order = world.orders.create("alice").await.unwrap();
        let shop = self.shop(order.id, story, &fuse).await;
        self.approve_late(order.id, story);
        // The checks of the last moment are counted, so no earlier webhook may cause one.
        if ![ApprovedWithNoWebhook, ApprovedAtTheLastMoment].contains(&story) {
            world.wiring.webhooks.lock().insert(order.id, shop.clone());
        }

        let (state, status, expected) = story.end();
        let what = format!("{story:?} ends after a kill at {point:?}");
        let mut choice = story.choice();
        let has_ended = async || {
            let (_, view) = shop(ask(order.id, "")).await?;
            let answer = match view["state"].as_str() {
                Some("unpaid" | "paid" | "with_staff") => {
                    match shop(pay(order.id, "k", APPROVAL)).await? {
                        (202 | 409 | 503, answer) => answer,
                        (status, _) => return Some((view["state"].clone(), status)),
                    }
                }
                _ => view["answer"].clone(),
            };
            if let Some(approves) = choice.take_if(|_| answer["is"] == "authenticate") {
                assert!(world.decide(order.id, approves).await, "{what}");
            }
            sleep(PAUSE).await;
            None
        };
        let Ok(end) = timeout(PATIENCE, eventually(&what, has_ended)).await else {
            panic!("gave up waiting until {what}: {}", self.describe(order.id).await);
        };
        assert_eq!(end, (state.into(), status), "{what}: {:?}", world.books(&order).await);
        assert!(!world.decide(order.id, true).await, "it can still be approved: {what}");
        assert_eq!(world.books(&order).await, expected, "{what}");

        world.wiring.webhooks.lock().remove(&order.id);
        fuse.cut();
        fuse.passed()
    }

    /// Says whether the point was reached.
    async fn kill_at(&self, story: Story, point: Point) -> bool {
        // On a busy machine, a write can time out and then land unseen.
        for _ in 0..3 {
            if self.play(story, Some(point)).await.contains(&point) {
                return true;
            }
        }
        // How often a saga is woken depends on the timing. Its steps and its end do not.
        assert!(["save", "claim"].contains(&point.call), "{story:?} never reaches {point:?}");
        false
    }

    async fn kill_at_each_point(&self, at_once: usize) {
        let whole = join_all(Story::ALL.map(|story| self.play(story, None))).await;
        let mut kills = Vec::new();
        for (story, points) in Story::ALL.into_iter().zip(whole) {
            assert!(points.iter().any(|it| it.call == "claim"), "{story:?} has no background try");
            kills.extend(points.into_iter().map(|point| self.kill_at(story, point)));
        }
        let reached: Vec<_> = stream::iter(kills).buffer_unordered(at_once).collect().await;
        let count = reached.iter().filter(|it| **it).count();
        println!("killed at {count} of {} points", reached.len());
    }

    /// What an operator would see of an order's sale.
    async fn describe(&self, order: i64) -> String {
        let link = Link::new(&self.store, &Fuse::at(None));
        let idempotency = Idempotency::new(link).namespace(order.to_string());
        match idempotency.subject::<Sale>(order).status().await {
            Ok(Some(sale)) => {
                format!("{:?}", idempotency.examine(&Operation::with_id(sale.id)).await)
            }
            _ => "no sale".into(),
        }
    }

    async fn twenty_tabs_on_two_instances_make_one_charge(&self) {
        let order = self.world.orders.create("alice").await.unwrap();
        let instances = [(); 2].map(|()| self.instance(order.id, HOUR, &Fuse::at(None))());
        let tab = async |tab: usize| {
            let request = || pay(order.id, &format!("tab {tab}"), APPROVAL);
            let answered = async || {
                let (status, body) = call(instances[tab % 2].clone(), request()).await;
                let is_taken = body["error"] == "idempotency_subject_taken";
                (is_taken || ![409, 503].contains(&status)).then_some(status)
            };
            eventually("the tab is answered", answered).await
        };
        let all_tabs = async || {
            let mut statuses = join_all((0..20).map(&tab)).await;
            statuses.sort_unstable();
            statuses
        };
        assert_eq!(all_tabs().await, [vec![202], vec![409; 19]].concat());
        assert!(self.world.decide(order.id, true).await);
        assert_eq!(all_tabs().await, [vec![200], vec![409; 19]].concat());
        assert_eq!(all_tabs().await, [vec![200], vec![409; 19]].concat());
        assert_eq!(self.world.books(&order).await, books(Some("sold"), &["succeeded"]));
    }
}

async fn check(store: impl Store, at_once: usize) {
    // Each instance has a runtime and connections, and many systems allow only 1,024 files at first.
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();

    let rig = Rig { world: Arc::new(World::with_seats(10_000).await), store: Arc::new(store) };
    rig.twenty_tabs_on_two_instances_make_one_charge().await;
    rig.kill_at_each_point(at_once).await;
}

#[tokio::test]
async fn the_books_balance_after_twenty_tabs_and_every_kill_in_memory() {
    check(MemoryStore::new(), AT_ONCE).await;
}

#[tokio::test]
async fn the_books_balance_after_twenty_tabs_and_every_kill_on_sqlite() {
    let directory = tempfile::TempDir::new().unwrap();
    let pool = SqlitePool::connect_with(unsynced(&directory.path().join("keys.db"))).await.unwrap();
    let store = SqliteStore::new(pool);
    store.migrate().await.unwrap();
    // On a busy machine, more owners with such short leases are too many for its one writer.
    check(store, AT_ONCE / 2).await;
}

#[cfg(feature = "servers")]
mod on_servers {
    use idem_runtime::{MySqlStore, PostgresStore, RedisStore};
    use idem_tests::{MySql, Postgres, Redis};
    use sqlx::{MySqlPool, PgPool};

    use super::{AT_ONCE, check};

    #[tokio::test]
    async fn the_books_balance_after_twenty_tabs_and_every_kill_on_redis() {
        let redis = Redis::start().await;
        check(RedisStore::connect(&redis.url()).await.unwrap(), AT_ONCE).await;
    }

    #[tokio::test]
    async fn the_books_balance_after_twenty_tabs_and_every_kill_on_postgres() {
        let pool = PgPool::connect(&Postgres::shared_database().await).await.unwrap();
        let store = PostgresStore::new(pool);
        store.migrate().await.unwrap();
        check(store, AT_ONCE).await;
    }

    #[tokio::test]
    async fn the_books_balance_after_twenty_tabs_and_every_kill_on_mysql() {
        let pool = MySqlPool::connect(&MySql::shared_database().await).await.unwrap();
        let store = MySqlStore::new(pool);
        store.migrate().await.unwrap();
        check(store, AT_ONCE).await;
    }
}
