//! The rules for which step may come next within one try. Nothing here does I/O.

use std::collections::{HashMap, HashSet};

use super::log::{Log, MAX_STEPS};
use crate::record::link::Step;

pub(super) const MAX_NAME_BYTES: usize = 255;

/// What one try has done with its steps' names.
#[derive(Default)]
pub(super) struct Names {
    /// The steps that it has got a value from.
    used: HashSet<String>,
    /// The recorded steps that it has looked at, under the names that they were recorded with.
    read: HashSet<String>,
    /// The name that a step had before a deploy.
    former: HashMap<String, String>,
    /// The step that it has started and not recorded. It may have failed or been dropped.
    pub(super) unrecorded: Option<String>,
}

impl Names {
    pub(super) fn rename(&mut self, former: &str, name: &str) {
        self.former.insert(name.to_owned(), former.to_owned());
    }

    /// The names that a step has had, from `name` back to its first. A step that got its first name
    /// back makes a circle, which ends at that name.
    fn history<'a>(&'a self, name: &'a str) -> Vec<&'a str> {
        let mut names = vec![name];
        while let Some(former) = self.former.get(names[names.len() - 1]) {
            let is_circle = names.contains(&former.as_str());
            names.push(former);
            if is_circle {
                break;
            }
        }
        names
    }

    /// The label of the step's downstream key, which is its first name.
    pub(super) fn label<'a>(&'a self, name: &'a str) -> &'a str {
        self.history(name).pop().unwrap_or(name)
    }

    /// The step's checkpoint, under the latest of its names that has one. A value that an operator
    /// gave under one name does not hide a value that the step recorded under another.
    pub(super) fn read<'a>(&mut self, log: &'a Log, name: &str) -> Option<&'a Step> {
        let found: Vec<_> = self.history(name).into_iter().filter_map(|it| log.step(it)).collect();
        self.read.extend(found.iter().map(|step| step.name.clone()));
        let recorded = found.iter().find(|step| step.value.is_some() && !step.is_resolved);
        recorded.or(found.first()).copied()
    }

    /// Says whether the step has a checkpoint. Otherwise it is to run. The error ends a sentence
    /// about the step.
    pub(super) fn reach(&mut self, log: &Log, name: &str) -> Result<bool, String> {
        if let Some(failed) = self.unrecorded.as_ref().filter(|failed| *failed != name) {
            return Err(format!(
                "follows the step {failed:?}, which gave no value, so a retry could take another \
                 branch: return that error, or record the failure as a value, with a nested \
                 `Result` in `run` or with `try_commit`"
            ));
        }
        let is_recorded = self.read(log, name).is_some();
        if is_recorded && !self.used.insert(name.to_owned()) {
            Err("is used twice: give each step a name of its own".into())
        } else if name.len() > MAX_NAME_BYTES {
            Err("has a name of more than 255 bytes".into())
        } else if !is_recorded && log.count_of_steps() >= MAX_STEPS {
            Err("is past the limit of 10,000 steps".into())
        } else {
            self.unrecorded = (!is_recorded).then(|| name.to_owned());
            Ok(is_recorded)
        }
    }

    /// The recorded steps that this try has not looked at.
    pub(super) fn unread<'a>(&self, log: &'a Log) -> Vec<&'a str> {
        log.steps()
            .map(|step| step.name.as_str())
            .filter(|name| !self.read.contains(*name))
            .collect()
    }

    /// Lets the steps so far be replayed, as they are on a retry.
    #[cfg(feature = "testing")]
    pub(super) fn start_over(&mut self) {
        self.used.clear();
    }
}
