//! A database or user name in a rule, and the keywords and patterns that can stand for one.

use regex_lite::Regex;

use super::records::Token;

#[derive(Debug)]
pub enum Name {
    All,
    SameUser,
    Replication,
    Exact(String),
    Pattern(Regex),
}

impl Name {
    pub fn database(token: &Token) -> Result<Self, String> {
        match token.bare() {
            Some("all") => Ok(Self::All),
            Some("sameuser") => Ok(Self::SameUser),
            Some("replication") => Ok(Self::Replication),
            Some("samerole" | "samegroup") => Err(no_roles(token)),
            _ => Self::plain(token, &["all", "sameuser", "replication", "samerole", "samegroup"]),
        }
    }

    pub fn user(token: &Token) -> Result<Self, String> {
        match token.bare() {
            Some("all") => Ok(Self::All),
            Some(text) if text.starts_with('+') => Err(no_roles(token)),
            _ => Self::plain(token, &["all"]),
        }
    }

    /// To PostgreSQL `ALL` is a name, which is seldom what its writer meant.
    fn plain(token: &Token, keywords: &[&str]) -> Result<Self, String> {
        if let Some(keyword) =
            keywords.iter().find(|word| token.bare().is_some_and(|text| text.eq_ignore_ascii_case(word)))
        {
            return Err(format!(
                "{token} is ambiguous: write `{keyword}` for the keyword, or put a name in double quotes"
            ));
        }
        token.regex().map_or_else(|| Ok(Self::Exact(token.text.clone())), |regex| regex.map(Self::Pattern))
    }

    pub fn matches(&self, name: &str, user: &str) -> bool {
        match self {
            Self::All => true,
            Self::SameUser => name == user,
            Self::Replication => false,
            Self::Exact(exact) => exact == name,
            Self::Pattern(regex) => regex.is_match(name),
        }
    }
}

fn no_roles(token: &Token) -> String {
    format!("{token} is not supported, since it depends on role membership: list the users, or use an @file")
}
