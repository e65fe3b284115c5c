//! The contract of [`Operations`](crate::store::Operations), as checks that run on any
//! implementation.

mod lists;
#[doc(hidden)]
pub mod probe;
mod queues;
mod races;
mod subjects;
mod writes;

use self::probe::Probe;
use crate::store::Store;

pub(super) async fn check(probe: &Probe<impl Store>) {
    Box::pin(writes::check(probe)).await;
    Box::pin(subjects::check(probe)).await;
    Box::pin(queues::check(probe)).await;
    Box::pin(lists::check(probe)).await;
    Box::pin(races::check(probe)).await;
    probe.clean_up().await;
}
