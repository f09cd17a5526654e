//! One `ProcessUtility` hook, shared by all who watch statements other than queries.

use super::backend::Local;
use pgrx::pg_sys::{
    self, DestReceiver, ParamListInfo, PlannedStmt, ProcessUtilityContext, QueryCompletion,
    QueryEnvironment,
};
use std::cell::{Cell, RefCell};
use std::ffi::c_char;

// pg_sys has this only inside a guard, which would cost an error its context.
unsafe extern "C-unwind" {
    fn standard_ProcessUtility(
        plan: *mut PlannedStmt,
        text: *const c_char,
        read_only_tree: bool,
        context: ProcessUtilityContext::Type,
        parameters: ParamListInfo,
        environment: *mut QueryEnvironment,
        destination: *mut DestReceiver,
        completion: *mut QueryCompletion,
    );
}

/// It runs outside any guard, so it must hold nothing that needs dropping while the statement proceeds.
pub type Watcher = unsafe fn(Invocation);

static WATCHERS: Local<RefCell<Vec<Watcher>>> = Local::new(Vec::new());
static NEXT: Local<Cell<pg_sys::ProcessUtility_hook_type>> = Local::cell(None);

/// A statement on its way to being run. It does nothing unless each watcher lets it proceed.
pub struct Invocation {
    pub plan: *mut PlannedStmt,
    text: *const c_char,
    read_only_tree: bool,
    context: ProcessUtilityContext::Type,
    parameters: ParamListInfo,
    environment: *mut QueryEnvironment,
    destination: *mut DestReceiver,
    completion: *mut QueryCompletion,
    watchers_left: usize,
}

/// Call while the library is being preloaded. The last watcher sees a statement first.
pub fn watch(watcher: Watcher) {
    if WATCHERS.borrow().is_empty() {
        // SAFETY: no statement is running yet.
        NEXT.set(unsafe { (&raw mut pg_sys::ProcessUtility_hook).replace(Some(process)) });
    }
    WATCHERS.borrow_mut().push(watcher);
}

unsafe extern "C-unwind" fn process(
    plan: *mut PlannedStmt,
    text: *const c_char,
    read_only_tree: bool,
    context: ProcessUtilityContext::Type,
    parameters: ParamListInfo,
    environment: *mut QueryEnvironment,
    destination: *mut DestReceiver,
    completion: *mut QueryCompletion,
) {
    let watchers_left = WATCHERS.borrow().len();
    let invocation = Invocation {
        plan,
        text,
        read_only_tree,
        context,
        parameters,
        environment,
        destination,
        completion,
        watchers_left,
    };
    // SAFETY: it holds what Postgres passed.
    unsafe { invocation.proceed() }
}

impl Invocation {
    pub fn is_part_of_another(&self) -> bool {
        self.context == ProcessUtilityContext::PROCESS_UTILITY_SUBCOMMAND
    }

    /// # Safety
    /// `plan` holds a utility statement, and the call that made this invocation has not returned.
    pub unsafe fn proceed(self) {
        if let Some(place) = self.watchers_left.checked_sub(1) {
            let watcher = WATCHERS.borrow()[place];
            // SAFETY: the caller's promise.
            return unsafe { watcher(Self { watchers_left: place, ..self }) };
        }
        // SAFETY: the caller's promise.
        unsafe {
            NEXT.get().unwrap_or(standard_ProcessUtility)(
                self.plan,
                self.text,
                self.read_only_tree,
                self.context,
                self.parameters,
                self.environment,
                self.destination,
                self.completion,
            );
        }
    }
}
