//! The audit of one payment: its steps, how it ended, and the provider's books.

use std::{collections::HashSet, time::Duration};

use axum::http::StatusCode;

use crate::{
    audit::those_that_hold,
    clients::{Answer, History, Route},
    ledger::{Method, PaymentEvent, StepEvent, Verb},
    operator::CLOSED,
    provider::{Account, Effect},
    steps::{
        ABORTED, CANCELLED, COMMITS, DEADLINE, DECLINED, FORWARD, Habit, MARGIN, NEVER_BEGAN,
        PROMISED, SOLD_OUT, UNDO,
    },
    stores::Kind,
};

/// All that is known of one payment.
pub struct Payment<'a> {
    pub kind: Kind,
    pub history: &'a History,
    pub events: &'a [&'a PaymentEvent],
    /// When its first handler started.
    pub started: Option<Duration>,
    /// How often its handler started.
    pub starts: usize,
    /// When the store confirmed a record that has the decision to undo it.
    pub decided: Option<Duration>,
    /// The store has confirmed a record which says that `on_parked` has been called.
    pub is_marked_as_alerted: bool,
    /// The method that it would go on with, if it is listed as parked.
    pub parked_in: Option<Method>,
    pub account: &'a Account,
    pub committed: &'a HashSet<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Finished,
    Undone,
    Parked,
    /// An operator has finished it by hand, and answers for its books.
    Closed,
    /// Its client gave up before any step had an effect.
    NeverBegan,
}

struct Execution<'a> {
    id: i64,
    provider_key: &'a Option<String>,
    owner_since: Duration,
    reached: Duration,
    run: i64,
}

#[derive(Clone, Copy)]
struct Returned {
    execution: i64,
    is_ok: bool,
    at: Duration,
}

impl Payment<'_> {
    fn route(&self) -> Route {
        self.history.operation.route
    }

    fn status(&self) -> Option<StatusCode> {
        self.history.answers.last()?.status()
    }

    fn executions(&self, step: &str) -> impl Iterator<Item = Execution<'_>> {
        self.events.iter().filter_map(move |event| match event {
            PaymentEvent::Step {
                name,
                event: StepEvent::Ran { execution, provider_key, owner_since, reached, run },
            } if name == step => Some(Execution {
                id: *execution,
                provider_key,
                owner_since: *owner_since,
                reached: *reached,
                run: *run,
            }),
            _ => None,
        })
    }

    fn returns(&self, step: &str) -> impl Iterator<Item = Returned> {
        self.events.iter().filter_map(move |event| match event {
            PaymentEvent::Step { name, event: StepEvent::Returned { execution, is_ok, at } } => {
                (name == step).then_some(Returned { execution: *execution, is_ok: *is_ok, at: *at })
            }
            _ => None,
        })
    }

    fn recorded(&self, step: &str) -> Option<Returned> {
        self.returns(step).min_by_key(|returned| returned.at)
    }

    fn is_ok(&self, step: &str) -> Option<bool> {
        self.recorded(step).map(|returned| returned.is_ok)
    }

    /// When the last of these steps was reached, of those that then ran.
    fn last_reached(&self, steps: &[&str]) -> Option<Duration> {
        steps.iter().flat_map(|step| self.executions(step)).map(|it| it.reached).max()
    }

    /// When each undo started, and which forward steps it found recorded.
    fn undos(&self) -> impl Iterator<Item = (Duration, &[String])> {
        self.events.iter().filter_map(|event| match event {
            PaymentEvent::UndoStarted { at, saw } => Some((*at, &saw[..])),
            _ => None,
        })
    }

    /// Each call that has failed, with what the code made of that.
    pub fn failures(&self) -> impl Iterator<Item = (Method, Habit)> {
        self.events.iter().filter_map(|event| match event {
            PaymentEvent::Failed { method, habit } => Some((*method, *habit)),
            _ => None,
        })
    }

    fn has_failed(&self, method: Method, habit: Habit) -> bool {
        self.failures().any(|failure| failure == (method, habit))
    }

    /// Whether an operator has used the verb, and was not told that it did nothing.
    fn may_have_had(&self, wanted: Verb) -> bool {
        let is_refused = |tried| {
            self.events
                .iter()
                .any(|it| matches!(it, PaymentEvent::VerbRefused { id } if id == tried))
        };
        self.events.iter().any(|event| {
            matches!(event, PaymentEvent::VerbTried { verb, id } if *verb == wanted && !is_refused(id))
        })
    }

    /// The verbs that took effect, with when that was known and the state that they were for.
    pub fn verbs(&self) -> impl Iterator<Item = (Verb, Duration, &str)> {
        self.events.iter().filter_map(|event| match event {
            PaymentEvent::VerbDone { verb, at, seen } => Some((*verb, *at, &**seen)),
            _ => None,
        })
    }

    fn done_at(&self, wanted: Verb) -> Option<Duration> {
        self.verbs().filter(|(verb, ..)| *verb == wanted).map(|(_, at, _)| at).min()
    }

    /// Each ending that something speaks for. There must be exactly one.
    pub fn endings(&self) -> Vec<Ending> {
        let status = self.status();
        let (is, is_parked) = (|wanted| status == Some(wanted), self.parked_in.is_some());
        let is_refused = is(DECLINED) || is(SOLD_OUT) || is(ABORTED) || is(CANCELLED);
        let has_undo = self.route() != Route::Bare;
        // A payment that is parked after its response still replays that.
        let goes_on_with = |method| self.parked_in == Some(method);
        let is_cancelled = self.is_ok("cancel") == Some(true) && !is(CLOSED);
        let endings = [
            (is(StatusCode::CREATED) && !goes_on_with(Method::Then), Ending::Finished),
            (
                is_refused && !has_undo && !is(ABORTED) && !goes_on_with(Method::Undo),
                Ending::Finished,
            ),
            (
                (is_refused && has_undo || is_cancelled) && !goes_on_with(Method::Undo),
                Ending::Undone,
            ),
            (is_parked || is(StatusCode::FAILED_DEPENDENCY), Ending::Parked),
            (is(CLOSED), Ending::Closed),
            (is(NEVER_BEGAN), Ending::NeverBegan),
        ];
        endings.into_iter().filter_map(|(holds, ending)| holds.then_some(ending)).collect()
    }

    /// How long past its method's deadline a step was reached that then ran, at the least.
    pub fn overrun(&self) -> Duration {
        let (run, then) = FORWARD.split_at(3);
        let first_reached = |steps: &[&str]| {
            steps.iter().flat_map(|step| self.executions(step)).map(|it| it.reached).min()
        };
        let methods = [
            (self.recorded("order").map(|order| order.at), run),
            (first_reached(then), then),
            (first_reached(&UNDO), &UNDO),
        ];
        let has_deadline = self.route() != Route::Steps && !self.may_have_had(Verb::Resume);
        let overruns = methods.into_iter().filter_map(|(began, steps)| {
            let deadline = began? + DEADLINE + self.time_between_tries(steps, began?);
            Some(self.last_reached(steps)?.saturating_sub(deadline))
        });
        overruns.max().filter(|_| has_deadline).unwrap_or_default()
    }

    /// How long a method has lain between tries since it `began`, with no call in doubt. It may have been
    /// waiting for its turn, which uses up no deadline.
    fn time_between_tries(&self, steps: &[&str], began: Duration) -> Duration {
        let mut executions: Vec<_> = steps
            .iter()
            .flat_map(|step| {
                self.executions(step).map(move |it| (it.reached, it.owner_since, *step))
            })
            .collect();
        executions.sort();
        let idle = |&[(reached, _, step), (_, next_try, next_step)]: &[(Duration, Duration, &str);
                         2]| {
            let was_in_doubt = step == next_step && !COMMITS.contains(&step);
            if was_in_doubt { Duration::ZERO } else { next_try.saturating_sub(reached.max(began)) }
        };
        executions.array_windows().map(idle).sum()
    }

    pub fn broken_promises(&self) -> Vec<&'static str> {
        let mut broken = [self.broken_order_of_events(), self.broken_answers()].concat();
        match self.endings()[..] {
            [ending] => {
                broken.extend([self.broken_ending(ending), self.broken_books(ending)].concat())
            }
            _ => broken.push("a payment did not end in exactly one way"),
        }
        broken.extend(FORWARD.iter().chain(&UNDO).flat_map(|step| self.broken_step(step)));
        broken
    }

    fn broken_step(&self, step: &str) -> Vec<&'static str> {
        let recorded = self.recorded(step);
        let keys: HashSet<_> = self.executions(step).map(|it| it.provider_key).collect();
        let commits: Vec<_> = self
            .executions(step)
            .map(|it| it.id)
            .filter(|id| self.committed.contains(id))
            .collect();
        let is_as_recorded = match recorded {
            Some(Returned { execution, is_ok: true, .. }) => commits == [execution],
            Some(_) => commits.is_empty(),
            // If its owner died at once, no code may have come to read its value.
            None => {
                let is_cut_short = matches!(self.endings()[..], [Ending::Parked | Ending::Closed]);
                commits.len() <= usize::from(is_cut_short)
            }
        };
        those_that_hold([
            (keys.len() > 1, "a step had two provider keys"),
            (
                recorded.is_some_and(|first| {
                    self.returns(step).any(|it| it.execution != first.execution)
                }),
                "a step had two values",
            ),
            (
                recorded
                    .is_some_and(|first| self.executions(step).any(|it| it.owner_since > first.at)),
                "a recorded step ran again",
            ),
            (
                self.kind.is_sql() && COMMITS.contains(&step) && !is_as_recorded,
                "a step's writes did not agree with its recorded value",
            ),
        ])
    }

    fn broken_order_of_events(&self) -> Vec<&'static str> {
        let first_undo = self.undos().map(|(at, _)| at).min();
        let decided = [self.decided, first_undo].into_iter().flatten().min();
        // An operator's undo may meet a running try, whose next step may be about to start.
        let steps_after_verb = self.done_at(Verb::Undo).map_or(0, |at| {
            FORWARD
                .iter()
                .flat_map(|step| self.executions(step))
                .filter(|it| it.reached > at)
                .count()
        });
        let is_after = |time: Option<Duration>, steps: &[&str]| {
            time.zip(self.last_reached(steps)).is_some_and(|(time, reached)| reached > time)
        };
        let was_missed =
            |step: &&str| self.undos().any(|(_, saw)| !saw.iter().any(|name| name == step));
        let is_overdue = |at| {
            // The stores count in milliseconds.
            let allowed = DEADLINE - Duration::from_millis(50);
            self.route() != Route::Steps && self.started.is_some_and(|it| at >= it + allowed)
        };
        let is_refused = [self.is_ok("charge"), self.is_ok("sale")].contains(&Some(false))
            || self.has_failed(Method::Run, Habit::Refuses);
        let has_cause = |at| is_refused || is_overdue(at) || self.may_have_had(Verb::Undo);
        let states: HashSet<_> = self.verbs().map(|(.., seen)| seen).collect();
        let is_alerted = self.events.iter().any(|event| matches!(event, PaymentEvent::Alerted));
        let executions = FORWARD.iter().chain(&UNDO).flat_map(|step| self.executions(step));
        let purchases: HashSet<_> = executions.map(|it| it.run).collect();
        those_that_hold([
            (self.route() != Route::Bare && purchases.len() > 1, "a saga had two values"),
            (is_after(decided, &FORWARD), "a step went forward after the decision to undo"),
            (steps_after_verb > 1, "a try went on after an operator had asked for the undo"),
            (
                FORWARD.iter().filter(|step| self.recorded(step).is_some()).any(was_missed),
                "a forward step was recorded that an undo had not seen",
            ),
            (first_undo.is_some_and(|at| !has_cause(at)), "a payment was undone without a cause"),
            (self.overrun() > MARGIN, "a step ran past its deadline"),
            (
                is_after(self.done_at(Verb::Close), &[&FORWARD[..], &UNDO].concat()),
                "a step ran after its payment was closed",
            ),
            (states.len() < self.verbs().count(), "two verbs acted on one state"),
            (self.is_marked_as_alerted && !is_alerted, "an alert was skipped"),
        ])
    }

    fn broken_answers(&self) -> Vec<&'static str> {
        let (answers, last) = (&self.history.answers, self.status());
        // A replay does not wait for the replicas, so a failover may undo what it has shown.
        let is_binding = |answer: &&Answer| !self.kind.is_replicated() || answer.is_fresh();
        let may_give_way = |earlier: StatusCode| match last {
            Some(CLOSED) => true,
            _ if earlier == StatusCode::FAILED_DEPENDENCY => {
                self.may_have_had(Verb::Resume) || self.may_have_had(Verb::Undo)
            }
            Some(CANCELLED) => {
                earlier.is_success() && earlier != CLOSED && self.may_have_had(Verb::Undo)
            }
            Some(StatusCode::FAILED_DEPENDENCY) if earlier == StatusCode::CREATED => {
                self.parked_in == Some(Method::Undo) && self.may_have_had(Verb::Undo)
            }
            _ => earlier == PROMISED && last != Some(NEVER_BEGAN),
        };
        let mut statuses = answers.iter().filter(is_binding).filter_map(Answer::status);
        those_that_hold([
            (
                statuses.any(|status| Some(status) != last && !may_give_way(status)),
                "a client was told of another ending",
            ),
            (
                answers.contains(&Answer::Other { status: PROMISED, is_replay: true }),
                "a success was stored while a step had no value",
            ),
            (
                // That request came when only parked payments were listed.
                answers.last().is_some_and(Answer::is_fresh) && last != Some(NEVER_BEGAN),
                "a payment was left unfinished and unlisted",
            ),
        ])
    }

    fn broken_ending(&self, ending: Ending) -> Vec<&'static str> {
        let (is, script) = (|status| self.status() == Some(status), self.history.operation.script);
        let (order, charge, sale) = (self.is_ok("order"), self.is_ok("charge"), self.is_ok("sale"));
        let is_explained = match ending {
            _ if is(DECLINED) && charge != Some(false) || is(SOLD_OUT) && sale != Some(false) => {
                false
            }
            Ending::Finished if is(StatusCode::CREATED) => {
                sale == Some(true) && self.is_ok("receipt").is_some() == script.fate.has_receipt()
            }
            Ending::Finished => !is(CANCELLED),
            Ending::Undone => self.is_ok("cancel").is_some() == order.is_some(),
            Ending::Parked => self.parked_in.is_some_and(|method| self.may_be_parked_in(method)),
            Ending::Closed => self.may_have_had(Verb::Close),
            Ending::NeverBegan => order.is_none(),
        };
        those_that_hold([(!is_explained, "an ending did not agree with its steps")])
    }

    fn may_be_parked_in(&self, method: Method) -> bool {
        let (is, script) = (|status| self.status() == Some(status), self.history.operation.script);
        let has_asked = self.has_failed(method, Habit::Parks);
        let may_be_late = script.route != Route::Steps;
        match method {
            Method::Run => {
                let has_promised = self.has_failed(method, Habit::Swallows);
                is(StatusCode::FAILED_DEPENDENCY)
                    && (script.route == Route::Bare || has_asked || has_promised)
            }
            Method::Then => {
                is(StatusCode::CREATED)
                    && self.is_ok("sale") == Some(true)
                    && script.fate.has_receipt()
                    && (may_be_late || has_asked)
            }
            // A try that crashed may have been within a call.
            Method::Undo if script.route == Route::Bare => {
                is(ABORTED) || is(DECLINED) && self.starts > 1
            }
            Method::Undo => {
                [StatusCode::FAILED_DEPENDENCY, DECLINED, SOLD_OUT, ABORTED].into_iter().any(is)
                    && (may_be_late || has_asked)
            }
        }
    }

    fn broken_books(&self, ending: Ending) -> Vec<&'static str> {
        let [charges, refunds, receipts] =
            [Effect::Charge, Effect::Refund, Effect::Receipt].map(|it| self.account.count(it));
        let has_receipt = self.history.operation.script.fate.has_receipt();
        let is_balanced = match ending {
            Ending::Finished if self.status() == Some(StatusCode::CREATED) => {
                (charges, refunds, receipts) == (1, 0, has_receipt.into())
            }
            Ending::Finished | Ending::NeverBegan => charges + refunds + receipts == 0,
            Ending::Undone => charges == refunds,
            Ending::Parked if self.parked_in != Some(Method::Undo) => refunds == 0,
            Ending::Parked | Ending::Closed => refunds <= charges,
        };
        those_that_hold([
            (charges.max(refunds).max(receipts) > 1, "the provider did something twice"),
            (!is_balanced, "the provider's books did not balance against the order"),
        ])
    }
}
