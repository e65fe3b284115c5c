use crate::support::{Running, node};

#[tokio::test]
async fn a_browser_without_javascript_joins_once_however_it_sends_the_form() {
    let club = Running::start("forms", &[]).await;
    node("forms.test.js", &[("SERVER_URL", &club.url), ("SERVER_LOG", club.log())]).await;
}
