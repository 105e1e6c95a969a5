//! One entry of `users`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use super::schema::{PoolPatch, UserAdmissionConfig, UserAdmissionPatch};
use super::setting::{Located, Setting, entries};
use super::userlist::read_password;
use super::value::{Given, Password, given};

#[derive(Clone, Debug, PartialEq)]
pub struct User {
    /// What `password_file` held when the settings were read, if there is one.
    pub password: Option<Password>,
    pub password_file: Option<PathBuf>,
    pub max_clients: Option<NonZeroUsize>,
    pub admission: UserAdmissionConfig,
    pub(super) pool: Option<Located<PoolPatch>>,
}

entries! {
    pub struct UserEntry {
        /// The password, or its SCRAM or md5 verifier from `pg_authid`.
        password: Option<Given<Password>>,
        /// A file that holds the same.
        password_file: Option<Given<PathBuf>>,
        /// The most clients at once as this user.
        max_clients: Option<Given<NonZeroUsize>>,
        /// Limits for this user in all databases together.
        admission: Option<Located<UserAdmissionPatch>>,
        /// Overrides for this user's pools, which go before the database's.
        pool: Option<Located<PoolPatch>>,
    }
}

impl UserEntry {
    pub(super) fn resolve(&self, folder: &Path) -> Result<User, String> {
        let password_file = given(&self.password_file).anchored(folder);
        let password = match (given(&self.password), &password_file) {
            (Some(_), Some(_)) => return Err("give `password` or `password_file`, not both".into()),
            (password, None) => password,
            (None, Some(path)) => Some(read_password(path)?),
        };
        Ok(User {
            password,
            password_file,
            max_clients: given(&self.max_clients),
            admission: UserAdmissionConfig::default().patched(&self.admission),
            pool: self.pool.clone(),
        })
    }
}
