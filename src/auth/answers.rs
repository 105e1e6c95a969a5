//! Asks servers about logins as seldom as is safe, and fairly.
//!
//! Logins that ask the same thing share one question. A yes is kept apart from every no, so that no flood of strangers
//! or guesses can push it out, and it stands in while the server cannot be asked.

use std::collections::HashMap;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use metrics::counter;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout_at};

use super::lines::Lines;
use super::questions::{Answer, Question};
use crate::admission::{Gate, Rate, Refusal};
use crate::backend::Secret;
use crate::protocol::{PgError, code, scram};
use crate::server::Service;

/// A secret's change shows within this time.
const MAX_LOOKUP_AGE: Duration = Duration::from_secs(10);
/// Longer, since each try is a connection, and a new password needs no waiting.
const MAX_TRY_AGE: Duration = Duration::from_secs(25);
/// For a user who was not found, or whose secret a client has failed to match.
const MAX_AGE_IN_DOUBT: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const MAX_ACCEPTED: usize = 50_000;
const MAX_LATEST: usize = 1000;
/// For each entry of `databases`.
const MAX_AT_ONCE: usize = 2;
const TRY_RATE: Rate = Rate { per_second: 100.0, burst: NonZeroU32::MIN.saturating_add(19) };
const RULE: &str = "logins checked by the server";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Lookup,
    Password,
    NoPassword,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Subject {
    pub kind: Kind,
    pub database: String,
    pub user: String,
}

/// One login's need of an answer.
pub struct Inquiry {
    pub subject: Subject,
    /// Of the password that is tried, if one is.
    pub fingerprint: scram::Key,
    pub question: Question,
    pub service: Arc<Service>,
    /// The name of the database's entry.
    pub entry: String,
    pub client: Option<IpAddr>,
    pub deadline: Instant,
}

struct Accepted {
    secret: Arc<Secret>,
    fingerprint: scram::Key,
    asked: Instant,
    is_doubted: AtomicBool,
}

struct Limits {
    rate: Option<Gate>,
    at_once: Arc<Semaphore>,
}

pub struct Answers {
    accepted: Cache<Subject, Arc<Accepted>>,
    /// Whatever it was, and when it came, for those who waited for it.
    latest: Cache<(Subject, scram::Key), (Answer, Instant)>,
    /// Older answers were given under other settings.
    valid_from: Mutex<Instant>,
    limits: Mutex<HashMap<(String, Kind), Arc<Limits>>>,
    lines: Lines,
}

impl Default for Answers {
    fn default() -> Self {
        Self {
            accepted: Cache::with_weighter(64, MAX_ACCEPTED as u64, quick_cache::UnitWeighter),
            latest: Cache::with_weighter(64, MAX_LATEST as u64, quick_cache::UnitWeighter),
            valid_from: Mutex::new(Instant::now()),
            limits: Mutex::default(),
            lines: Lines::default(),
        }
    }
}

impl Answers {
    pub fn doubt_all(&self) {
        *self.valid_from.lock() = Instant::now();
    }

    pub fn doubt(&self, subject: &Subject) {
        self.accepted.peek(subject).inspect(|accepted| accepted.is_doubted.store(true, Relaxed));
    }

    fn last_yes(&self, subject: &Subject, fingerprint: &scram::Key) -> Option<Arc<Accepted>> {
        self.accepted.get(subject).filter(|accepted| accepted.fingerprint == *fingerprint)
    }

    /// A yes that is recent enough to need no asking.
    pub fn at_hand(&self, subject: &Subject, fingerprint: &scram::Key) -> Option<Arc<Secret>> {
        let accepted = self.last_yes(subject, fingerprint)?;
        let max_age = match subject.kind {
            _ if accepted.secret.is_refused() => return None,
            _ if accepted.is_doubted.load(Relaxed) => MAX_AGE_IN_DOUBT,
            Kind::Lookup => MAX_LOOKUP_AGE,
            Kind::Password | Kind::NoPassword => MAX_TRY_AGE,
        };
        (accepted.asked.elapsed() < max_age && accepted.asked >= *self.valid_from.lock())
            .then(|| accepted.secret.clone())
    }

    /// Never `Silence`.
    pub async fn get(self: &Arc<Self>, inquiry: Inquiry) -> Answer {
        let inquiry = Arc::new(inquiry);
        let server = &inquiry.service.server;
        if let Some(last) = self.last_yes(&inquiry.subject, &inquiry.fingerprint) {
            server.note_work();
            let outage = async {
                while server.is_answering() {
                    sleep(RETRY_PAUSE).await;
                }
            };
            return tokio::select! {
                biased;
                () = outage => Answer::Yes(last.secret.clone()),
                answer = self.ask(&inquiry, true) => match answer {
                    Answer::Silence(_) => Answer::Yes(last.secret.clone()),
                    answer => answer,
                },
            };
        }
        let mut silence = None;
        let asking = async {
            loop {
                match self.ask(&inquiry, false).await {
                    Answer::Silence(cause) => silence = Some(cause),
                    answer => return answer,
                }
                // Not before asking: this login may be the only one with which the server can be found.
                if let Some(trouble) = server.share(Instant::now()).err().filter(|_| !server.is_answering()) {
                    return refused(Refusal::BreakerOpen(trouble));
                }
                sleep(RETRY_PAUSE.mul_f64(1.0 + rand::random::<f64>())).await;
            }
        };
        timeout_at(inquiry.deadline.into(), asking).await.unwrap_or_else(|_| match silence {
            Some(cause) => {
                let message = format_args!("cannot ask the database server about this login: {cause}");
                Answer::Error(
                    PgError::fatal(code::REFUSED, message).with_hint("Retry after a random pause of a few seconds."),
                )
            }
            None => refused(Refusal::WaitedTooLong(RULE)),
        })
    }

    /// Addresses take turns, and within an address its users do, so that a flood delays little but itself. A login
    /// that was accepted before waits for neither.
    async fn ask(self: &Arc<Self>, inquiry: &Arc<Inquiry>, is_renewal: bool) -> Answer {
        let (key, arrival) = ((inquiry.subject.clone(), inquiry.fingerprint), Instant::now());
        let shared = || {
            let (answer, at) = self.latest.get(&key)?;
            let is_stranger = key.0.kind == Kind::Lookup && matches!(answer, Answer::No(_));
            (at >= arrival || (is_stranger && at.elapsed() < MAX_AGE_IN_DOUBT)).then_some(answer)
        };
        let (limits, place) = (self.limits(inquiry), (&inquiry.entry, key.0.kind, inquiry.client));
        let (mut user_turn, mut address_turn) = (None, None);
        if !is_renewal {
            user_turn = Some(self.lines.enter((place, &key.0.user)).await);
            if let Some(answer) = shared() {
                return answer;
            }
            address_turn = Some(self.lines.enter(place).await);
        }
        let question_turn = self.lines.enter(&key).await;
        if let Some(answer) = shared() {
            return answer;
        }
        if let Some(gate) = limits.rate.as_ref().filter(|_| !is_renewal)
            && let Err(refusal) = gate.pass(inquiry.deadline).await
        {
            return refused(refusal);
        }
        let permit = limits.at_once.clone().acquire_owned().await;
        drop(address_turn);
        // In a task of its own, so that a client that leaves neither frees its place early nor breaks off a query.
        let (answers, inquiry) = (self.clone(), inquiry.clone());
        let asking = tokio::spawn(async move {
            let _held = (user_turn, question_turn, permit);
            let asked = Instant::now();
            answers.record(key, inquiry.question.ask(&inquiry.service, &inquiry.subject.user).await, asked)
        });
        asking.await.unwrap_or_else(|stopped| Answer::Silence(stopped.to_string()))
    }

    fn limits(&self, inquiry: &Inquiry) -> Arc<Limits> {
        let kind = inquiry.subject.kind;
        let new = || Limits {
            rate: (kind != Kind::Lookup).then(|| Gate::new(RULE, &inquiry.entry, TRY_RATE, usize::MAX)),
            at_once: Arc::new(Semaphore::new(MAX_AT_ONCE)),
        };
        // Tries count together, with a password or without.
        let key = (inquiry.entry.clone(), if kind == Kind::Lookup { kind } else { Kind::Password });
        self.limits.lock().entry(key).or_insert_with(|| Arc::new(new())).clone()
    }

    fn record(&self, (subject, fingerprint): (Subject, scram::Key), mut answer: Answer, asked: Instant) -> Answer {
        let before = self.accepted.peek(&subject);
        let outcome = match &mut answer {
            Answer::Yes(secret) => {
                match before {
                    Some(before) if before.secret.password == secret.password => *secret = before.secret.clone(),
                    Some(before) => before.secret.retire(),
                    None => {}
                }
                let accepted = Accepted { secret: secret.clone(), fingerprint, asked, is_doubted: false.into() };
                self.accepted.insert(subject.clone(), Arc::new(accepted));
                "accepted"
            }
            Answer::No(_) | Answer::Error(_) => {
                self.accepted.remove_if(&subject, |accepted| accepted.fingerprint == fingerprint);
                "refused"
            }
            Answer::Silence(_) => "unanswered",
        };
        let name =
            if subject.kind == Kind::Lookup { "pgsluice_auth_lookups_total" } else { "pgsluice_auth_tries_total" };
        counter!(name, "outcome" => outcome).increment(1);
        self.latest.insert((subject, fingerprint), (answer.clone(), Instant::now()));
        answer
    }
}

fn refused(refusal: Refusal) -> Answer {
    counter!("pgsluice_logins_refused_total", &refusal.labels()).increment(1);
    Answer::Error(PgError::from(refusal).into_fatal())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Password;

    fn subject(kind: Kind, user: &str) -> Subject {
        Subject { kind, database: "app".into(), user: user.into() }
    }

    fn yes(password: &str) -> Answer {
        Answer::Yes(Arc::new(Secret::new(Password::Plain(password.into()))))
    }

    #[test]
    fn a_yes_is_asked_again_when_it_is_old_doubted_or_from_other_settings() {
        let (answers, now) = (Answers::default(), Instant::now());
        *answers.valid_from.lock() = now - MAX_TRY_AGE * 2;
        let holds_after = |kind, seconds| {
            answers.record((subject(kind, "u"), [0; 32]), yes("a"), now - Duration::from_secs(seconds));
            answers.at_hand(&subject(kind, "u"), &[0; 32]).is_some()
        };
        assert_eq!([11, 2].map(|age| holds_after(Kind::Lookup, age)), [false, true]);
        assert_eq!([26, 11].map(|age| holds_after(Kind::Password, age)), [false, true]);
        answers.doubt(&subject(Kind::Lookup, "u"));
        assert!(answers.at_hand(&subject(Kind::Lookup, "u"), &[0; 32]).is_none());
        answers.doubt_all();
        assert!(answers.at_hand(&subject(Kind::Password, "u"), &[0; 32]).is_none());
    }

    #[test]
    fn only_a_newer_password_or_its_own_refusal_ends_a_yes() {
        let (answers, user) = (Answers::default(), subject(Kind::Password, "u"));
        let record = |subject: &Subject, password, answer| {
            answers.record((subject.clone(), [password; 32]), answer, Instant::now())
        };
        let holds = |password| answers.last_yes(&user, &[password; 32]).is_some();
        record(&user, 1, yes("a"));
        record(&user, 1, Answer::Silence(String::new()));
        record(&user, 2, Answer::No(String::new()));
        for number in 0..5 * MAX_LATEST {
            record(&subject(Kind::Password, &number.to_string()), 1, Answer::No(String::new()));
        }
        assert!(holds(1) && !holds(2) && answers.latest.len() <= MAX_LATEST);
        record(&user, 2, yes("b"));
        assert!(!holds(1) && holds(2));
        record(&user, 2, Answer::No(String::new()));
        assert!(!holds(2));
    }
}
