//! Strings between Rust's UTF-8 and the server's encoding, and SQL quoting.

use pgrx::pg_sys::{self, pg_enc::PG_UTF8};
use std::ffi::{CStr, c_char, c_int};

/// A C string in the server's encoding, in the current memory context. It ends at the first zero byte.
pub fn to_server(text: &str) -> *mut c_char {
    // SAFETY: both calls are given the length, and return a terminated string.
    unsafe {
        let copy = pg_sys::pnstrdup(text.as_ptr().cast(), text.len());
        if text.is_ascii() {
            copy
        } else {
            pg_sys::pg_any_to_server(copy, libc::strlen(copy) as c_int, PG_UTF8 as c_int)
        }
    }
}

/// # Safety
/// `text` is a C string in the server's encoding.
pub unsafe fn from_server(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    decode(unsafe { CStr::from_ptr(text) }.to_bytes())
}

/// Text from bytes in the server's encoding.
pub fn decode(bytes: &[u8]) -> String {
    // SAFETY: the conversion is given the length, and returns its input or a terminated string.
    unsafe {
        let as_is = [PG_UTF8, pg_sys::pg_enc::PG_SQL_ASCII];
        if bytes.is_ascii() || as_is.contains(&(pg_sys::GetDatabaseEncoding() as u32)) {
            return String::from_utf8_lossy(bytes).into_owned();
        }
        let converted =
            pg_sys::pg_server_to_any(bytes.as_ptr().cast(), bytes.len() as c_int, PG_UTF8 as c_int);
        CStr::from_ptr(converted).to_string_lossy().into_owned()
    }
}

pub fn name(name: &pg_sys::NameData) -> String {
    // SAFETY: a name is terminated within its array.
    unsafe { from_server(name.data.as_ptr()) }
}

pub fn quote_identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// One line that any database can hold and no terminal will act on.
pub fn printable(line: &str) -> String {
    let is_disguise =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let line: String = line
        .chars()
        .flat_map(|c| if is_disguise(c) { c.escape_default().collect() } else { vec![c] })
        .collect();
    // SAFETY: reads the backend's state.
    let is_unicode = unsafe { pg_sys::GetDatabaseEncoding() } == PG_UTF8 as c_int;
    if is_unicode { line } else { line.replace('→', "->").replace('…', "...") }
}
