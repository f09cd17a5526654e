//! Hearing that a transaction is being prepared for two-phase commit, and keeping it from that.

use super::backend::{self, Event, Local, Subtransaction};
use super::{Error, boundary};
use pgrx::pg_sys::{self, XactEvent};
use std::cell::RefCell;
use std::ffi::c_void;
use std::sync::Once;

static REFUSAL: Local<RefCell<Option<(Subtransaction, Error)>>> = Local::new(None);

/// Has `PREPARE TRANSACTION` fail and roll back, unless the current subtransaction is rolled back first.
pub fn forbid(refusal: Error) {
    static REGISTERED: Once = Once::new();
    // Postgres calls the newest callback first, so the refusal comes before ramal's other work for a commit.
    REGISTERED.call_once(|| {
        backend::on_transaction_event(forget);
        before_prepare(|| _ = REFUSAL.take().map(|(_, refusal)| refusal.raise()));
    });
    // A rollback that covers an earlier refusal covers this one too.
    REFUSAL.borrow_mut().get_or_insert((backend::subtransaction(), refusal));
}

/// `handler` can still take locks, and fail.
pub fn before_prepare(handler: fn()) {
    unsafe extern "C-unwind" fn transaction(event: XactEvent::Type, handler: *mut c_void) {
        if event == XactEvent::XACT_EVENT_PRE_PREPARE {
            // SAFETY: the argument was registered below.
            boundary(unsafe { std::mem::transmute::<*mut c_void, fn()>(handler) });
        }
    }
    // SAFETY: the callback lives as long as the process.
    unsafe { pg_sys::RegisterXactCallback(Some(transaction), handler as *mut c_void) };
}

fn forget(event: Event) {
    REFUSAL.borrow_mut().take_if(|(since, _)| match event {
        Event::Committing => false,
        Event::Committed | Event::Aborted => true,
        Event::SubtransactionAborted(first) => *since >= first,
    });
}
