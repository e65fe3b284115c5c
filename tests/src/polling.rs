use std::time::Duration;

/// Polls `check` until it gives a value. Panics after a time that only a hang would take.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let poll = async {
        loop {
            match check().await {
                Some(value) => return value,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    };
    let waited = tokio::time::timeout(Duration::from_secs(60), poll).await;
    waited.unwrap_or_else(|_| panic!("gave up waiting until {what}"))
}
