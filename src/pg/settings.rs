//! Changing settings for the length of a call.

use super::text;
use pgrx::pg_sys::{self, GucAction, GucContext, GucSource};

/// Runs `body`, then undoes every change to a setting that it made. After an error, the rollback does.
pub fn scoped<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: opens and closes one nesting level.
    let level = unsafe { pg_sys::NewGUCNestLevel() };
    let result = body();
    // SAFETY: as above.
    unsafe { pg_sys::AtEOXact_GUC(false, level) };
    result
}

/// Sets a value until the enclosing [`scoped`] ends, with a superuser's right to do so.
pub fn set(name: &str, value: &str) {
    assign(name, value, GucContext::PGC_SUSET, GucAction::GUC_ACTION_SAVE);
}

pub(super) fn assign(name: &str, value: &str, context: GucContext::Type, action: GucAction::Type) {
    let (name, value) = (text::to_server(name), text::to_server(value));
    // SAFETY: both are C strings, which Postgres copies.
    unsafe {
        pg_sys::set_config_option(
            name,
            value,
            context,
            GucSource::PGC_S_SESSION,
            action,
            true,
            0,
            false,
        )
    };
}

pub fn get(name: &str) -> Option<String> {
    // SAFETY: the result is null or a C string.
    unsafe {
        let value = pg_sys::GetConfigOption(text::to_server(name), true, false);
        (!value.is_null()).then(|| text::from_server(value))
    }
}
