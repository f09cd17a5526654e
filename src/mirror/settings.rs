//! The mirror's settings.

use super::fault::{Reason, Result};
use crate::arcadedb::{Address, Credentials};
use crate::pg::secret::Secret;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};
use std::ffi::{CStr, CString};

type Text = GucSetting<Option<CString>>;

static URL: Text = Text::new(None);
static DATABASE: Text = Text::new(None);
static USER: Text = Text::new(Some(c"root"));
static SECRET_FILE: Text = Text::new(None);
static CA_FILE: Text = Text::new(None);
static PASSWORD: Secret<0> = Secret;
static TOKEN: Secret<1> = Secret;
static MAX_RETAINED_KILOBYTES: GucSetting<i32> = GucSetting::<i32>::new(16 << 20);

pub fn define() {
    let text = |name, description: &'static CStr, setting| {
        GucRegistry::define_string_guc(
            name,
            description,
            c"",
            setting,
            GucContext::Suset,
            GucFlags::default(),
        );
    };
    text(c"ramal.arcadedb_url", c"The ArcadeDB server to mirror into, over http or https.", &URL);
    text(
        c"ramal.arcadedb_database",
        c"The ArcadeDB database; by default it is named as this one.",
        &DATABASE,
    );
    text(c"ramal.arcadedb_user", c"The ArcadeDB account.", &USER);
    text(
        c"ramal.arcadedb_secret_file",
        c"A file that holds the ArcadeDB password or token.",
        &SECRET_FILE,
    );
    text(
        c"ramal.arcadedb_ca_file",
        c"Certificates to trust for ArcadeDB, instead of the system's.",
        &CA_FILE,
    );
    PASSWORD.define(c"ramal.arcadedb_password", c"The password of the ArcadeDB account.");
    TOKEN.define(c"ramal.arcadedb_token", c"An ArcadeDB API token, used instead of the account.");
    GucRegistry::define_int_guc(
        c"ramal.max_retained_wal",
        c"How much WAL a mirror that cannot go on may keep before it drops its slot.",
        c"",
        &MAX_RETAINED_KILOBYTES,
        0,
        i32::MAX,
        GucContext::Suset,
        GucFlags::UNIT_KB,
    );
}

pub fn max_retained_wal() -> u64 {
    u64::from(MAX_RETAINED_KILOBYTES.get().unsigned_abs()) << 10
}

pub fn has_url() -> bool {
    read(&URL).is_some()
}

fn read(setting: &Text) -> Option<String> {
    setting
        .get()
        .map(|value| value.to_string_lossy().trim().to_owned())
        .filter(|value| !value.is_empty())
}

/// Where the graph is, and how to get in.
#[derive(Clone, PartialEq)]
pub struct Settings {
    pub address: Address,
    pub credentials: Credentials,
}

impl Settings {
    /// Reads the secret file too.
    pub fn current(database_name: &str) -> Result<Self> {
        let url = read(&URL).ok_or(Reason::UrlMissing)?;
        if !Address::is_valid_url(&url) {
            return Err(Reason::UrlInvalid.into());
        }
        let database = read(&DATABASE).unwrap_or_else(|| database_name.into());
        Ok(Self {
            address: Address { url, database, ca_file: read(&CA_FILE) },
            credentials: credentials()?,
        })
    }
}

fn credentials() -> Result<Credentials> {
    let password = |password| Credentials::Password {
        user: read(&USER).unwrap_or_else(|| "root".into()),
        password,
    };
    let token = |token: &str| match token.bytes().all(|c| c.is_ascii_graphic()) {
        true => Ok(Credentials::Token(token.into())),
        false => Err(Reason::SettingInvalid.into()),
    };
    if let Some(secret) = TOKEN.get() {
        return token(secret.trim());
    }
    let Some(file) = read(&SECRET_FILE) else {
        return Ok(password(PASSWORD.get().ok_or(Reason::SecretMissing)?));
    };
    let content = std::fs::read_to_string(file).map_err(|_| Reason::SecretFileUnreadable)?;
    let secret = content.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    let is_token = secret.trim().strip_prefix("at-").is_some_and(|digits| digits.len() == 64);
    match secret {
        _ if secret.is_empty() || secret.contains('\n') => Err(Reason::SecretFileUnreadable.into()),
        _ if is_token => token(secret.trim()),
        _ => Ok(password(secret.into())),
    }
}
