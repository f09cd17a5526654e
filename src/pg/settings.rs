//! Defining, reading and changing settings.

use super::{boundary, compat, text};
use pgrx::pg_sys::{self, GucAction, GucContext, GucSource};
use std::ffi::{CStr, c_char, c_void};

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

fn assign(name: &str, value: &str, context: GucContext::Type, action: GucAction::Type) {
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

/// Like `SET`: a rollback undoes it.
pub fn set_for_session(name: &str, value: &str) {
    assign(name, value, GucContext::PGC_SUSET, GucAction::GUC_ACTION_SET);
}

/// Like `SET LOCAL`.
pub fn set_for_transaction(name: &str, value: &str) {
    assign(name, value, GucContext::PGC_SUSET, GucAction::GUC_ACTION_LOCAL);
}

/// Like `SET LOCAL`, with only the current user's right to do so.
pub fn set_as_user(name: &str, value: &str) {
    let privileged = super::identity::is_superuser(super::identity::current_user());
    let context = if privileged { GucContext::PGC_SUSET } else { GucContext::PGC_USERSET };
    assign(name, value, context, GucAction::GUC_ACTION_LOCAL);
}

/// Sets a string for the session such that no rollback undoes it.
pub fn set_for_good(name: &str, value: &str) {
    set_for_session(name, value);
    // SAFETY: each level of the stack is made to restore the new value. Postgres frees a string once no field
    // of the setting points to it, so fields may share one; those that are replaced here are freed likewise.
    unsafe {
        let setting = compat::find_setting(text::to_server(name)).cast::<pg_sys::config_string>();
        let current = *(*setting).variable;
        let mut replaced = Vec::new();
        let mut level = (*setting).gen_.stack;
        while let Some(saved) = level.as_mut() {
            replaced.push(std::mem::replace(&mut saved.prior.val.stringval, current));
            if saved.state == pg_sys::GucStackState::GUC_SET_LOCAL {
                replaced.push(std::mem::replace(&mut saved.masked.val.stringval, current));
            }
            saved.source = GucSource::PGC_S_SESSION;
            level = saved.prev;
        }
        replaced.sort();
        replaced.dedup();
        let kept = [current, (*setting).reset_val, (*setting).boot_val.cast_mut()];
        replaced
            .into_iter()
            .filter(|string| !kept.contains(string))
            .for_each(|string| compat::free_setting(string));
    }
}

/// The value that a string setting will have once the transaction has committed.
pub fn after_commit(name: &CStr) -> String {
    use pg_sys::GucStackState::{GUC_SET, GUC_SET_LOCAL};
    // SAFETY: the strings on a setting's stack live until their level ends.
    unsafe {
        let setting = &*compat::find_setting(name.as_ptr()).cast::<pg_sys::config_string>();
        let (mut value, mut level) = (*setting.variable, setting.gen_.stack);
        while let Some(saved) = level.as_ref().filter(|saved| saved.state != GUC_SET) {
            (value, level) = match saved.state {
                GUC_SET_LOCAL => (saved.masked.val.stringval, std::ptr::null_mut()),
                _ => (saved.prior.val.stringval, saved.prev),
            };
        }
        text::from_server(value)
    }
}

/// Defines a string that any user can set and that is reported to the client. `check` may refuse a value with a
/// message and a hint. `assigned` hears of every change, those of a rollback too, and must not fail.
pub fn define_reported<H: Hooks>(
    name: &'static CStr,
    description: &'static CStr,
    default: &'static CStr,
) {
    unsafe extern "C-unwind" fn check<H: Hooks>(
        value: *mut *mut c_char,
        _: *mut *mut c_void,
        source: GucSource::Type,
    ) -> bool {
        // SAFETY: Postgres passes null or a C string, and reads the message if the check fails.
        source != GucSource::PGC_S_SESSION
            || boundary(|| unsafe {
                let Some((message, hint)) = H::check(bytes(*value)) else { return true };
                pg_sys::GUC_check_errcode(super::Code::UNSUPPORTED.packed());
                pg_sys::GUC_check_errmsg_string = text::to_server(&message);
                pg_sys::GUC_check_errhint_string = text::to_server(&hint);
                false
            })
    }
    unsafe extern "C-unwind" fn assign<H: Hooks>(value: *const c_char, _: *mut c_void) {
        // SAFETY: Postgres passes null or a C string.
        boundary(|| H::assigned(unsafe { bytes(value) }));
    }
    unsafe fn bytes<'a>(value: *const c_char) -> &'a [u8] {
        // SAFETY: the caller passes null or a C string.
        if value.is_null() { &[] } else { unsafe { CStr::from_ptr(value) }.to_bytes() }
    }
    let flags =
        (pg_sys::GUC_REPORT | pg_sys::GUC_DISALLOW_IN_FILE | pg_sys::GUC_NOT_IN_SAMPLE) as i32;
    let (name, description, variable) =
        (name.as_ptr(), description.as_ptr(), Box::into_raw(Box::default()));
    // SAFETY: the strings and the variable live as long as the process.
    unsafe {
        pg_sys::DefineCustomStringVariable(
            name,
            description,
            std::ptr::null(),
            variable,
            default.as_ptr(),
            GucContext::PGC_USERSET,
            flags,
            Some(check::<H>),
            Some(assign::<H>),
            None,
        );
    }
}

/// Values are in the server's encoding.
pub trait Hooks {
    fn check(value: &[u8]) -> Option<(String, String)>;
    fn assigned(value: &[u8]);
}

pub fn reset_cached_plans() {
    // SAFETY: only marks the plans.
    unsafe { pg_sys::ResetPlanCache() }
}

/// Visits the settings that no module has defined, such as `app.tenant_id`, and that have a value
/// other than the server's own.
/// `anchor` names a setting that is not at its default.
pub fn for_each_custom(anchor: &CStr, mut visit: impl FnMut(&CStr, &CStr)) {
    compat::for_each_changed_setting(anchor, |setting| {
        // SAFETY: a placeholder is a string setting.
        unsafe {
            if (*setting).flags & pg_sys::GUC_CUSTOM_PLACEHOLDER as i32 != 0
                && (*setting).source > GucSource::PGC_S_FILE
            {
                let value = *(*setting.cast::<pg_sys::config_string>()).variable;
                if !value.is_null() {
                    visit(CStr::from_ptr((*setting).name), CStr::from_ptr(value));
                }
            }
        }
    });
}

/// The value of a setting of Postgres's own, without the cost of a copy.
pub fn peek<T>(name: &CStr, read: impl FnOnce(&CStr) -> T) -> T {
    // SAFETY: the result is a C string that lives until the next call.
    read(unsafe { CStr::from_ptr(pg_sys::GetConfigOption(name.as_ptr(), false, false)) })
}

/// Like `SET LOCAL` to the server's own value of a placeholder, or else to nothing.
pub fn reset_custom(name: &str) {
    // SAFETY: the caller has just seen this placeholder, which is a string setting.
    let servers = unsafe {
        let setting = &*compat::find_setting(text::to_server(name)).cast::<pg_sys::config_string>();
        setting
            .reset_val
            .as_ref()
            .filter(|_| setting.gen_.reset_source == GucSource::PGC_S_FILE)
            .map(|value| text::from_server(value))
    };
    set_as_user(name, &servers.unwrap_or_default());
}

pub fn with_temporary_schema_last(search_path: &str) -> String {
    let mut names = std::ptr::null_mut();
    // SAFETY: splits a copy, into a list of C strings.
    let names: Vec<String> = unsafe {
        pg_sys::SplitIdentifierString(text::to_server(search_path), b',' as c_char, &mut names);
        super::list::pointers::<c_char>(names).map(|name| text::from_server(name)).collect()
    };
    let lasting = names
        .iter()
        .filter(|name| !name.is_empty() && !name.starts_with("pg_temp"))
        .map(|name| text::quote_identifier(name));
    lasting.chain(["pg_temp".to_owned()]).collect::<Vec<_>>().join(", ")
}
