//! Carries the task-locals that are set outside the layer over to the task of a request whose
//! client has left.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::task::LocalKey;

type Job = BoxFuture<'static, ()>;

/// Puts a job in the scope of one captured value.
type Scope = Box<dyn FnOnce(Job) -> Job + Send>;

/// The task-locals that the app has asked to keep.
#[derive(Clone, Default)]
pub(crate) struct TaskLocals(Vec<Arc<dyn Key>>);

/// Their values in one task.
pub(super) struct Captured(Vec<Scope>);

trait Key: Send + Sync {
    /// `None` if the current task has no value.
    fn capture(&self) -> Option<Scope>;
}

impl<T: Clone + Send + 'static> Key for &'static LocalKey<T> {
    fn capture(&self) -> Option<Scope> {
        let (key, value) = (*self, self.try_with(T::clone).ok()?);
        Some(Box::new(move |job| Box::pin(key.scope(value, job))))
    }
}

impl TaskLocals {
    pub(crate) fn keep<T: Clone + Send + 'static>(&mut self, key: &'static LocalKey<T>) {
        self.0.push(Arc::new(key));
    }

    pub(super) fn capture(&self) -> Captured {
        Captured(self.0.iter().filter_map(|key| key.capture()).collect())
    }
}

impl Captured {
    pub(super) fn around(self, job: Job) -> Job {
        self.0.into_iter().fold(job, |job, scope| scope(job))
    }
}
