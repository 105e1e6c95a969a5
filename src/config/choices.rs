//! Settings that are one of a few words.

use std::fmt;

use super::value::{Value, choice};

macro_rules! choices {
    ($($(#[$doc:meta])* $name:ident { $($variant:ident = $word:literal),* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name { $($variant),* }

        impl Value for $name {
            fn parse(text: &str) -> Result<Self, String> {
                choice(text, &[$(($word, Self::$variant)),*])
            }

            fn show(&self) -> String {
                self.to_string()
            }
        }

        #[cfg(test)]
        impl super::reference::Described for $name {
            fn form() -> super::reference::Form {
                super::reference::Form::words(&[$($word),*])
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $word),* })
            }
        }
    )*};
}

choices! {
    Mode { Transaction = "transaction", Session = "session", Statement = "statement" }
    LogFormat { Text = "text", Json = "json" }
    /// What is asked of clients, from the weakest to the strongest.
    ClientTlsMode {
        Disable = "disable", Allow = "allow", Require = "require", VerifyCa = "verify-ca", VerifyFull = "verify-full"
    }
    /// libpq's `sslmode`, from the weakest to the strongest.
    SslMode {
        Disable = "disable", Allow = "allow", Prefer = "prefer", Require = "require", VerifyCa = "verify-ca",
        VerifyFull = "verify-full"
    }
    TlsVersion { V1_2 = "1.2", V1_3 = "1.3" }
    Negotiation { Postgres = "postgres", Direct = "direct" }
    ChannelBinding { Disable = "disable", Prefer = "prefer", Require = "require" }
    AuthMethod {
        Scram = "scram-sha-256", Md5 = "md5", Password = "password", Cert = "cert", Peer = "peer", Trust = "trust",
        Reject = "reject"
    }
    /// Which of a database's hosts may serve it.
    Target { Primary = "primary", Standby = "standby", PreferStandby = "prefer-standby", Any = "any" }
}
