//! A provider whose payments wait for their customers, and whose refunds are pending at first.
//!
//! A payment that has been voided stays so, even if the call that creates it comes later. So the
//! books assume no speed.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use axum::{Json, Router, extract::State, routing::post};
use serde::{Deserialize, Serialize};

use super::Tab;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Standing {
    Open,
    Approved,
    Declined,
    Voided,
    Refunding,
    Refunded,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Call {
    Create,
    Look,
    /// It does nothing to a payment that has been approved.
    Void,
    Refund,
}

#[derive(Clone, Debug)]
pub struct Payment {
    pub tab: Tab,
    key: String,
    pub standing: Standing,
}

/// What the bank has done for one order.
#[derive(Clone, Debug, Default)]
pub struct Account {
    pub payments: Vec<Payment>,
    /// A payment was created while another could still take the customer's money, or had it.
    pub has_overlapped: bool,
}

#[derive(Clone, Default)]
pub struct Bank(Arc<Mutex<HashMap<u32, Account>>>);

impl Bank {
    pub fn routes(&self) -> Router {
        let answer = async |State(bank): State<Self>, Json((tab, key, call))| {
            Json(bank.answer(tab, key, call))
        };
        Router::new().route("/bank", post(answer)).with_state(self.clone())
    }

    fn answer(&self, tab: Tab, key: String, call: Call) -> Standing {
        use Standing::*;
        let mut accounts = self.0.lock().unwrap();
        let Account { payments, has_overlapped } = accounts.entry(tab.order).or_default();
        let Some(payment) = payments.iter_mut().find(|it| it.key == key) else {
            let standing = if matches!(call, Call::Create) { Open } else { Voided };
            let is_live = |it: &Payment| matches!(it.standing, Open | Approved | Refunding);
            *has_overlapped |= standing == Open && payments.iter().any(is_live);
            payments.push(Payment { tab, key, standing });
            return standing;
        };
        payment.standing = match (call, payment.standing) {
            (Call::Void, Open) => Voided,
            (Call::Refund, Approved) => Refunding,
            (Call::Look, Refunding) if rand::random_bool(0.7) => Refunded,
            (_, standing) => standing,
        };
        payment.standing
    }

    /// The customer answers the bank's page. Says whether that was still open.
    pub fn decide(&self, tab: Tab, standing: Standing) -> bool {
        let mut accounts = self.0.lock().unwrap();
        let mut payments = accounts.entry(tab.order).or_default().payments.iter_mut();
        let open = payments.find(|it| it.tab == tab && it.standing == Standing::Open);
        open.map(|payment| payment.standing = standing).is_some()
    }

    pub fn account(&self, order: u32) -> Account {
        self.0.lock().unwrap().get(&order).cloned().unwrap_or_default()
    }
}
