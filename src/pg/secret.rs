//! Settings that hold a secret.
//!
//! Postgres logs a setting's value when a reload changes it, and shows it to `pg_read_all_settings`. So what Postgres
//! keeps as the value is always empty, and the secret travels beside it as the setting's "extra".

use super::identity;
use pgrx::pg_sys::{self, GucContext, GucSource};
use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

static VALUES: [AtomicPtr<c_char>; 2] = [const { AtomicPtr::new(null_mut()) }; 2];
static SECRETS: [AtomicPtr<c_char>; 2] = [const { AtomicPtr::new(null_mut()) }; 2];

/// Postgres's hooks take no argument that tells settings apart, so each has a number of its own.
pub struct Secret<const NUMBER: usize>;

impl<const NUMBER: usize> Secret<NUMBER> {
    pub fn define(&self, name: &'static CStr, description: &'static CStr) {
        // SAFETY: all that Postgres keeps a pointer to is static.
        unsafe {
            pg_sys::DefineCustomStringVariable(
                name.as_ptr(),
                description.as_ptr(),
                std::ptr::null(),
                VALUES[NUMBER].as_ptr(),
                c"".as_ptr(),
                GucContext::PGC_SUSET,
                pg_sys::GUC_SUPERUSER_ONLY as _,
                Some(hide),
                Some(Self::assign),
                Some(Self::show),
            );
        }
    }

    pub fn get(&self) -> Option<String> {
        let secret = SECRETS[NUMBER].load(Relaxed);
        // SAFETY: Postgres keeps the extra of the current value alive.
        (!secret.is_null())
            .then(|| unsafe { CStr::from_ptr(secret) }.to_string_lossy().into_owned())
    }

    unsafe extern "C-unwind" fn assign(_: *const c_char, secret: *mut c_void) {
        SECRETS[NUMBER].store(secret.cast(), Relaxed);
    }

    unsafe extern "C-unwind" fn show() -> *const c_char {
        let secret = SECRETS[NUMBER].load(Relaxed);
        // SAFETY: reads the process's state.
        let may_read = || unsafe { pg_sys::IsTransactionState() } && identity::is_superuser(identity::current_user());
        match secret.is_null() {
            true => c"".as_ptr(),
            false if super::boundary(may_read) => secret,
            false => c"*".as_ptr(),
        }
    }
}

unsafe extern "C-unwind" fn hide(
    value: *mut *mut c_char,
    extra: *mut *mut c_void,
    _: GucSource::Type,
) -> bool {
    // SAFETY: a check hook may rewrite its value in place, and allocates its extra as Postgres will free it.
    unsafe {
        let length = if (*value).is_null() { 0 } else { libc::strlen(*value) };
        if length == 0 {
            return true;
        }
        #[cfg(feature = "pg15")]
        let secret = libc::malloc(length + 1);
        #[cfg(not(feature = "pg15"))]
        let secret = super::boundary(|| pg_sys::guc_malloc(pg_sys::LOG as _, length + 1));
        if !secret.is_null() {
            *extra = libc::strcpy(secret.cast(), *value).cast();
            **value = 0;
        }
        !secret.is_null()
    }
}
