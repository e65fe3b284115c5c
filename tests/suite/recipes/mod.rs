//! Code that follows the manual, and then the tests that drive it. The manual quotes some of this
//! code, and only describes or links to the rest.

mod agentic_checkout;
mod endpoints;
mod forms;
mod manual;
mod mysql;
mod old_middleware;
mod operations;
mod options;
mod outbox;
mod payments;
mod queues;
mod rate_limit;
mod refusals;
mod reloads;
mod slow_webhooks;
mod sqlite;
mod step_timeout;
mod transactions;
mod webhooks;

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::harness::files_in;

/// Without indentation, so that a page can quote from inside a function.
fn trimmed(code: &str) -> String {
    code.lines().map(|line| format!("\n{}", line.trim())).collect::<String>() + "\n"
}

fn rust_samples(page: &str) -> impl Iterator<Item = &str> {
    let blocks = page.split("\n```rust").skip(1);
    blocks.map(|block| block.split_once('\n').unwrap().1.split_once("\n```").unwrap().0)
}

#[test]
fn every_rust_sample_in_the_manual_is_tested() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let read = |path: &PathBuf| fs::read_to_string(path).unwrap();
    let sources: Vec<_> = files_in(root, "rs").iter().map(|file| trimmed(&read(file))).collect();
    let mut pages = files_in(&root.join("docs"), "md");
    pages.push(root.join("README.md"));

    let (mut quoted, mut untested) = (0, Vec::new());
    for page in pages {
        let name = page.strip_prefix(root).unwrap().display();
        let doctest = format!("#[doc = include_str!(\"../../{name}\")]");
        if sources.iter().any(|source| source.contains(&doctest)) {
            continue;
        }
        for sample in rust_samples(&read(&page)) {
            let code = trimmed(sample);
            match sources.iter().any(|source| source.contains(&code)) {
                true => quoted += 1,
                false => untested.push(format!("{name}:\n{sample}")),
            }
        }
    }
    assert!(untested.is_empty(), "no source file has these samples:\n\n{}", untested.join("\n\n"));
    assert!(quoted > 0, "no sample was found");
}

/// The first sample cannot compile alone, and the second is a doctest.
#[test]
fn the_readme_opens_with_the_handler_of_its_app() {
    let samples: Vec<_> = rust_samples(include_str!("../../../README.md")).collect();
    assert!(samples[1].contains(samples[0]));
}
