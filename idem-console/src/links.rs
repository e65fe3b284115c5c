//! The console's addresses. They are relative, so they hold under any prefix, even one that a proxy
//! strips.

use axum::extract::{OriginalUri, Request};
use idem_runtime::{
    operations::{Stage, Summary},
    store::RecordId,
};

use crate::{lookup::Search, verb::Verb};

#[derive(Clone)]
pub(crate) struct Links {
    /// Leads from the current page to the console's root, and ends in a slash.
    root: String,
}

impl From<&Request> for Links {
    fn from(request: &Request) -> Self {
        let root = match request.uri().path() {
            // To a browser at `/admin/console`, the current directory is `/admin/`.
            "/" => {
                let whole = request.extensions().get::<OriginalUri>().map_or("", |uri| uri.path());
                let last = whole.rsplit('/').next().filter(|last| !last.is_empty());
                last.map_or_else(|| "./".into(), |last| format!("./{last}/"))
            }
            path => format!("./{}", "../".repeat(path.matches('/').count().saturating_sub(1))),
        };
        Self { root }
    }
}

impl Links {
    pub(crate) fn overview(&self) -> String {
        format!("{}overview", self.root)
    }

    pub(crate) fn find(&self) -> String {
        format!("{}find", self.root)
    }

    pub(crate) fn list(&self) -> String {
        format!("{}operations", self.root)
    }

    pub(crate) fn search(&self, search: &Search) -> String {
        format!("{}?{}", self.list(), serde_urlencoded::to_string(search).unwrap_or_default())
    }

    /// An empty `route` stands for all.
    pub(crate) fn stage(&self, stage: Stage, route: &str) -> String {
        self.search(&Search {
            stage: stage.as_str().into(),
            route: route.into(),
            ..Search::default()
        })
    }

    pub(crate) fn operation(&self, id: RecordId) -> String {
        format!("{}/{id}", self.list())
    }

    /// Once an operation has ended, its key may have another.
    pub(crate) fn of(&self, operation: &Summary) -> String {
        match operation.stage {
            Stage::Ended => format!("{}?seen={}", self.operation(operation.id), operation.seen),
            _ => self.operation(operation.id),
        }
    }

    pub(crate) fn many(&self, verb: Verb, search: &Search) -> String {
        let query = serde_urlencoded::to_string(search.whole()).unwrap_or_default();
        format!("{}many/{}?{query}", self.root, verb.name())
    }

    pub(crate) fn job(&self, id: &str) -> String {
        format!("{}jobs/{id}", self.root)
    }

    pub(crate) fn verb(&self, id: RecordId, verb: Verb) -> String {
        format!("{}/{}", self.operation(id), verb.name())
    }

    pub(crate) fn json(&self, id: RecordId) -> String {
        format!("{}api/operations/{id}", self.root)
    }
}
