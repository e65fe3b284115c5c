//! How long to wait between two tries.

use std::time::{Duration, SystemTime};

use http::{
    HeaderMap,
    header::{DATE, RETRY_AFTER},
};

#[derive(Clone, Copy, Debug)]
pub(super) struct Pacing {
    pub(super) first: Duration,
    pub(super) longest: Duration,
}

impl Pacing {
    pub(super) const DEFAULT: Self =
        Self { first: Duration::from_millis(500), longest: Duration::from_secs(60) };

    /// `None` if the server asks for a longer wait than the caller allows.
    pub(super) fn after(self, tries_made: u32, requested: Duration) -> Option<Duration> {
        let room = self.longest.checked_sub(requested)?;
        let backoff = self.first.saturating_mul(2_u32.saturating_pow(tries_made - 1)).min(room);
        // Added to the server's wait, so that clients that were refused together come back apart.
        Some(requested + rand::random_range(backoff / 2..=backoff))
    }
}

/// What `Retry-After` asks for, in seconds or as a date. Zero if it is absent or unreadable.
pub(super) fn requested(headers: &HeaderMap) -> Duration {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    match text(RETRY_AFTER).and_then(|seconds| seconds.parse::<f64>().ok()) {
        Some(seconds) if seconds >= 0.0 => {
            Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
        }
        _ => {
            // The server's clock wrote the date, and ours may differ from it.
            let now = date(DATE).unwrap_or_else(SystemTime::now);
            date(RETRY_AFTER).and_then(|at| at.duration_since(now).ok()).unwrap_or_default()
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn pauses(tries_made: u32, requested: Duration) -> BTreeSet<Duration> {
        (0..200).map(|_| Pacing::DEFAULT.after(tries_made, requested).unwrap()).collect()
    }

    #[test]
    fn pauses_double_with_jitter_up_to_the_longest() {
        for (tries_made, most) in [(1, SECOND / 2), (2, SECOND), (u32::MAX, 60 * SECOND)] {
            let pauses = pauses(tries_made, Duration::ZERO);
            assert!(pauses.len() > 100);
            assert!(pauses.iter().all(|pause| (most / 2..=most).contains(pause)));
        }
    }

    #[test]
    fn a_requested_wait_is_never_cut_short() {
        assert!(pauses(1, 7 * SECOND).iter().all(|pause| *pause > 7 * SECOND));
        assert_eq!(pauses(1, 60 * SECOND), [60 * SECOND].into());
        assert_eq!(Pacing::DEFAULT.after(1, 61 * SECOND), None);
    }

    #[test]
    fn retry_after_is_read_as_seconds_or_as_a_date_on_the_servers_clock() {
        for (value, expected) in [
            ("3", 3 * SECOND),
            (" 1.5 ", 3 * SECOND / 2),
            ("99999999999999999999999", Duration::MAX),
            ("Sun, 06 Nov 1994 08:49:47 GMT", 10 * SECOND),
            ("Sun, 06 Nov 1994 08:00:00 GMT", Duration::ZERO),
            ("-1", Duration::ZERO),
            ("NaN", Duration::ZERO),
            ("soon", Duration::ZERO),
        ] {
            let headers = [(DATE, "Sun, 06 Nov 1994 08:49:37 GMT"), (RETRY_AFTER, value)];
            let headers = headers.map(|(name, value)| (name, value.parse().unwrap()));
            assert_eq!(requested(&HeaderMap::from_iter(headers)), expected, "{value}");
        }
    }
}
