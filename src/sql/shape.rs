//! A statement's shape is its text without literals. Everything learned about a statement is kept with its shape,
//! so the usual cost of a query is one pass of the lexer and one lookup.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quick_cache::sync::Cache;

use super::command::{Kind, Lone};
use super::hints::Hints;
use super::lexer::{Class, Dialect, Lexer, Token};
use super::pace::Pace;
use super::scan::{Details, Scan};
use super::verdict::{Effects, Name, Verdict};

const CACHE_BYTES: u64 = 16 << 20;

#[derive(Debug)]
pub struct Shape {
    /// Lower case, with `?` for each literal or list of literals.
    pub text: Box<[u8]>,
    pub kind: Kind,
    /// What the text shows. The catalog may add to it.
    pub effects: Effects,
    pub names: Box<[Name]>,
    has_details: bool,
    /// What the catalog said of the names, and as of when.
    pub looked_up: Mutex<Option<(Arc<Verdict>, Instant)>>,
    pub pace: Pace,
    /// A lookup is under way.
    pub refreshing: AtomicBool,
    /// It has run without advancing a sequence that it might have.
    pub skips_sequences: AtomicBool,
    runs: AtomicU64,
    backend_micros: AtomicU64,
}

/// What a shape has used since it was first seen. A transaction counts under its first statement.
#[derive(Debug, PartialEq, Eq)]
pub struct ShapeUse {
    pub label: String,
    pub runs: u64,
    pub backend_time: Duration,
}

/// One text, analysed.
#[derive(Clone, Debug)]
pub struct Sql {
    pub shape: Arc<Shape>,
    pub details: Option<Arc<Details>>,
    pub hints: Option<Arc<Hints>>,
    /// The shape's visible effects, and this text's own.
    pub effects: Effects,
}

impl Shape {
    /// Stands for work that is not one statement.
    pub fn labelled(label: &str) -> Arc<Self> {
        Shapes::default().analyse(format!("\"{label}\"").as_bytes(), Dialect::default()).shape
    }

    #[inline]
    pub fn ran_for(&self, time: Duration) {
        self.runs.fetch_add(1, Relaxed);
        self.backend_micros.fetch_add(time.as_micros() as u64, Relaxed);
    }

    /// Whether a plan that was made for one client could hold that client's settings, by the last that was heard.
    #[inline]
    pub fn may_fold_settings(&self) -> bool {
        let folds = |effects: Effects| {
            effects.contains(Effects::FOLDS) && effects.intersects(Effects::READS_SETTINGS | Effects::OPAQUE)
        };
        !self.names.is_empty() && self.looked_up.lock().as_ref().is_none_or(|(verdict, _)| folds(verdict.effects))
    }

    /// For metrics and logs. It has no literals.
    pub fn label(&self) -> String {
        const MAX_LEN: usize = 160;
        let text = String::from_utf8_lossy(&self.text[..self.text.len().min(MAX_LEN)]);
        let mut label = text.replace(['"', '\\'], "").replace(char::is_control, " ");
        // In these commands a value needs no quotes.
        if ["set ", "alter ", "create "].iter().any(|command| label.starts_with(command))
            && let Some(end) =
                [" = ", " to ", " password "].iter().flat_map(|at| Some(label.find(at)? + at.len())).min()
        {
            label.replace_range(end.., "?");
        }
        label
    }
}

impl Sql {
    /// Whether it is a pure read, given what the catalog says of its names.
    #[inline]
    pub fn is_pure_read(&self, looked_up: Effects) -> bool {
        self.shape.kind == Kind::Read && self.details.is_none() && Effects::HARMLESS.contains(self.effects | looked_up)
    }

    pub fn lone(&self) -> &[Lone] {
        self.details.as_ref().map_or(&[], |details| &details.lone)
    }
}

#[derive(Clone)]
struct ByMemory;

impl quick_cache::Weighter<Box<[u8]>, Arc<Shape>> for ByMemory {
    fn weight(&self, text: &Box<[u8]>, shape: &Arc<Shape>) -> u64 {
        (512 + 2 * text.len() + 48 * shape.names.len()) as u64
    }
}

/// The shapes seen lately in one database.
pub struct Shapes(Cache<Box<[u8]>, Arc<Shape>, ByMemory, foldhash::fast::RandomState>);

impl Default for Shapes {
    fn default() -> Self {
        Self(Cache::with(64, CACHE_BYTES, ByMemory, Default::default(), Default::default()))
    }
}

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

impl Shapes {
    /// Those that have used the most backend time, most first.
    pub fn busiest(&self, most: usize) -> Vec<ShapeUse> {
        let read = |(_, shape): (_, Arc<Shape>)| (shape.backend_micros.load(Relaxed), shape.runs.load(Relaxed), shape);
        let mut used: Vec<_> = self.0.iter().map(read).filter(|(_, runs, _)| *runs > 0).collect();
        used.sort_unstable_by_key(|(micros, ..)| Reverse(*micros));
        used.truncate(most);
        used.into_iter()
            .map(|(micros, runs, shape)| ShapeUse {
                label: shape.label(),
                runs,
                backend_time: Duration::from_micros(micros),
            })
            .collect()
    }

    pub fn analyse(&self, text: &[u8], dialect: Dialect) -> Sql {
        SCRATCH.with_borrow_mut(|key| {
            key.clear();
            key.shrink_to(64 << 10);
            let mut effects = normalise(text, dialect, key);
            let hints = Hints::read(text, dialect).map(Arc::new);
            let known = self.0.get(&key[..]);
            if let Some(shape) = known.as_ref().filter(|shape| !shape.has_details) {
                return Sql { effects: effects | shape.effects, shape: shape.clone(), details: None, hints };
            }
            let (kind, scan) = Scan::query(text, dialect);
            let shape = known.unwrap_or_else(|| {
                let shape = Arc::new(Shape {
                    text: key[..].into(),
                    kind,
                    effects: scan.effects,
                    names: scan.names.into(),
                    has_details: scan.has_details,
                    looked_up: Mutex::default(),
                    refreshing: AtomicBool::default(),
                    pace: Pace::default(),
                    skips_sequences: AtomicBool::default(),
                    runs: AtomicU64::default(),
                    backend_micros: AtomicU64::default(),
                });
                self.0.insert(shape.text.clone(), shape.clone());
                shape
            });
            effects |= scan.effects | scan.details.verdict.effects;
            Sql { shape, details: scan.has_details.then(|| Arc::new(scan.details)), effects, hints }
        })
    }
}

/// Writes the shape's text, and returns the effects that only literals show.
fn normalise(text: &[u8], dialect: Dialect, key: &mut Vec<u8>) -> Effects {
    let mut lexer = Lexer::new(text, dialect);
    let mut effects = Effects::empty();
    let (mut generated_name_next, mut end) = (false, 0);
    for token in lexer.by_ref() {
        let is_value = token.is_string() || token.class == Class::Number;
        if token.is_string() && reads_clock(&token) {
            effects |= Effects::PARSE_TIME_CLOCK;
        }
        // A list of values has one shape however long it is, and so do the rows of an INSERT.
        if (is_value && key.ends_with(b"? ,")) || (token.class == Class::Parameter && key.ends_with(b"$? ,")) {
            key.truncate(key.len() - 2);
        } else if token.text == b")" && key.ends_with(b"( ? ) , ( ?") {
            key.truncate(key.len() - b" , ( ?".len());
        } else {
            // The bytes of one operator stay together.
            let joins = token.start == end && is_operator(&token) && key.last().is_some_and(is_operator_byte);
            if !key.is_empty() && !joins {
                key.push(b' ');
            }
            match token.class {
                Class::Parameter => key.extend_from_slice(b"$?"),
                Class::Word | Class::QuotedName if generated_name_next && token.text.is_ascii() => {
                    key.extend_from_slice(b"?name")
                }
                Class::Word => key.extend(token.text.iter().map(u8::to_ascii_lowercase)),
                // The jsonb operator must not be taken for a literal.
                Class::Symbol if token.text == b"?" => key.extend_from_slice(b"\\?\\"),
                Class::QuotedName | Class::Symbol => key.extend_from_slice(token.text),
                _ => key.push(b'?'),
            }
        }
        end = token.end();
        generated_name_next = key.len() < 32 && precedes_generated_name(key);
    }
    if lexer.unterminated {
        key.extend_from_slice(b" /*");
    }
    if !dialect.is_utf8() && !key.is_ascii() {
        key.extend_from_slice(b" -- not UTF-8");
    }
    effects
}

fn is_operator(token: &Token) -> bool {
    token.class == Class::Symbol && is_operator_byte(&token.text[0])
}

fn is_operator_byte(byte: &u8) -> bool {
    matches!(byte, b'<' | b'>' | b'=' | b'!' | b':' | b'|' | b'&' | b'@' | b'~' | b'#')
}

fn precedes_generated_name(key: &[u8]) -> bool {
    matches!(
        key,
        b"savepoint"
            | b"release savepoint"
            | b"rollback to savepoint"
            | b"declare"
            | b"close"
            | b"deallocate"
            | b"fetch ? from"
            | b"fetch forward ? from"
            | b"fetch next from"
            | b"fetch all from"
    )
}

/// Whether a string could be a date or time such as 'now' or 'today 12:00'.
fn reads_clock(string: &Token) -> bool {
    let is_clock = |word: &[u8]| {
        ["now", "today", "tomorrow", "yesterday"].iter().any(|clock| word.eq_ignore_ascii_case(clock.as_bytes()))
    };
    string.text.len() < 100 && string.text.split(|byte| !byte.is_ascii_alphabetic()).any(is_clock)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn same_shape(a: &str, b: &str) -> bool {
        let shapes = Shapes::default();
        let [a, b] = [a, b].map(|text| shapes.analyse(text.as_bytes(), Dialect::default()).shape);
        Arc::ptr_eq(&a, &b)
    }

    #[test]
    fn literals_lists_comments_and_generated_names_do_not_change_a_shape() {
        assert!(same_shape("SELECT a FROM t WHERE b IN (1, 'x', 2.5e3)", "/* c */ select a from t where b in (7)"));
        assert!(same_shape("select $1, $2, $3", "select $1"));
        assert!(same_shape("insert into t values (1, 2), (3, 4), (5, 6)", "insert into t values (1, 2)"));
        assert!(same_shape("SAVEPOINT \"s1_x2\"", "savepoint s7"));
    }

    #[test]
    fn names_and_broken_quoting_do() {
        assert!(!same_shape("select \"A\"", "select a"));
        assert!(!same_shape("begin", "begin /*"));
        assert!(!same_shape("select a ? b", "select a 1 b"));
    }

    #[test]
    fn the_busiest_shapes_are_those_with_the_most_time_however_often_they_ran() {
        let shapes = Shapes::default();
        for (text, millis) in [("select 1", 2), ("select 2", 3), ("select a from t", 9), ("select b from t", 1)] {
            shapes.analyse(text.as_bytes(), Dialect::default()).shape.ran_for(Duration::from_millis(millis));
        }
        shapes.analyse(b"select never_run", Dialect::default());
        let used = |label: &str, runs, millis| ShapeUse {
            label: label.into(),
            runs,
            backend_time: Duration::from_millis(millis),
        };
        assert_eq!(shapes.busiest(2), [used("select a from t", 1, 9), used("select ?", 2, 5)]);
        assert_eq!(shapes.busiest(10).len(), 3);
    }

    #[test]
    fn a_label_shows_no_value_however_it_is_written() {
        let label = |text: &str| Shapes::default().analyse(text.as_bytes(), Dialect::default()).shape.label();
        assert_eq!(label("select 0xdead + 1_234.5_6 from t"), "select ? + ? from t");
        assert_eq!(label("SET app.key TO hunter2"), "set app . key to ?");
        assert_eq!(label("alter role r password \"hunter2\""), "alter role r password ?");
    }

    #[test]
    fn details_belong_to_the_text_and_not_to_its_shape() {
        let shapes = Shapes::default();
        for name in ["a.first", "a.second"] {
            let sql = shapes.analyse(format!("select set_config('{name}', '1', false)").as_bytes(), Dialect::default());
            assert_eq!(sql.details.unwrap().verdict.settings.join(""), name);
        }
    }
}
