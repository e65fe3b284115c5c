use std::{cell::RefCell, io, sync::Once};

use tracing_subscriber::{filter::Targets, fmt, fmt::format::FmtSpan, prelude::*};

thread_local!(static WRITTEN: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

/// What this thread logs, which on a single-threaded runtime is all that one test does.
pub struct Logs;

impl Logs {
    pub fn capture() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            let ours =
                ["idem_runtime", "suite", "tower_http"].map(|name| (name, tracing::Level::DEBUG));
            let lines = fmt::layer().with_ansi(false).with_span_events(FmtSpan::CLOSE);
            let subscriber = tracing_subscriber::registry().with(lines.with_writer(|| Self));
            subscriber.with(Targets::new().with_targets(ours)).init();
        });
        WRITTEN.take();
        Self
    }

    pub fn text(&self) -> String {
        WRITTEN.with_borrow(|written| String::from_utf8_lossy(written).into_owned())
    }

    /// Asserts that one line has all of `words`.
    #[track_caller]
    pub fn have(&self, words: &[&str]) {
        let text = self.text();
        let found = text.lines().any(|line| words.iter().all(|word| line.contains(word)));
        assert!(found, "no line has {words:?} in:\n{text}");
    }
}

impl io::Write for Logs {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        WRITTEN.with_borrow_mut(|written| written.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
