//! Why a statement that asked for the cache did not get it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bypass {
    HintNotUnderstood,
    NotAPureRead,
    /// The catalog could not be asked whether it is one.
    NoVerdict,
    SessionMode,
    Pinned,
    InATransaction,
    RequestNotPlain,
    ResultTooLarge,
    PartialResult,
    Error,
}

impl Bypass {
    pub fn label(self) -> &'static str {
        match self {
            Self::HintNotUnderstood => "hint_not_understood",
            Self::NotAPureRead => "not_a_pure_read",
            Self::NoVerdict => "no_verdict",
            Self::SessionMode => "session_mode",
            Self::Pinned => "pinned",
            Self::InATransaction => "in_a_transaction",
            Self::RequestNotPlain => "request_not_plain",
            Self::ResultTooLarge => "result_too_large",
            Self::PartialResult => "partial_result",
            Self::Error => "error",
        }
    }
}
