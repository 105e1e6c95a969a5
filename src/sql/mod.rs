//! What a statement's text says: its shape, the names that it uses, and what it visibly does to the session.
//!
//! This is a lexer and some patterns, not a parser. Where the patterns do not reach, a statement is opaque.

mod command;
mod duration;
mod hints;
mod lexer;
mod pace;
pub mod quote;
mod rewrite;
mod scan;
mod shape;
mod verdict;

pub use command::{Action, Command, Kind, Lone, Operand};
pub use duration::parse_duration;
pub use hints::Pattern;
pub use lexer::{Dialect, Lexer, Token};
pub use rewrite::{Edits, Shifts};
pub use scan::{SequenceRead, scan_routine};
pub use shape::{Shape, ShapeUse, Shapes, Sql};
pub use verdict::{Effects, Name, Usage, Verdict};
