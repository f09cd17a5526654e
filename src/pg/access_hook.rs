//! One object access hook, shared by all who watch objects being made, changed, dropped or used.

use super::Oid;
use super::backend::Local;
use pgrx::pg_sys::{self, ObjectAccessType};
use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};

/// It runs for each function that a query uses, and outside any guard: it should enter a
/// [`boundary`](super::boundary) once it has found the access to be of interest.
pub type Watcher = fn(&Access);

static WATCHERS: Local<RefCell<Vec<Watcher>>> = Local::new(Vec::new());
static NEXT: Local<Cell<pg_sys::object_access_hook_type>> = Local::cell(None);

pub struct Access {
    pub kind: ObjectAccessType::Type,
    /// The catalog that has the object.
    pub class: Oid,
    pub object: Oid,
    /// For a relation, the column's number, or 0 for the whole.
    pub column: i16,
    argument: *mut c_void,
}

impl Access {
    /// For an altered object that takes two OIDs to name, the second.
    pub fn second_id(&self) -> Option<Oid> {
        // SAFETY: this is the argument that Postgres passes with such an event.
        (self.kind == ObjectAccessType::OAT_POST_ALTER).then(|| unsafe {
            (*self.argument.cast::<pg_sys::ObjectAccessPostAlter>()).auxiliary_id
        })
    }
}

/// Call while the library is being preloaded. The first watcher sees an access first.
pub fn watch(watcher: Watcher) {
    if WATCHERS.borrow().is_empty() {
        // SAFETY: no statement is running yet.
        NEXT.set(unsafe { (&raw mut pg_sys::object_access_hook).replace(Some(on_access)) });
    }
    WATCHERS.borrow_mut().push(watcher);
}

unsafe extern "C-unwind" fn on_access(
    kind: ObjectAccessType::Type,
    class: Oid,
    object: Oid,
    column: c_int,
    argument: *mut c_void,
) {
    // SAFETY: passes on what Postgres passed.
    NEXT.get().inspect(|next| unsafe { next(kind, class, object, column, argument) });
    let access = Access { kind, class, object, column: column as i16, argument };
    // An error leaves by longjmp, so no borrow may be held while a watcher runs.
    let count = WATCHERS.borrow().len();
    for place in 0..count {
        let watcher = WATCHERS.borrow()[place];
        watcher(&access);
    }
}
