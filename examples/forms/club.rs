//! The members. They are kept in memory, in place of a database.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::Deserialize;
use uuid::Uuid;

#[derive(Deserialize)]
pub struct Application {
    /// The hidden field.
    pub token: String,
    pub name: String,
}

struct Member {
    /// Whoever knows it is signed in as this member.
    secret: String,
    name: String,
}

#[derive(Clone, Default)]
pub struct Club(Arc<Mutex<Vec<Member>>>);

impl Club {
    /// Adds a member, and returns their secret or what is wrong with the name.
    pub async fn admit(&self, name: &str) -> Result<String, &'static str> {
        let name = name.trim().to_owned();
        if !(2..=40).contains(&name.chars().count()) {
            return Err("A name has 2 to 40 characters.");
        }
        println!("admitting {name:?}");
        tokio::time::sleep(Duration::from_secs(2)).await;
        let secret = Uuid::new_v4().to_string();
        self.0.lock().push(Member { secret: secret.clone(), name });
        Ok(secret)
    }

    pub fn name_of(&self, secret: &str) -> Option<String> {
        self.0
            .lock()
            .iter()
            .find(|member| member.secret == secret)
            .map(|member| member.name.clone())
    }

    pub fn names(&self) -> Vec<String> {
        self.0.lock().iter().map(|member| member.name.clone()).collect()
    }
}
