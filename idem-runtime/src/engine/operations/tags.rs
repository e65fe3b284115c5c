//! The hashes by which a store finds operations: their lists, their tags and their subjects.

use crate::{
    engine::Engine,
    identity::{Digest, RecordId},
    record::{lists::hash, status::Status},
};

/// Letter case and surrounding spaces do not count in a search.
pub(crate) fn normalized(text: &str) -> String {
    text.trim().to_lowercase()
}

/// What an operator may search an operation by: its subject, and the values of its labels.
pub(crate) fn search_terms(status: &Status) -> impl Iterator<Item = String> {
    status.labels.values().chain(&status.origin.subject).map(|text| normalized(text))
}

impl Engine {
    /// The list of a route's operations that have one stage or one ending, as `as_str` names it.
    pub(crate) fn list(&self, route: &str, stage_or_ending: &str) -> u64 {
        hash(&["list", &self.namespace, route, stage_or_ending])
    }

    pub(super) fn list_of(&self, status: &Status) -> Option<u64> {
        let name = match status.history() {
            None => status.stage().as_str(),
            Some(history) => history.events.as_ref().and(history.ending())?.as_str(),
        };
        Some(self.list(&status.route, name))
    }

    /// Every tag that a normalized `term` may have been stored under. A new one gets the first.
    pub(crate) fn tags_for(&self, term: &str) -> impl Iterator<Item = u64> {
        self.codec.tag_secrets().into_iter().map(move |secret| {
            let mut digest = Digest::new();
            digest.part("tag").part(secret).part(&self.namespace).part(term);
            digest.short()
        })
    }

    pub(super) fn tags_of(&self, status: &Status) -> Vec<u64> {
        let mut tags: Vec<_> =
            search_terms(status).filter_map(|term| self.tags_for(&term).next()).collect();
        tags.sort_unstable();
        tags.dedup();
        tags
    }

    /// No secret goes into this. Instances with different keys must agree on who holds a subject.
    pub(crate) fn subject_id(&self, saga_name: &str, subject: &str) -> RecordId {
        let mut digest = Digest::new();
        digest.part("subject").part(&self.namespace).part(saga_name).part(subject);
        RecordId::from_bytes(digest.finish())
    }
}
