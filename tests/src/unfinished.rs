//! Reads every unfinished operation, as an operator would page by page.

use idem_runtime::{Idempotency, Refusal, Unfinished, operations::Filter};

/// Adds [`unfinished`](Self::unfinished) to an [`Idempotency`].
pub trait AllUnfinished {
    /// Each unfinished operation with its steps, oldest first.
    fn unfinished(&self) -> impl Future<Output = Result<Vec<Unfinished>, Refusal>> + Send;
}

impl AllUnfinished for Idempotency {
    async fn unfinished(&self) -> Result<Vec<Unfinished>, Refusal> {
        let (mut filter, mut all) = (Filter::default().limit(usize::MAX), Vec::new());
        loop {
            let page = self.list(&filter).await?;
            for summary in page.operations {
                all.extend(self.examine(&summary.seen.into()).await?);
            }
            let Some(next) = page.next else { return Ok(all) };
            filter = filter.after(next);
        }
    }
}
