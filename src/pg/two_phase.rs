//! Keeping a transaction from being prepared for two-phase commit.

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
        // SAFETY: the callback lives as long as the process.
        unsafe { pg_sys::RegisterXactCallback(Some(refuse), std::ptr::null_mut()) };
    });
    // A rollback that covers an earlier refusal covers this one too.
    REFUSAL.borrow_mut().get_or_insert((backend::subtransaction(), refusal));
}

extern "C-unwind" fn refuse(event: XactEvent::Type, _: *mut c_void) {
    if event == XactEvent::XACT_EVENT_PRE_PREPARE {
        boundary(|| REFUSAL.take().map(|(_, refusal)| refusal.raise()));
    }
}

fn forget(event: Event) {
    REFUSAL.borrow_mut().take_if(|(since, _)| match event {
        Event::Committing => false,
        Event::Committed | Event::Aborted => true,
        Event::SubtransactionAborted(first) => *since >= first,
    });
}
