//! A process's signals and locks.

use pgrx::pg_sys;
use std::ffi::c_int;

#[cfg(not(feature = "pg18"))]
use pg_sys::pqsignal;
#[cfg(feature = "pg18")]
use pg_sys::pqsignal_be as pqsignal;

pub fn lock_is_mine(tag: &pg_sys::LOCKTAG, mode: c_int) -> bool {
    // SAFETY: a lookup in the backend's own table of locks.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        return pg_sys::LockHeldByMe(tag, mode);
        #[cfg(not(any(feature = "pg15", feature = "pg16")))]
        return pg_sys::LockHeldByMe(tag, mode, false);
    }
}

/// The backend's number, and its transaction's.
pub fn my_virtual_transaction() -> (c_int, u32) {
    // SAFETY: a backend has its entry, in which only it changes these.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        return ((*pg_sys::MyProc).backendId, (*pg_sys::MyProc).lxid);
        #[cfg(not(any(feature = "pg15", feature = "pg16")))]
        return ((*pg_sys::MyProc).vxid.procNumber, (*pg_sys::MyProc).vxid.lxid);
    }
}

pub fn virtual_transaction(backend: c_int, number: u32) -> pg_sys::VirtualTransactionId {
    pg_sys::VirtualTransactionId {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        backendId: backend,
        #[cfg(not(any(feature = "pg15", feature = "pg16")))]
        procNumber: backend,
        localTransactionId: number,
    }
}

// pg_sys has these only inside a guard, which cannot be a signal handler.
unsafe extern "C-unwind" {
    fn die(signal: c_int);
    fn SignalHandlerForConfigReload(signal: c_int);
}

/// Has SIGTERM end the process at the next safe point, as in a backend.
pub fn die_on_sigterm() {
    // SAFETY: installs Postgres's own handler.
    unsafe { pqsignal(libc::SIGTERM, Some(die)) };
}

/// Has SIGHUP set `ConfigReloadPending`, as in a backend.
pub fn note_sighup() {
    // SAFETY: installs Postgres's own handler.
    unsafe { pqsignal(libc::SIGHUP, Some(SignalHandlerForConfigReload)) };
}
