//! The manual's links lead somewhere, and its tables of refusals and metrics are complete.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::harness::files_in;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

/// A page without its blocks of code.
fn prose(page: &Path) -> String {
    read(page).split("\n```").step_by(2).collect()
}

/// The fragment that GitHub gives a heading.
fn fragment(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).collect()
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (path, wanted) = link.split_once('#').unwrap_or((link, ""));
    let target = if path.is_empty() { page.to_owned() } else { page.with_file_name("").join(path) };
    let is_wanted = |line: &str| line.starts_with('#') && fragment(line) == wanted;
    target.exists() && (wanted.is_empty() || prose(&target).lines().any(is_wanted))
}

#[test]
fn every_link_within_the_repository_leads_somewhere() {
    let mut pages: Vec<PathBuf> = files_in(&root().join("docs"), "md");
    pages.extend(["README.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(|name| root().join(name)));
    let (mut checked, mut broken) = (0, Vec::new());
    for page in pages {
        let text = prose(&page);
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            checked += 1;
            if !leads_somewhere(&page, link) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(checked > 0 && broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_refusal_and_every_metric_is_in_its_table() {
    for (source, page) in [("refusal.rs", "refusals.md"), ("telemetry.rs", "operations.md")] {
        let (code, text) =
            (read(format!("idem-runtime/src/{source}")), read(format!("docs/{page}")));
        let names: Vec<_> =
            code.split("\"idempotency_").skip(1).filter_map(|rest| rest.split_once('"')).collect();
        assert!(!names.is_empty());
        for (name, _) in names.into_iter().filter(|(name, _)| !name.is_empty()) {
            assert!(text.contains(&format!("| `idempotency_{name}` |")), "{page} lacks {name}");
        }
    }
}
