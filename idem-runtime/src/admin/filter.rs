//! Says which operations a page has, and matches their labels.

use super::{Cursor, GroupId, listing::MAX_PAGE_SIZE};
use crate::{
    engine::operations::{
        state::OperationState,
        tags::{normalized, search_terms},
    },
    record::{ending::Ending, stage::Stage, status::Status},
};

/// No label or subject is longer, so neither is a search.
const MAX_SEARCH_BYTES: usize = 1024;

/// Which operations [`Idempotency::list`](crate::Idempotency::list) returns. By default, the
/// first 50 that are unfinished.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Filter {
    route: Option<String>,
    pub(super) standing: Standing,
    pub(super) label: Option<String>,
    pub(super) group: Option<GroupId>,
    pub(super) after: Option<Cursor>,
    pub(super) limit: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    Unfinished,
    At(Stage),
    Ended(Ending),
    Any,
}

impl Standing {
    pub(super) fn has_ended(self, ending: Ending) -> bool {
        [Self::Any, Self::At(Stage::Ended), Self::Ended(ending)].contains(&self)
    }

    fn has_unfinished(self, stage: Stage) -> bool {
        [Self::Any, Self::Unfinished, Self::At(stage)].contains(&self)
    }

    /// The names of the lists that have such operations.
    pub(super) fn lists(self) -> impl Iterator<Item = &'static str> {
        let stages =
            Stage::ALL.iter().filter(move |it| self.has_unfinished(**it)).map(|it| it.as_str());
        stages
            .chain(Ending::ALL.iter().filter(move |it| self.has_ended(**it)).map(|it| it.as_str()))
    }
}

impl Default for Filter {
    fn default() -> Self {
        Self {
            route: None,
            standing: Standing::Unfinished,
            label: None,
            group: None,
            after: None,
            limit: 50,
        }
    }
}

impl Filter {
    /// Only those of this route, as [`Summary::route`](super::Summary::route) spells it, in any
    /// letter case.
    pub fn route(self, route: &str) -> Self {
        Self { route: Some(route.trim().to_owned()), ..self }
    }

    /// Only those at this stage.
    pub fn stage(self, stage: Stage) -> Self {
        Self { standing: Standing::At(stage), ..self }
    }

    /// Only those that have ended in this way, and whose history is still kept.
    pub fn ending(self, ending: Ending) -> Self {
        Self { standing: Standing::Ended(ending), ..self }
    }

    /// Those at any stage, even if they have ended.
    pub fn including_ended(self) -> Self {
        Self { standing: Standing::Any, ..self }
    }

    /// Only those whose subject is `text`, or that have a label whose value is `text` or whose name and
    /// value are `name=value` or `name value`. Letter case and surrounding spaces do not count, nor
    /// does a `#` before the value.
    pub fn label(self, text: &str) -> Self {
        Self { label: Some(normalized(text)), ..self }
    }

    /// Only those of this [group](crate::Idempotency::groups).
    pub fn group(self, group: GroupId) -> Self {
        Self { group: Some(group), ..self }
    }

    /// Goes on from the [`next`](super::Listed::next) of a page with the same filter.
    pub fn after(self, cursor: Cursor) -> Self {
        Self { after: Some(cursor), ..self }
    }

    /// How many operations a page has at most, from 1 to 500.
    pub fn limit(self, limit: usize) -> Self {
        Self { limit: limit.clamp(1, MAX_PAGE_SIZE), ..self }
    }

    pub(super) fn has_route(&self, route: &str) -> bool {
        self.route.as_ref().is_none_or(|wanted| wanted.eq_ignore_ascii_case(route))
    }

    pub(super) fn admits(&self, state: &OperationState) -> bool {
        let status = &state.status;
        let is_in_list = match status.history() {
            None => self.standing.has_unfinished(status.stage()),
            Some(it) => {
                it.events.is_some() && it.ending().is_some_and(|it| self.standing.has_ended(it))
            }
        };
        is_in_list
            && self.has_route(&status.route)
            && self.group.is_none_or(|group| GroupId::of(state) == Some(group))
            && self.label.as_ref().is_none_or(|text| has_label(text, status))
    }
}

fn has_label(text: &str, status: &Status) -> bool {
    let is = |typed: &str, value: &str| typed == value || typed.strip_prefix('#') == Some(value);
    let is_named = |(name, value): (&String, &String)| {
        let after_name = text.strip_prefix(&normalized(name)).and_then(|rest| {
            rest.trim_start().strip_prefix('=').or_else(|| rest.strip_prefix(' '))
        });
        after_name.is_some_and(|rest| is(rest.trim(), &normalized(value)))
    };
    search_terms(status).any(|term| is(text, &term)) || status.labels.iter().any(is_named)
}

/// What a label's value may be in `text`: all of it, or what follows a name.
pub(super) fn possible_values(text: &str) -> Vec<&str> {
    let ends_of_names = text.match_indices(['=', ' ']).take_while(|(at, _)| *at <= 2 * 64);
    let mut values: Vec<_> = ends_of_names.map(|(at, _)| text[at + 1..].trim()).collect();
    values.push(text);
    values.dedup();
    values.extend(values.clone().into_iter().filter_map(|value| value.strip_prefix('#')));
    values.retain(|value| value.len() <= 2 * MAX_SEARCH_BYTES);
    values
}
