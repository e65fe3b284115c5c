//! A release's own server and today's, on one store and with one provider.

use std::{
    collections::HashMap,
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Json, Router,
    extract::State,
    http::{Method, StatusCode},
    routing::post,
};
use idem_runtime::{Idempotency, Operation, Scope};
use idem_tests::{Process, eventually, free_port};
use tokio::{
    net::TcpListener,
    task::{JoinHandle, JoinSet},
    time::sleep,
};

use super::{plain, saga, steps};
use crate::released::site::Site;

#[derive(Clone, Copy, PartialEq)]
pub enum Trouble {
    Fails,
    Hangs,
}

#[derive(Default)]
struct Provider {
    /// Each call as its build and its step, such as `old charge`, with its key.
    calls: Vec<(String, String)>,
    troubles: HashMap<&'static str, Trouble>,
}

type Shared = Arc<Mutex<Provider>>;

async fn answer(State(provider): State<Shared>, Json(call): Json<[String; 4]>) -> StatusCode {
    let [_order, build, step, key] = call;
    let call = format!("{build} {step}");
    provider.lock().unwrap().calls.push((call.clone(), key));
    loop {
        let trouble = provider.lock().unwrap().troubles.get(&*call).copied();
        match trouble {
            None => return StatusCode::OK,
            Some(Trouble::Fails) => return StatusCode::BAD_GATEWAY,
            Some(Trouble::Hangs) => sleep(Duration::from_millis(10)).await,
        }
    }
}

/// A status and a body. The status is zero if the server has died.
pub type Reply = (u16, String);

/// It has a namespace of its own, and one order, which has that name too.
pub struct Pair<'a> {
    pub site: &'a Site,
    release: &'static str,
    pub name: String,
    pub old: Option<Process>,
    /// Today's library, once `start_new` has been called.
    pub idempotency: Idempotency,
    path: &'static str,
    old_address: String,
    new_address: String,
    provider_url: String,
    provider: Shared,
    servers: JoinSet<std::io::Result<()>>,
}

impl<'a> Pair<'a> {
    /// Starts the old server alone.
    pub async fn new(
        site: &'a Site,
        release: &'static str,
        name: String,
        path: &'static str,
    ) -> Self {
        let mut pair = Self {
            site,
            release,
            name,
            old: None,
            idempotency: Idempotency::default(),
            path,
            old_address: String::new(),
            new_address: String::new(),
            provider_url: String::new(),
            provider: Shared::default(),
            servers: JoinSet::new(),
        };
        let provider = Router::new().route("/", post(answer)).with_state(pair.provider.clone());
        pair.provider_url = format!("http://{}", pair.serve(provider).await);
        pair.start_old().await;
        pair
    }

    async fn serve(&mut self, router: Router) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        self.servers.spawn(axum::serve(listener, router).into_future());
        address
    }

    /// Kills any old server, and starts another.
    pub async fn start_old(&mut self) {
        let examples =
            std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples");
        let (mut command, port) =
            (Command::new(examples.join(format!("peer-{}", self.release))), free_port());
        (self.old, self.old_address) = (None, format!("127.0.0.1:{port}"));
        command.args([&self.old_address, &self.site.url, &self.name, &self.provider_url]);
        self.old = Some(Process::listening(&mut command, port).await);
    }

    pub async fn start_new(&mut self) {
        let shop = plain::Shop::new(&self.site.url, &self.provider_url, "new");
        let idempotency = plain::connect(&self.site.url, &self.name).await;
        let idempotency = steps::with_secret(idempotency, &self.name);
        self.idempotency = idempotency.saga::<saga::Payment>(shop.clone());
        let routes = plain::routes().merge(steps::routes()).merge(saga::routes());
        let router = routes.layer(self.idempotency.clone()).with_state(shop);
        self.new_address = self.serve(router).await;
    }

    pub fn operation(&self) -> Operation {
        Operation::request(Scope::custom(("user", "ada")), Method::POST, self.path, "K")
    }

    pub fn set(&self, call: &'static str, trouble: Trouble) {
        self.provider.lock().unwrap().troubles.insert(call, trouble);
    }

    pub fn mend(&self, call: &str) {
        self.provider.lock().unwrap().troubles.remove(call);
    }

    /// The steps that have run, in order.
    pub fn ran(&self) -> Vec<String> {
        let calls = self.provider.lock().unwrap().calls.clone();
        calls.into_iter().map(|(call, _)| call).filter(|call| !call.ends_with("pack")).collect()
    }

    /// The key that the provider first got with `call`, once that has come.
    pub async fn key_of(&self, call: &str) -> String {
        let find =
            async || self.provider.lock().unwrap().calls.iter().find(|it| it.0 == call).cloned();
        eventually(call, find).await.1
    }

    fn send(&self, address: &str) -> JoinHandle<Reply> {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let request = client.post(format!("http://{address}{}", self.path));
        let request = request.header("idempotency-key", "K").body(self.name.clone());
        tokio::spawn(async {
            let Ok(response) = request.send().await else { return Reply::default() };
            (response.status().as_u16(), response.text().await.unwrap())
        })
    }

    pub fn send_to_old(&self) -> JoinHandle<Reply> {
        self.send(&self.old_address)
    }

    pub fn send_to_new(&self) -> JoinHandle<Reply> {
        self.send(&self.new_address)
    }

    pub async fn ask_old(&self) -> Reply {
        self.send_to_old().await.unwrap()
    }

    /// Asks until nobody else holds the key.
    pub async fn ask_new(&self) -> Reply {
        let ask = async || Some(self.send_to_new().await.unwrap()).filter(|reply| reply.0 != 409);
        eventually("the key is free", ask).await
    }

    /// Asserts that the old server runs nothing, and gives 503 or else the right response.
    pub async fn old_runs_nothing(&self, response: Option<&str>) {
        let (before, (status, body)) = (self.ran(), self.ask_old().await);
        assert!(status == 503 || (status, Some(&*body)) == (200, response), "{status} {body}");
        assert_eq!(self.ran(), before, "{}", self.name);
    }
}
