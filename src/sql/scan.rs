//! Walks a query or a routine's body, and gathers the names it uses and what it visibly does.

use std::ops::Range;

use super::command::{Action, Assignment, Command, Cursor, Kind, Lone, Operand};
use super::lexer::{Class, Dialect, Lexer, Token};
use super::verdict::{Effects, Name, Usage, Verdict};

/// What depends on a text's literals and positions, and so cannot be kept with its shape.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Details {
    pub verdict: Verdict,
    /// Names used by the body of a DO.
    pub names: Vec<Name>,
    pub commands: Vec<Command>,
    /// Every statement of the query, if each could be answered without the server; otherwise none.
    pub lone: Vec<Lone>,
    /// Prepared statements that it runs with EXECUTE.
    pub executes: Vec<Vec<u8>>,
    /// Calls of `set_config` whose name is a parameter, and whether each is local.
    pub bound_settings: Vec<(usize, bool)>,
    pub sequence_reads: Vec<SequenceRead>,
    /// What the statements up to the last of those visibly do, and the names that they use.
    pub until_read: (Verdict, Vec<Name>),
    /// Databases that it needs to itself.
    pub databases: Vec<Vec<u8>>,
}

/// A call of `lastval` or `currval`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SequenceRead {
    pub call: Range<usize>,
    /// The argument of `currval`.
    pub sequence: Option<Range<usize>>,
    /// It is a FROM item, which needs a name.
    pub in_from: bool,
}

#[derive(Default)]
pub struct Scan {
    /// What every text of this shape does.
    pub effects: Effects,
    pub names: Vec<Name>,
    pub details: Details,
    /// Another text of this shape could have other details, even though this one may have none.
    pub has_details: bool,
    dialect: Dialect,
    depth: usize,
}

/// Strings inside routines are read as code too, this many levels down.
const MAX_DEPTH: usize = 3;
const DML: &[&str] = &["select", "with", "values", "table", "(", "insert", "update", "delete", "merge"];
const DDL: &[&str] = &["create", "alter", "drop", "grant", "revoke", "import", "reassign", "security", "comment"];
const SEQUENCE_READS: &[&str] = &["lastval", "currval", "\"lastval\"", "\"currval\""];
const MAINTENANCE: &[&str] = &["vacuum", "analyze", "analyse", "reindex", "cluster", "refresh", "checkpoint"];
/// Commands that run no user code and leave nothing beyond what `Action` and `Assignment` tell.
const INERT: &[&str] = &["savepoint", "release", "show", "lock", "set", "reset", "deallocate", "unlisten"];

/// What the body of an SQL or PL/pgSQL routine does, and the names that it uses.
pub fn scan_routine(body: &[u8]) -> (Verdict, Vec<Name>) {
    let mut scan = Scan::default();
    scan.routine(body);
    let mut verdict = scan.details.verdict;
    // Whether a routine reaches its lock is unknown, and how it ends transactions is its own affair.
    verdict.effects = (verdict.effects | scan.effects) - Effects::PINS;
    (verdict, sorted(scan.names))
}

fn sorted(mut names: Vec<Name>) -> Vec<Name> {
    names.sort_unstable();
    names.dedup();
    names
}

/// Splits at semicolons, except those inside parentheses (rules) and BEGIN ATOMIC.
fn split<'a>(tokens: &'a [Token<'a>]) -> Vec<&'a [Token<'a>]> {
    let (mut parentheses, mut blocks, mut after_begin) = (0_usize, 0_usize, false);
    let is_end = |token: &Token| {
        match token.text {
            b"(" => parentheses += 1,
            b")" => parentheses = parentheses.saturating_sub(1),
            _ if (after_begin && token.is("atomic")) || (blocks > 0 && token.is("case")) => blocks += 1,
            _ if token.is("end") => blocks = blocks.saturating_sub(1),
            _ => {}
        }
        after_begin = token.is("begin");
        token.is(";") && parentheses == 0 && blocks == 0
    };
    tokens.split(is_end).filter(|statement| !statement.is_empty()).collect()
}

/// The arguments of the call whose parenthesis opens `tokens`, and its closing parenthesis.
fn arguments<'a>(tokens: &'a [Token<'a>]) -> Option<(Vec<&'a [Token<'a>]>, &'a Token<'a>)> {
    // Bounded, so that deeply nested calls cost no more than their length.
    const MAX_TOKENS: usize = 1000;
    let (mut found, mut start, mut depth) = (Vec::new(), 1, 0_usize);
    for (at, token) in tokens.iter().enumerate().skip(1).take(MAX_TOKENS) {
        match token.text {
            b"(" | b"[" => depth += 1,
            b"," | b")" if depth == 0 => {
                found.push(&tokens[start..at]);
                if token.is(")") {
                    return Some((found, token));
                }
                start = at + 1;
            }
            b")" | b"]" => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    None
}

fn whole_operand(tokens: &[Token]) -> Option<Operand> {
    let mut cursor = Cursor(tokens);
    cursor.operand().filter(|_| cursor.0.is_empty())
}

impl Scan {
    pub fn query(text: &[u8], dialect: Dialect) -> (Kind, Self) {
        let mut lexer = Lexer::new(text, dialect);
        let tokens: Vec<_> = lexer.by_ref().collect();
        let mut scan = Self { dialect, ..Self::default() };
        if lexer.unterminated {
            scan.effects = Effects::IMPURE;
            return (Kind::Other, scan);
        }
        let statements = split(&tokens);
        let reads = |statement: &&[Token]| statement.iter().any(|token| token.is_any(SEQUENCE_READS));
        let last_read = statements.iter().rposition(reads);
        for (index, statement) in statements.iter().enumerate() {
            scan.statement(statement);
            if last_read == Some(index) && !scan.details.sequence_reads.is_empty() {
                let mut verdict = scan.details.verdict.clone();
                verdict.effects |= scan.effects;
                if !scan.details.executes.is_empty() {
                    verdict.effects |= Effects::OPAQUE;
                }
                scan.details.until_read = (verdict, sorted(scan.names.clone()));
            }
            if let (Some(action), [first, .., last]) = (Action::read(Cursor(statement)), statement) {
                let is_last = index + 1 == statements.len();
                scan.details.commands.push(Command { index, is_last, span: first.start..last.end(), action });
            }
        }
        let lone: Option<Vec<_>> = statements.iter().map(|statement| Lone::read(Cursor(statement))).collect();
        scan.details.lone = lone.unwrap_or_default();
        scan.names = sorted(scan.names);
        scan.has_details |= scan.details != Details::default();
        (Kind::of(&statements), scan)
    }

    fn statement(&mut self, tokens: &[Token]) {
        let (first, mut cursor) = (&tokens[0], Cursor(tokens));
        let has = |words| (0..tokens.len()).any(|at| Cursor(&tokens[at..]).eat(words));
        if first.is_any(DML) {
            return self.expressions(tokens, true);
        }
        self.effects |= Effects::IMPURE;
        self.assignment(cursor);
        if first.is_any(&["begin", "start"]) {
            self.effects |= Effects::BEGINS;
        } else if first.is_any(&["commit", "end", "rollback", "abort"]) || cursor.eat("prepare transaction") {
            self.effects.set(Effects::BEGINS, has("and chain"));
            if !first.is_any(&["rollback", "abort"]) {
                self.effects |= Effects::MUST_FINISH;
            }
        } else if first.is("listen") {
            self.effects |= Effects::LISTENS;
        } else if first.is("notify") {
            self.effects |= Effects::NOTIFIES;
        } else if first.is("close") {
            self.effects |= Effects::HOLDINGS;
        } else if first.is("load") {
            self.effects |= Effects::TAINTS | Effects::PINS;
        } else if first.is("discard") {
            self.effects |= Effects::OPAQUE | Effects::PARSING;
        } else if first.is("do") {
            self.block(tokens);
        } else if first
            .is_any(&["copy", "declare", "explain", "execute", "prepare", "call", "truncate", "fetch", "move"])
        {
            // PostgreSQL takes either word for the client.
            if has("from stdin") || has("from stdout") {
                self.effects |= Effects::COPIES_IN;
            }
            if has("with hold") {
                self.effects |= Effects::HOLDINGS | Effects::PINS;
            }
            if first.is("explain") && has("create") {
                self.effects |= Effects::OPAQUE;
            }
            self.executes(tokens);
            self.expressions(tokens, first.is("copy"));
        } else if !first.is_any(INERT) {
            self.definition(tokens);
        }
    }

    /// DDL, maintenance, and whatever is not recognised.
    fn definition(&mut self, tokens: &[Token]) {
        let mut cursor = Cursor(tokens);
        self.effects |= Effects::OPAQUE;
        if tokens[0].is_any(DDL) {
            self.effects |= Effects::DDL | Effects::MUST_FINISH;
        } else if tokens[0].is_any(MAINTENANCE) {
            self.effects |= Effects::MUST_FINISH;
        }
        if cursor.eat_any(&["drop database if exists", "drop database", "alter database", "create database"]) {
            self.effects |= Effects::NEEDS_DATABASE;
            let named = cursor.0.iter().filter_map(|token| token.name().or_else(|| token.string()));
            self.details.databases.extend(named);
        } else if cursor.eat("create") {
            cursor.eat_any(&["or replace", "global", "local"]);
            let is_dropped_at_commit = tokens.windows(2).any(|pair| Cursor(pair).eat("commit drop"));
            if cursor.eat_any(&["temp", "temporary"]) && !is_dropped_at_commit {
                self.effects |= Effects::PINS;
            }
            // CREATE TABLE AS runs a query; other definitions only mention theirs.
            if cursor.eat_any(&["table", "unlogged table", "materialized view"]) {
                self.executes(tokens);
                self.expressions(tokens, false);
            }
        }
    }

    fn executes(&mut self, tokens: &[Token]) {
        let names = tokens.windows(2).filter(|pair| pair[0].is("execute")).filter_map(|pair| pair[1].name());
        self.details.executes.extend(names);
    }

    fn assignment(&mut self, cursor: Cursor) {
        let Some(assignment) = Assignment::read(cursor) else { return };
        self.has_details = true;
        let verdict = &mut self.details.verdict;
        if assignment.names.is_empty() {
            verdict.effects |= Effects::PARSING | Effects::UNSURE_SETTINGS;
        }
        // A routine's RESET gives the server's default, which only a scan can tell from a value that was set.
        if self.depth > 0 && assignment.to_default {
            return verdict.effects |= Effects::OPAQUE | Effects::PARSING;
        }
        for name in &assignment.names {
            if self.depth > 0 || assignment.is_local || assignment.to_default {
                verdict.add_set_config(name.as_bytes(), assignment.is_local);
            } else {
                verdict.effects |= Effects::of_setting(name);
                verdict.add_setting(name);
            }
            if &**name == "session_authorization" {
                verdict.add_setting("role");
            }
        }
    }

    /// A DO is always opaque, but its body tells which custom settings and sequences to ask about.
    fn block(&mut self, tokens: &[Token]) {
        self.effects |= Effects::OPAQUE;
        self.has_details = true;
        for body in tokens.iter().filter_map(Token::string) {
            let (verdict, names) = scan_routine(&body);
            self.details.verdict.merge(&verdict);
            self.details.names.extend(names);
        }
    }

    fn routine(&mut self, body: &[u8]) {
        let tokens: Vec<_> = Lexer::new(body, self.dialect).collect();
        self.depth += 1;
        for statement in tokens.split(|token| token.is_any(&[";", "begin", "then", "else", "loop"])) {
            self.assignment(Cursor(statement));
            match statement.first() {
                Some(first) if first.is_any(DDL) => self.effects |= Verdict::opaque().effects | Effects::DDL,
                Some(first)
                    if first.is_any(&["listen", "unlisten", "prepare", "deallocate", "discard", "load", "do"]) =>
                {
                    self.effects |= Verdict::opaque().effects;
                }
                Some(first) if first.is("notify") => self.effects |= Effects::IMPURE | Effects::NOTIFIES,
                Some(first) if first.is_any(&["lock", "commit", "rollback", "call", "open", "refresh"]) => {
                    self.effects |= Effects::IMPURE;
                }
                _ => {}
            }
        }
        self.expressions(&tokens, false);
        if tokens.iter().any(|token| token.is_any(&["execute", "hold"])) {
            self.effects |= Verdict::opaque().effects;
            if self.depth < MAX_DEPTH {
                tokens.iter().filter_map(Token::string).for_each(|code| self.routine(&code));
            }
        }
        self.depth -= 1;
    }

    /// `runs_now` is false where the text is stored for later, and so must not be rewritten.
    fn expressions(&mut self, tokens: &[Token], runs_now: bool) {
        let uses_default = tokens.iter().any(|token| token.is("default"));
        for (at, token) in tokens.iter().enumerate() {
            let Some(name) = token.name() else { continue };
            let (before, after) = (&tokens[..at], &tokens[at + 1..]);
            if token.class == Class::Word {
                self.keyword(&name, before, Cursor(after), uses_default);
            }
            let is_field = matches!(before, [.., close, dot] if close.is(")") && dot.is("."));
            if after.first().is_some_and(|next| next.is("(")) || is_field {
                self.call(&name, tokens, at, runs_now);
                self.add_name(&name, Usage::Call);
            } else {
                self.add_name(&name, Usage::Mention);
            }
        }
    }

    fn keyword(&mut self, word: &[u8], before: &[Token], mut after: Cursor, uses_default: bool) {
        let follows = |words| before.last().is_some_and(|token| token.is_any(words));
        let usage = match word {
            b"into" if follows(&["insert", "merge"]) => Usage::Insert,
            b"copy" if before.is_empty() || self.depth > 0 => Usage::Insert,
            b"update" if uses_default => Usage::Insert,
            b"update" | b"delete" | b"truncate" => Usage::Write,
            // SELECT INTO makes a table, except in a routine, where it fills variables.
            b"into" if self.depth == 0 => return self.effects |= Verdict::opaque().effects | Effects::DDL,
            b"share" if follows(&["for", "key"]) => return self.effects |= Effects::IMPURE,
            b"tablesample" => return self.effects |= Effects::IMPURE,
            // U&"…" spells a name with escapes.
            b"u" if after.eat("&") && after.0.first().is_some_and(|token| token.class == Class::QuotedName) => {
                return self.effects |= Verdict::opaque().effects;
            }
            _ => return,
        };
        self.effects |= Effects::IMPURE;
        after.eat_any(&["from", "table"]);
        loop {
            after.eat("only");
            let Some(target) = after.path().and_then(|mut path| path.pop()) else { break };
            self.add_name(&target, usage);
            if !after.eat(",") {
                break;
            }
        }
    }

    fn call(&mut self, name: &[u8], tokens: &[Token], at: usize, runs_now: bool) {
        let is_special = matches!(name, b"set_config" | b"nextval" | b"setval" | b"lastval" | b"currval");
        let call = is_special.then(|| arguments(&tokens[at + 1..])).flatten();
        self.has_details |= is_special;
        let (Some((arguments, close)), true) = (call, tokens.get(at + 1).is_some_and(|next| next.is("("))) else {
            return self.effects |= Effects::of_function(&String::from_utf8_lossy(name));
        };
        self.effects |= Effects::IMPURE;
        let verdict = &mut self.details.verdict;
        let is_local = arguments.get(2).is_some_and(|flag| matches!(flag, [only] if only.is("true")));
        let resets = matches!(arguments.get(1), Some([only]) if only.is("null"));
        match (name, whole_operand(arguments[0])) {
            (b"set_config", _) if resets => verdict.effects |= Effects::OPAQUE | Effects::PARSING,
            (b"set_config", Some(Operand::Literal(setting))) => verdict.add_set_config(&setting, is_local),
            (b"set_config", Some(Operand::Parameter(number))) if self.depth == 0 => {
                self.details.bound_settings.push((number, is_local));
            }
            (b"set_config", _) if is_local => verdict.effects |= Effects::PARSING,
            (b"nextval" | b"setval", Some(Operand::Literal(sequence))) => {
                verdict.add_sequence(&String::from_utf8_lossy(&sequence));
            }
            (b"lastval" | b"currval", _) => {
                let is_qualified = at >= 2 && tokens[at - 1].is(".");
                let first = if is_qualified { at - 2 } else { at };
                let start = tokens[first].start;
                let is_nested = self.details.sequence_reads.last().is_some_and(|outer| outer.call.end > start);
                if runs_now && !is_nested && (!is_qualified || tokens[first].is("pg_catalog")) {
                    let sequence = arguments[0].first().map(|token| token.start..close.start);
                    let is_last = tokens.last().is_some_and(|last| last.start == close.start);
                    let in_from = is_last && first > 0 && tokens[first - 1].is("from");
                    self.details.sequence_reads.push(SequenceRead { call: start..close.end(), sequence, in_from });
                }
            }
            _ => verdict.effects |= Effects::of_function(&String::from_utf8_lossy(name)),
        }
    }

    fn add_name(&mut self, name: &[u8], usage: Usage) {
        match str::from_utf8(name) {
            Ok(text) if text.is_ascii() || self.dialect.is_utf8() => self.names.push(Name { text: text.into(), usage }),
            // The catalog is read in UTF-8.
            _ => self.effects |= Verdict::opaque().effects,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scan(text: &str) -> Scan {
        Scan::query(text.as_bytes(), Dialect::default()).1
    }

    fn settings(text: &str) -> String {
        scan(text).details.verdict.settings.join(" ")
    }

    #[test]
    fn every_spelling_of_set_names_its_setting() {
        assert_eq!(
            settings("SET SESSION TIME ZONE 'UTC'; set \"App\".Tenant = 1; set names 'x'"),
            "timezone app.tenant client_encoding"
        );
        assert_eq!(
            settings("set session authorization a; set role b; reset schema.x"),
            "session_authorization role schema.x"
        );
        assert_eq!(settings("select pg_catalog.set_config('a.b'::text, f(1, 2), false)"), "a.b");
    }

    #[test]
    fn what_ends_with_the_transaction_is_not_tracked() {
        assert_eq!(settings("set local a = 1; set transaction read only; set constraints all deferred"), "");
        assert_eq!(settings("select set_config('a.b', '1', true); update t set x = 1; select 'set a = 1'"), "");
    }

    #[test]
    fn a_computed_setting_name_is_opaque() {
        let scan = scan("select set_config('a.' || x, '1', false) from t");
        assert!(scan.details.verdict.effects.contains(Effects::OPAQUE));
    }

    #[test]
    fn semicolons_inside_a_definition_do_not_end_it() {
        let text = "create function f() returns int begin atomic select case when true then 1 end; end;; \
                    create rule r as on insert to t do (select 1; select 2); deallocate x";
        assert_eq!(scan(text).details.commands[0].index, 2);
    }

    #[test]
    fn only_the_target_of_a_write_counts_as_written() {
        let written: Vec<_> = scan("with d as (delete from only s.a) insert into b select * from c").names;
        let written: Vec<_> =
            written.iter().filter(|name| name.usage >= Usage::Write).map(|name| &*name.text).collect();
        assert_eq!(written, ["a", "b"]);
    }

    #[test]
    fn dynamic_code_is_opaque_but_its_visible_settings_are_found() {
        let (verdict, _) = scan_routine(b"begin if x then execute format('set app.t = %L', y); end if; end");
        assert!(verdict.effects.contains(Effects::OPAQUE));
        assert_eq!(verdict.settings.join(" "), "app.t");
    }

    #[test]
    fn a_block_is_left_open_only_by_its_last_command() {
        assert!(scan("commit; begin; select 1").effects.contains(Effects::BEGINS));
        assert!(!scan("begin; select 1; commit").effects.contains(Effects::BEGINS));
    }
}
