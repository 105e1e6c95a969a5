//! When a transaction has ended: asks the server what the client left, and carries it off or pins the backend.
//!
//! Asking for the outcome spares us emulating rollbacks. Most transactions leave nothing, and cost nothing here.

use std::fmt::Write;
use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Instant;

use super::Relay;
use super::harvest::LOCK_TIMEOUT;
use crate::backend::{Failure, Outcome, SlotName};
use crate::client::{Exit, HIGH_WATER};
use crate::config::Mode;
use crate::pool::{PinReason, SetOutcome};
use crate::protocol::frame::Message;
use crate::session::{OF_ONE_TRANSACTION, Sequences, Settings, Signals, assignment};
use crate::sql::{Effects, Lone, quote};

/// The client's `search_path` is in force, so nothing here is left to it.
const EQUALS: &str = "OPERATOR(pg_catalog.=)";
const LOCK_NOT_AVAILABLE: &str = "55P03";
/// Settings that `pg_settings` omits.
const IDENTITY: [&str; 2] = ["session_authorization", "role"];
/// In order of precedence: temporary objects make everything else opaque.
const HOLDINGS: [(PinReason, &str); 3] = [
    (
        PinReason::TemporaryObject,
        "pg_catalog.pg_depend WHERE refclassid = 2615 AND refobjid = pg_catalog.pg_my_temp_schema()",
    ),
    (
        PinReason::AdvisoryLock,
        "pg_catalog.pg_lock_status() WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()",
    ),
    (PinReason::HeldCursor, "pg_catalog.pg_cursor() WHERE is_holdable"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Harvest {
    None,
    Quick,
    Careful,
}

/// What is asked of the server.
struct Inquiry {
    harvest: Harvest,
    /// Settings to read by name.
    settings: Vec<Box<str>>,
    /// Whether to scan `pg_settings` for the rest, which takes half a millisecond.
    scans_settings: bool,
    /// A custom setting, to learn whether anything defines it.
    custom: Option<Box<str>>,
    holdings: bool,
    channels: bool,
}

/// What a setting that `pg_settings` omits usually reads when it is not set.
fn blank(name: &str) -> Option<&'static str> {
    if name == "role" { Some("none") } else { name.contains('.').then_some("") }
}

/// The rows that begin with one label, without it.
fn rows<'a>(outcome: &'a Outcome, label: &'a str) -> impl Iterator<Item = &'a [String]> {
    outcome
        .rows
        .iter()
        .filter_map(move |row| row.split_first().filter(|(first, _)| *first == label).map(|(_, rest)| rest))
}

fn decoded<'a>(outcome: &'a Outcome, label: &'a str) -> impl Iterator<Item = Vec<u8>> {
    rows(outcome, label).filter_map(|row| quote::decode(row.first()?))
}

impl Relay<'_> {
    #[inline]
    pub(super) fn has_unsettled_business(&self) -> bool {
        let effects = Effects::SEQUENCES | Effects::OPAQUE | Effects::HOLDINGS | Effects::TAINTS | Effects::LISTENS;
        let is_dirty =
            self.footprint.may_have(effects | Effects::UNSURE_SETTINGS) || !self.footprint.verdict.settings.is_empty();
        (is_dirty || self.pin.is_some() || self.flow.withholds_ready)
            && self.client.pool.config.pool.mode != Mode::Session
    }

    /// Whether settling can add to the reply: a LISTEN must be in force before the client hears that it has
    /// committed, and its own notifications and changed settings come before its ReadyForQuery.
    #[inline]
    pub(super) fn has_more_to_tell(&self) -> bool {
        (self.footprint.may_have(Effects::OPAQUE) || self.concerns_channels())
            && self.client.pool.config.pool.mode != Mode::Session
    }

    #[inline]
    pub(super) fn concerns_channels(&self) -> bool {
        self.footprint.has(Effects::LISTENS)
            || (self.footprint.has(Effects::NOTIFIES) && !self.client.session.channels.is_empty())
    }

    #[inline]
    pub(super) fn keeps_backend(&self) -> bool {
        let is_pinned = self.pin.as_ref().is_some_and(|pin| pin.reason().is_some());
        let is_session = self.client.pool.config.pool.mode == Mode::Session
            && !matches!(self.flow.preamble, super::Preamble::Failed(_));
        is_pinned || is_session || self.flow.long_unnamed == Some(false)
    }

    pub(super) fn holds_temporary_objects(&self) -> bool {
        self.pin.as_ref().is_some_and(|pin| pin.reason() == Some(PinReason::TemporaryObject))
    }

    /// Gets ready for the next transaction of a client that keeps its backend.
    pub(super) fn rest(&mut self) {
        if self.footprint.has(Effects::TAINTS) {
            self.spoiled = Some("it holds state that cannot be reset");
        }
        self.footprint.reset();
        (self.flow.has_worked, self.flow.has_run) = (false, false);
        self.lease.backend.statements.tidy();
    }

    pub(super) async fn settle(&mut self) -> Result<(), Exit> {
        let pool = self.client.pool.clone();
        self.footprint.resolve(&pool).await;
        if self.footprint.has(Effects::DDL) {
            pool.site.catalog.invalidate();
        }
        let mut inquiry = self.inquiry();
        let outcome = self.ask(&mut inquiry).await.inspect_err(|_| self.is_broken = true)?;
        let restoring = self.carry_settings(&inquiry, &outcome);
        if !restoring.is_empty() {
            let restored = self.lease.backend.insist(&restoring.join("; ")).await.and_then(Outcome::succeeded);
            restored.inspect_err(|_| self.is_broken = true)?;
        }
        self.client
            .session
            .sequences
            .record(rows(&outcome, "last").flat_map(|row| ["last"].into_iter().chain(row.iter().map(|word| &**word))));
        outcome.notices.iter().for_each(|notice| self.client.session.sequences.record_notice(notice));
        let listens = inquiry.channels && self.carry_channels(&outcome).await?;
        self.update_pin(&inquiry, &outcome, listens);
        self.lease.backend.has_temporary_schema |= rows(&outcome, "schema").count() > 0;
        self.lease.backend.has_notified |= self.footprint.has(Effects::NOTIFIES | Effects::OPAQUE);
        if !self.client.session.channels.is_empty() {
            self.claim_notifications().await;
            self.deliver_backlog().await?;
        }
        if std::mem::take(&mut self.flow.withholds_ready) {
            self.client.session.report(&self.lease.backend.reported, self.client.wire.output.tail());
            self.status.write(self.client.wire.output.tail());
        }
        Ok(())
    }

    /// Passes on the notifications that are waiting now, as fast as the client reads them.
    async fn deliver_backlog(&mut self) -> Result<(), Exit> {
        for _ in 0..self.client.mailbox.backlog_bytes().div_ceil(HIGH_WATER) {
            let has_room = poll_fn(|cx| {
                while self.client.wire.output.len() >= HIGH_WATER {
                    self.client.poll_signals(cx)?;
                    if !self.client.poll_socket(cx)? {
                        self.poll_stall(cx)?;
                        return Poll::Pending;
                    }
                }
                Poll::Ready(Ok::<_, Exit>(()))
            });
            has_room.await?;
            self.stall = None;
            self.client.between_transactions(Signals::NOTIFIED)?;
        }
        Ok(())
    }

    /// Waits for what the backend has notified so far. What it notifies from now on is this client's doing.
    pub(super) async fn claim_notifications(&mut self) {
        if std::mem::take(&mut self.lease.backend.has_notified) {
            self.client.pool.site.hub.catch_up().await;
        }
        self.client.mailbox.set_backend(self.lease.backend.canceller.key.pid);
    }

    fn inquiry(&mut self) -> Inquiry {
        let holdings = self.footprint.has(Effects::OPAQUE | Effects::HOLDINGS);
        if holdings && self.holds_temporary_objects() {
            self.footprint.add_opaque();
        }
        let (footprint, session) = (&self.footprint, &self.client.session);
        let is_opaque = footprint.has(Effects::OPAQUE);
        let mut settings = footprint.verdict.settings.clone();
        // After an error, a setting may be one that this user can read but not set, and so could not be replayed.
        let scans_settings =
            is_opaque || footprint.has(Effects::UNSURE_SETTINGS) || (footprint.has_failed && !settings.is_empty());
        if scans_settings {
            let unlisted = session.settings.names().filter(|name| name.contains('.') || *name == "statement_timeout");
            settings.extend(unlisted.chain(IDENTITY).map(Box::from));
            settings.sort_unstable();
            settings.dedup();
        }
        let custom = match footprint.sets.as_ref().map(|(_, sql)| sql.lone()) {
            Some([Lone::Set { name, .. }]) if name.contains('.') && !scans_settings => Some(name.clone()),
            _ => None,
        };
        Inquiry {
            harvest: match footprint.has(Effects::SEQUENCES | Effects::OPAQUE) {
                false => Harvest::None,
                true if footprint.draws_surely() && Sequences::quick_query(&footprint.verdict).is_some() => {
                    Harvest::Quick
                }
                true => Harvest::Careful,
            },
            settings,
            scans_settings,
            custom: custom.filter(|name| self.client.pool.known_settings.is_free_form(name, Instant::now()).is_none()),
            holdings,
            channels: holdings || footprint.has(Effects::LISTENS),
        }
    }

    async fn ask(&mut self, inquiry: &mut Inquiry) -> Result<Outcome, Failure> {
        loop {
            let query = self.query_for(inquiry);
            if query.is_empty() {
                return Ok(Outcome::default());
            }
            let outcome = self.lease.backend.insist(&query).await?;
            outcome.notifications.iter().for_each(|notification| self.take_notification(Message(notification)));
            inquiry.harvest = match (&outcome.error, inquiry.harvest) {
                (None, _) | (_, Harvest::None) => return outcome.succeeded(),
                (Some(error), Harvest::Quick) if error.is(LOCK_NOT_AVAILABLE) => Harvest::Careful,
                (_, Harvest::Quick) => {
                    self.footprint.sequence_shapes.iter().for_each(|shape| shape.skips_sequences.store(true, Relaxed));
                    Harvest::Careful
                }
                // Without PL/pgSQL the values are lost, and asking for them is an error.
                (_, Harvest::Careful) => {
                    (self.client.session.sequences, self.footprint.needs_scrub) = (Sequences::default(), true);
                    Harvest::None
                }
            };
        }
    }

    /// One round trip. What changes the backend comes last, so that the query can be repeated if it fails.
    fn query_for(&mut self, inquiry: &Inquiry) -> String {
        let mut query = String::new();
        let mut add = |statement: &str| _ = write!(query, "{statement};");
        for (index, name) in inquiry.settings.iter().enumerate() {
            let (literal, value) = (quote::literal(name.as_bytes()), quote::encoded("v"));
            // A role or a database may have a default of its own, and then a blank value must be carried.
            let default = match blank(name).filter(|_| !inquiry.scans_settings) {
                Some(blank) => format!(
                    "CASE WHEN v {EQUALS} '{blank}' THEN pg_catalog.set_config({literal}, NULL, true) ELSE '' END"
                ),
                None => "''".into(),
            };
            add(&format!(
                "SELECT 'named', {index}, {value}, {default} \
                 FROM (SELECT pg_catalog.current_setting({literal}, true) OFFSET 0) s(v) WHERE v IS NOT NULL"
            ));
        }
        if inquiry.scans_settings && inquiry.settings.iter().any(|name| &**name == "statement_timeout") {
            add("SET LOCAL statement_timeout = 0");
        }
        if inquiry.scans_settings {
            let names = inquiry.settings.iter().map(|name| &**name).chain(self.client.session.startup.settings.names());
            let names: Vec<_> = names.map(|name| quote::literal(name.as_bytes())).collect();
            add(&format!(
                "SELECT 'scanned', pg_catalog.lower(name), source, {} FROM pg_catalog.pg_show_all_settings() \
                 WHERE source {EQUALS} 'session' OR pg_catalog.lower(name) {EQUALS} ANY (ARRAY[{}])",
                quote::encoded("pg_catalog.current_setting(name, true)"),
                names.join(", ")
            ));
        }
        if let Some(name) = inquiry.custom.as_ref().map(|name| quote::literal(name.as_bytes())) {
            add(&format!(
                "SELECT 'defined' FROM pg_catalog.pg_show_all_settings() WHERE pg_catalog.lower(name) {EQUALS} {name}"
            ));
        }
        if inquiry.harvest != Harvest::None {
            add(&format!("SET LOCAL lock_timeout = '{LOCK_TIMEOUT}'"));
        }
        match inquiry.harvest {
            Harvest::None => {}
            Harvest::Quick => add(&Sequences::quick_query(&self.footprint.verdict).unwrap_or_default()),
            Harvest::Careful => add(&self.client.session.sequences.careful_query(&self.footprint.verdict)),
        }
        if inquiry.holdings {
            for (reason, source) in HOLDINGS {
                add(&format!(
                    "SELECT '{}' FROM {} LIMIT 1",
                    reason.label(),
                    source.replace(" = ", &format!(" {EQUALS} "))
                ));
            }
            add("SELECT 'schema' WHERE pg_catalog.pg_my_temp_schema() OPERATOR(pg_catalog.<>) 0");
            let is_ours = format!("pg_catalog.starts_with(name, '{}')", SlotName::prefix());
            add(&format!(
                "SELECT 'slots', pg_catalog.count(*) FROM pg_catalog.pg_prepared_statement() WHERE {is_ours}"
            ));
            add(&format!(
                "SELECT 'statement', {} FROM pg_catalog.pg_prepared_statement() WHERE NOT {is_ours}",
                quote::encoded("name")
            ));
        }
        if inquiry.channels {
            add(&format!("SELECT 'channel', {} FROM pg_catalog.pg_listening_channels() c", quote::encoded("c")));
            if self.client.shares_listening() {
                add("UNLISTEN *");
            }
        }
        // If the client may keep the backend, its values stay there for now.
        if inquiry.harvest != Harvest::None && !inquiry.holdings && self.pin.is_none() {
            add("DISCARD SEQUENCES");
        } else {
            self.footprint.needs_scrub |= inquiry.harvest != Harvest::None || self.footprint.has(Effects::OPAQUE);
        }
        query
    }

    /// The value of each setting that was asked about and is set, or `None` for one that is not.
    fn read_settings<'a>(&self, inquiry: &'a Inquiry, outcome: &'a Outcome) -> Vec<(&'a str, Option<Vec<u8>>)> {
        let scanned: Vec<_> = rows(outcome, "scanned").filter_map(|row| <&[String; 3]>::try_from(row).ok()).collect();
        // The scan's own time limit hides the client's.
        let is_named_only = |name: &str| name == "statement_timeout" && inquiry.settings.contains(&name.into());
        let named = rows(outcome, "named").filter_map(|row| {
            let [index, value, default] = row else { return None };
            let (name, value) = (&**inquiry.settings.get(index.parse::<usize>().ok()?)?, quote::decode(value)?);
            let is_default = match blank(name) {
                Some(blank) if inquiry.scans_settings => {
                    value == blank.as_bytes() && self.client.session.settings.get(name) != Some(&value)
                }
                Some(blank) => value == blank.as_bytes() && default == blank,
                None => name == "session_authorization" && value == self.client.pool.login.user.as_bytes(),
            };
            let is_scanned = scanned.iter().any(|row| row[0] == name) && !is_named_only(name);
            (!is_scanned).then_some((name, Some(value).filter(|_| !is_default)))
        });
        let is_carried = |name: &str| !OF_ONE_TRANSACTION.contains(&name) && name != "seed";
        // A replay leaves out a value that the backend has already, perhaps by default.
        let session = &self.client.session;
        let is_set = |[name, source, value]: &[String; 3]| {
            let is_unchanged = || session.settings.get(name) == quote::decode(value).as_deref();
            source == "session" || (session.startup.settings.contains(name) && is_unchanged())
        };
        let set = scanned.iter().filter(|row| is_set(row) && is_carried(&row[0]) && !is_named_only(&row[0]));
        named.chain(set.map(|[name, _, value]| (&**name, quote::decode(value)))).collect()
    }

    /// Returns the statements that put back the startup values of settings that opaque code has reset.
    fn carry_settings(&mut self, inquiry: &Inquiry, outcome: &Outcome) -> Vec<String> {
        if inquiry.settings.is_empty() {
            return Vec::new();
        }
        let found = self.read_settings(inquiry, outcome);
        let (session, mut restoring) = (&self.client.session, Vec::new());
        // Whatever a scan does not find has been reset.
        let mut changes: Vec<_> =
            session.settings.names().filter(|_| inquiry.scans_settings).map(|name| (name, None)).collect();
        changes.extend(found.iter().map(|(name, value)| (*name, value.as_deref())));
        let mut settings = session.settings.with(changes);
        for (name, value) in session.startup.settings.values().filter(|_| inquiry.scans_settings) {
            let is_visibly_set = self.footprint.verdict.settings.contains(&name.into());
            let is_reset = match (settings.get(name), session.settings.get(name)) {
                (None, before) => blank(name).is_none() || (before.is_some() && !is_visibly_set),
                (Some(now), before) => {
                    name == "statement_timeout" && now == b"0" && before != Some(now) && !is_visibly_set
                }
            };
            if is_reset {
                settings = settings.with([(name, Some(value))]);
                restoring.push(assignment(name, Some(value), false));
            }
        }
        if settings.is_too_large() {
            self.footprint.verdict.effects |= Effects::TAINTS;
            return restoring;
        }
        self.learn_sets(inquiry, outcome, &settings);
        // Opaque code may have made custom settings whose names are unknown.
        self.footprint.needs_scrub |= inquiry.scans_settings && self.footprint.has(Effects::OPAQUE);
        self.lease.backend.applied = Some(settings.clone());
        self.client.session.settings = settings;
        restoring
    }

    /// Remembers what came of a request that was nothing but SETs.
    fn learn_sets(&mut self, inquiry: &Inquiry, outcome: &Outcome, settings: &Settings) {
        let footprint = &mut self.footprint;
        let sets = footprint
            .sets
            .take()
            .filter(|_| footprint.has_run_sets && footprint.statements == 1 && !footprint.has_failed);
        let (Some((text, sql)), known) = (sets, &self.client.pool.known_settings) else { return };
        let outcome_of = |lone: &Lone| {
            let Lone::Set { name, .. } = lone else { return None };
            Some(SetOutcome { name: name.clone(), value: settings.get(name)?.into() })
        };
        if let Some(outcomes) = sql.lone().iter().map(outcome_of).collect() {
            known.learn(&text, &self.client.session.settings, outcomes);
        }
        inquiry.custom.iter().for_each(|name| known.learn_form(name, rows(outcome, "defined").count() == 0));
    }

    /// Moves the backend's channels to the shared connection. Returns whether some had to stay.
    async fn carry_channels(&mut self, outcome: &Outcome) -> Result<bool, Exit> {
        let (mut added, mut unlistened) = (Vec::new(), Vec::new());
        for channel in decoded(outcome, "channel") {
            let marker = channel.strip_prefix(SlotName::prefix().as_bytes());
            match marker
                .and_then(|index| self.footprint.unlistens.get(str::from_utf8(index).ok()?.parse::<usize>().ok()?))
            {
                Some(channel) => unlistened.push(channel),
                None => added.push(channel),
            }
        }
        // A channel that is dropped and taken again in one transaction has no gap.
        let is_dropped = |channel: &&Vec<u8>| {
            unlistened.iter().any(|one| one.as_ref().is_none_or(|one| one == *channel)) && !added.contains(channel)
        };
        let dropped: Vec<_> = self.client.session.channels.iter().filter(is_dropped).cloned().collect();
        dropped.iter().for_each(|channel| self.client.stop_listening(Some(channel)));
        if !self.client.shares_listening() {
            return Ok(!added.is_empty());
        }
        // The client's CommandComplete is waiting in its output, and must not go before this is done.
        let reply = std::mem::take(&mut self.client.wire.output);
        let subscribed = self.client.listen(added).await;
        self.client.wire.output = reply;
        subscribed?.map_err(|error| Exit::Fatal(error.into_fatal()))?;
        Ok(false)
    }

    fn update_pin(&mut self, inquiry: &Inquiry, outcome: &Outcome, listens: bool) {
        let statements = &self.lease.backend.statements;
        if rows(outcome, "slots").any(|row| row[0].parse().is_ok_and(|slots: usize| slots < statements.count())) {
            self.spoiled = Some("opaque code deallocated its statements");
        }
        let before = self.pin.as_ref().and_then(|pin| pin.reason());
        let is_hidden = self.footprint.has(Effects::TAINTS) || before == Some(PinReason::HiddenState);
        let held = HOLDINGS.iter().map(|holding| holding.0).find(|reason| rows(outcome, reason.label()).count() > 0);
        let has_unknown = decoded(outcome, "statement").any(|name| !statements.borrowed.contains_key(&name[..]));
        let reason = (is_hidden.then_some(PinReason::HiddenState))
            .or(if inquiry.holdings { held.or(has_unknown.then_some(PinReason::PreparedStatement)) } else { before })
            .or(listens.then_some(PinReason::Listen));
        match reason {
            Some(reason) => self.pin.get_or_insert_with(|| self.client.pool.pin()).confirm(reason),
            None => self.pin = None,
        }
    }
}
