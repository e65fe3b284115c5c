//! The journal and the middleware together, in processes of their own.

use std::{collections::HashSet, fs, process::Command};

use idem_tests::{Process, Proxy, eventually};
use tempfile::{NamedTempFile, TempDir};
use tokio::net::{TcpListener, TcpStream};

use crate::{
    billing::ACME,
    support::{Running, count, example, output},
};

fn client(port: u16, journal: &TempDir) -> Command {
    let mut command = example("billing-client");
    command.env("BILLING_URL", format!("http://127.0.0.1:{port}"));
    command.env("BILLING_JOURNAL", journal.path());
    command
}

async fn run_to_its_end(port: u16, journal: &TempDir) -> String {
    let ended = output(client(port, journal)).await;
    assert!(ended.status.success(), "{ended:?}");
    String::from_utf8(ended.stdout).unwrap()
}

/// Starts `copies` clients whose requests arrive and get no answer. Kills them with SIGKILL once
/// the invoice exists, and gives the first line that each printed.
async fn kill_in_mid_request(copies: usize, billing: &Running, journal: &TempDir) -> Vec<String> {
    let (listener, target) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), billing.port);
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut server = TcpStream::connect(("127.0.0.1", target)).await.unwrap();
            tokio::spawn(async move { tokio::io::copy(&mut client, &mut server).await });
        }
    });

    let logs: Vec<_> = (0..copies).map(|_| NamedTempFile::new().unwrap()).collect();
    let start =
        |log: &NamedTempFile| Process::spawn(client(port, journal).stdout(log.reopen().unwrap()));
    let _killed_on_return: Vec<_> = logs.iter().map(start).collect();
    let first_line = |log| Some(fs::read_to_string(log).ok()?.split_once('\n')?.0.to_owned());
    let lines = eventually("each has a key", async || logs.iter().map(first_line).collect()).await;
    billing.wait_for_list("/invoices", ACME, 1).await;
    lines
}

#[tokio::test]
async fn the_run_after_a_kill_sends_the_same_key_and_gets_the_first_invoice() {
    let (billing, journal) = (Running::start("billing", &[]).await, TempDir::new().unwrap());
    let key = kill_in_mid_request(1, &billing, &journal).await.remove(0);

    let printed = run_to_its_end(billing.port, &journal).await;
    assert!(printed.starts_with(&format!("{key}\nreplayed: ")), "{key}, then {printed}");
    assert_eq!(count(&billing.get("/invoices", ACME).await), 1);
    assert_eq!(fs::read_dir(&journal).unwrap().count(), 0, "it was not settled");
}

#[tokio::test]
async fn processes_that_start_together_share_one_key() {
    let (billing, journal) = (Running::start("billing", &[]).await, TempDir::new().unwrap());
    let keys = kill_in_mid_request(8, &billing, &journal).await;
    assert_eq!(keys.iter().collect::<HashSet<_>>().len(), 1, "{keys:?}");
}

#[tokio::test]
async fn a_lost_response_is_retried_and_the_next_run_is_a_new_invoice() {
    let (billing, journal) = (Running::start("billing", &[]).await, TempDir::new().unwrap());
    let proxy = Proxy::to(billing.port).await;
    proxy.lose_reply_to(b"POST /invoices");

    assert!(run_to_its_end(proxy.port, &journal).await.contains("\nreplayed: "));
    assert_eq!((proxy.lost_replies(), count(&billing.get("/invoices", ACME).await)), (1, 1));
    assert!(run_to_its_end(proxy.port, &journal).await.contains("\ncreated: "));
}

#[tokio::test]
async fn with_a_damaged_entry_nothing_is_sent() {
    let (billing, journal) = (Running::start("billing", &[]).await, TempDir::new().unwrap());
    kill_in_mid_request(1, &billing, &journal).await;
    fs::write(fs::read_dir(&journal).unwrap().next().unwrap().unwrap().path(), "").unwrap();

    let ended = output(client(billing.port, &journal)).await;
    assert!(!ended.status.success() && String::from_utf8_lossy(&ended.stderr).contains("damaged"));
    assert_eq!(count(&billing.get("/invoices", ACME).await), 1);
}
