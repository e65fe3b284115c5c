//! A provider that honours idempotency keys, and fails in the ways that a real one does.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::http::StatusCode;
use idem_tests::eventually;
use tokio::time::Instant;
use uuid::Uuid;

use super::HOUR;

/// PayPal's Orders API keeps a key for this long.
const KEY_MEMORY: Duration = Duration::from_hours(6);

/// What a call of one kind does.
#[derive(Clone, Copy, Debug)]
pub enum Act {
    Works,
    /// It has no effect, and gives this status.
    Gives(u16),
    /// It has its effect, and its reply is lost.
    LosesReply,
    /// It times out at once, and lands after this long. Until then its key is in use.
    LandsAfter(Duration),
    /// It has its effect, and never answers.
    Hangs,
}

#[derive(Clone, Default)]
pub struct Bank(Arc<Mutex<Books>>);

#[derive(Default)]
struct Books {
    acts: HashMap<&'static str, Act>,
    calls: Vec<(&'static str, Instant)>,
    effects: Vec<Effect>,
    search_lag: Duration,
}

struct Effect {
    kind: &'static str,
    key: Uuid,
    lands_at: Instant,
}

impl Bank {
    pub fn set(&self, kind: &'static str, act: Act) {
        self.0.lock().unwrap().acts.insert(kind, act);
    }

    pub fn lag_search_by(&self, lag: Duration) {
        self.0.lock().unwrap().search_lag = lag;
    }

    /// Its value is the kind of call.
    pub async fn call(&self, kind: &'static str, key: Uuid) -> Result<String, StatusCode> {
        let act = {
            let (books, now) = (&mut *self.0.lock().unwrap(), Instant::now());
            books.calls.push((kind, now));
            let act = books.acts.get(kind).copied().unwrap_or(Act::Works);
            let is_known = |it: &&Effect| it.key == key && now < it.lands_at + KEY_MEMORY;
            match (books.effects.iter().find(is_known), act) {
                (_, Act::Gives(status)) => return Err(StatusCode::from_u16(status).unwrap()),
                (Some(known), _) if known.kind != kind => return Err(StatusCode::BAD_REQUEST),
                (Some(known), _) if now < known.lands_at => return Err(StatusCode::CONFLICT),
                (Some(_), Act::LandsAfter(_)) => return Ok(kind.into()),
                (Some(_), _) => {}
                (None, Act::LandsAfter(time)) => {
                    books.effects.push(Effect { kind, key, lands_at: now + time })
                }
                (None, _) => books.effects.push(Effect { kind, key, lands_at: now }),
            }
            act
        };
        match act {
            Act::Works => Ok(kind.into()),
            Act::Hangs => {
                tokio::time::sleep(1000 * HOUR).await;
                Err(StatusCode::GATEWAY_TIMEOUT)
            }
            _ => Err(StatusCode::GATEWAY_TIMEOUT),
        }
    }

    /// Whether its search shows an effect with this key.
    pub fn finds(&self, key: Uuid) -> Result<bool, StatusCode> {
        let books = self.0.lock().unwrap();
        let is_shown =
            |it: &Effect| it.key == key && it.lands_at + books.search_lag <= Instant::now();
        Ok(books.effects.iter().any(is_shown))
    }

    /// What it has done or is about to, in order.
    pub fn effects(&self) -> String {
        self.0.lock().unwrap().effects.iter().map(|it| it.kind).collect::<Vec<_>>().join(" ")
    }

    /// When each call of this kind came.
    pub fn calls(&self, kind: &str) -> Vec<Instant> {
        self.0.lock().unwrap().calls.iter().filter(|it| it.0 == kind).map(|it| it.1).collect()
    }

    pub async fn called(&self, kind: &str, times: usize) {
        eventually(kind, async || (self.calls(kind).len() >= times).then_some(())).await;
    }
}
