//! The one rule for how many replicas a write waits for: those that could take over.
//!
//! The sentinels, a cluster and a lone primary each describe the replicas in their own words. Each
//! turns those into a [`Standing`] for every server, and a [`Roster`] does the counting.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use tokio::time::Instant;

/// Servers tell the age of a link in whole seconds, and a sentinel's copy is up to a second old.
const MARGIN: Duration = Duration::from_secs(2);

/// One row of a list of replicas. A server that has two addresses may have two rows.
pub(super) struct Replica {
    /// The same in every row of one server.
    pub(super) server: String,
    /// False if it is set never to be promoted.
    pub(super) is_eligible: bool,
    pub(super) standing: Standing,
}

#[derive(Clone, Copy)]
pub(super) enum Standing {
    /// It receives the primary's writes, however late.
    Following,
    /// It receives none, but can be promoted until that has lasted for `limit`.
    CutOff {
        /// How long it has lasted, if a server knows. Otherwise it is timed from its first sighting,
        /// so that no state of a replica stops service for good.
        age: Option<Duration>,
        limit: Duration,
    },
    /// It cannot be promoted as it is, and confirms no write.
    Out,
}

/// What is remembered of one primary's replicas from one count to the next.
#[derive(Default)]
pub(super) struct Roster {
    cut_off_since: HashMap<String, Instant>,
}

impl Roster {
    /// How many replicas must confirm a write.
    pub(super) fn count(&mut self, replicas: &[Replica]) -> u16 {
        let before = std::mem::take(&mut self.cut_off_since);
        let (mut awaited, mut has_candidate) = (HashSet::new(), false);
        for Replica { server, is_eligible, standing } in replicas {
            let is_awaited = match *standing {
                // `WAIT` takes the word of any replica. So one that is not eligible counts too, or
                // it would vouch for one that is.
                Standing::Following => true,
                Standing::CutOff { age, limit } => {
                    let since = before.get(server).copied().unwrap_or_else(Instant::now);
                    self.cut_off_since.insert(server.clone(), since);
                    let age = age.unwrap_or_else(|| since.elapsed());
                    *is_eligible && age.saturating_sub(MARGIN) <= limit
                }
                Standing::Out => false,
            };
            if is_awaited {
                awaited.insert(server);
                has_candidate |= is_eligible;
            }
        }
        if has_candidate { u16::try_from(awaited.len()).unwrap_or(u16::MAX) } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::{Standing::*, *};

    const LIMIT: Duration = Duration::from_secs(60);

    fn rows(rows: &[(&str, bool, Standing)]) -> Vec<Replica> {
        let row = |&(server, is_eligible, standing): &(&str, _, _)| Replica {
            server: server.into(),
            is_eligible,
            standing,
        };
        rows.iter().map(row).collect()
    }

    #[test]
    fn each_server_that_could_take_over_or_vouch_for_one_counts_once() {
        let cut_off = |seconds| CutOff { age: Some(Duration::from_secs(seconds)), limit: LIMIT };
        for (listed, count) in [
            (&[("a", true, Following), ("a", true, Following), ("a", true, Out)][..], 1),
            (&[("a", true, cut_off(60)), ("b", true, cut_off(63)), ("c", true, Out)], 1),
            (&[("a", true, cut_off(1)), ("b", false, Following), ("c", false, cut_off(1))], 2),
            (&[("a", true, Out), ("b", false, Following)], 0),
        ] {
            assert_eq!(Roster::default().count(&rows(listed)), count);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_break_of_unknown_age_is_timed_from_its_first_sighting() {
        let (mut roster, cut_off) = (Roster::default(), CutOff { age: None, limit: LIMIT });
        for (standing, count) in
            [(cut_off, 1), (cut_off, 1), (cut_off, 0), (Following, 1), (cut_off, 1)]
        {
            assert_eq!(roster.count(&rows(&[("a", true, standing)])), count);
            tokio::time::advance(LIMIT).await;
        }
    }
}
