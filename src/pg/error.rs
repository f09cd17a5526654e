//! Raising and catching Postgres errors.
//!
//! pgrx turns an error into a panic and back, and on the way drops its context, position, table and
//! constraint, which drivers and ORMs read. [`boundary`] keeps a full copy and throws that instead.

use super::{memory, text};
use pgrx::pg_sys::{self, ffi::pg_guard_ffi_boundary, panic::CaughtError};
use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CStr, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

unsafe extern "C-unwind" {
    fn ThrowErrorData(data: *mut pg_sys::ErrorData);
}

/// A SQLSTATE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub &'static str);

impl Code {
    pub const NOT_FOUND: Self = Self("RM001");
    pub const NOT_OPEN: Self = Self("RM002");
    pub const STALE: Self = Self("RM003");
    pub const MERGE_FAILED: Self = Self("RM004");
    pub const MIRROR_HALTED: Self = Self("RM005");
    pub const MIRROR_TIMEOUT: Self = Self("RM006");
    pub const WARNING: Self = Self("01000");
    pub const SINK_UNAVAILABLE: Self = Self("08006");
    pub const UNSUPPORTED: Self = Self("0A000");
    pub const BAD_ARGUMENT: Self = Self("22023");
    pub const UNIQUE_VIOLATION: Self = Self("23505");
    pub const READ_ONLY: Self = Self("25006");
    pub const SERIALIZATION_FAILURE: Self = Self("40001");
    pub const DENIED: Self = Self("42501");
    pub const NAME_IN_USE: Self = Self("42710");
    pub const LIMIT: Self = Self("54000");
    pub const PREREQUISITE: Self = Self("55000");
    pub const LOCK_NOT_AVAILABLE: Self = Self("55P03");
    pub const SINK_FAILED: Self = Self("58000");
    pub const INTERNAL: Self = Self("XX000");

    pub fn packed(self) -> c_int {
        self.0.bytes().rev().fold(0, |code, digit| code << 6 | c_int::from(digit - b'0'))
    }
}

/// An error, or a warning, on its way to the client.
#[derive(Clone, Debug)]
pub struct Error {
    code: Code,
    message: String,
    detail: Option<String>,
    logged_detail: Option<String>,
    hint: Option<String>,
    constraint: Option<[String; 3]>,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            detail: None,
            logged_detail: None,
            hint: None,
            constraint: None,
        }
    }

    pub fn detail(self, detail: impl Into<String>) -> Self {
        Self { detail: Some(detail.into()), ..self }
    }

    /// A detail for the client alone. The server's log gets `summary` in its place.
    pub fn private_detail(self, detail: impl Into<String>, summary: impl Into<String>) -> Self {
        Self { logged_detail: Some(summary.into()), ..self.detail(detail) }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub fn constraint(self, schema: String, table: String, name: String) -> Self {
        Self { constraint: Some([schema, table, name]), ..self }
    }

    pub fn raise(self) -> ! {
        self.report(pg_sys::PGERROR);
        unreachable!("an error does not return")
    }

    pub fn warn(self) {
        self.report(pg_sys::WARNING);
    }

    fn report(self, level: u32) {
        let optional =
            |field: &Option<String>| field.as_deref().map_or(null_mut(), text::to_server);
        let mut data = error_data(level, self.code.packed(), &self.message);
        data.detail = optional(&self.detail);
        data.detail_log = optional(&self.logged_detail);
        data.hint = optional(&self.hint);
        if let Some(names) = &self.constraint {
            [data.schema_name, data.table_name, data.constraint_name] =
                names.each_ref().map(|name| text::to_server(name));
        }
        // SAFETY: Postgres copies what it needs from `data`.
        unsafe { pg_sys::ThrowErrorData(&raw mut data) }
    }
}

fn error_data(level: u32, sqlerrcode: c_int, message: &str) -> pg_sys::ErrorData {
    pg_sys::ErrorData {
        elevel: level as c_int,
        sqlerrcode,
        message: text::to_server(message),
        filename: c"ramal".as_ptr(),
        ..Default::default()
    }
}

thread_local! {
    /// The newest error as each live boundary saw it, by the address of the boundary's callback.
    static COPIES: RefCell<Vec<(usize, *mut pg_sys::ErrorData)>> = const { RefCell::new(Vec::new()) };
}

/// Runs as an error context callback, when the frames inside `frame` have added their context lines.
unsafe extern "C-unwind" fn keep_copy(frame: *mut c_void) {
    // SAFETY: Postgres is building a report, so there is one to copy, and its callbacks are live.
    unsafe {
        let copy = memory::within(pg_sys::TopMemoryContext, || pg_sys::CopyErrorData());
        if (*copy).elevel != pg_sys::PGERROR as c_int {
            return pg_sys::FreeErrorData(copy);
        }
        let mut innermost = pg_sys::error_context_stack;
        while !innermost.is_null() && (*innermost).arg != innermost.cast() {
            innermost = (*innermost).previous;
        }
        if innermost.cast() == frame {
            COPIES.take().into_iter().for_each(|(_, older)| pg_sys::FreeErrorData(older));
        }
        COPIES.with_borrow_mut(|copies| copies.push((frame as usize, copy)));
    }
}

/// Wraps the body of each function that Postgres calls. A panic leaves it as a Postgres error.
#[inline(always)]
pub fn boundary<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: the callback is unlinked before its frame ends, here or by whoever catches a longjmp.
    unsafe {
        let previous = pg_sys::error_context_stack;
        let mut callback =
            pg_sys::ErrorContextCallback { previous, callback: Some(keep_copy), arg: null_mut() };
        let frame = &raw mut callback;
        (*frame).arg = frame.cast();
        pg_sys::error_context_stack = frame;
        let outcome = catch_unwind(AssertUnwindSafe(body));
        pg_sys::error_context_stack = previous;
        match outcome {
            Ok(value) => value,
            Err(payload) => throw(payload, frame as usize),
        }
    }
}

#[cold]
fn throw(payload: Box<dyn Any + Send>, frame: usize) -> ! {
    let mut data = describe(payload, frame);
    // SAFETY: no frame between here and Postgres has anything left to drop.
    unsafe { ThrowErrorData(&raw mut data) };
    unreachable!("an error does not return")
}

fn describe(payload: Box<dyn Any + Send>, frame: usize) -> pg_sys::ErrorData {
    let report = match payload.downcast_ref() {
        Some(
            CaughtError::PostgresError(report)
            | CaughtError::ErrorReport(report)
            | CaughtError::RustPanic { ereport: report, .. },
        ) => Some(report),
        None => payload.downcast_ref(),
    };
    let Some(report) = report else {
        let message = payload
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(payload.downcast_ref().copied());
        return error_data(
            pg_sys::PGERROR,
            Code::INTERNAL.packed(),
            message.unwrap_or("ramal: panic"),
        );
    };
    let copy = COPIES.with_borrow(|copies| {
        copies.iter().rfind(|(owner, _)| *owner == frame).map(|(_, copy)| *copy)
    });
    // SAFETY: a copy lives until the next error is built, by when Postgres has read it.
    let copy = copy.map(|copy| unsafe { *copy }).filter(|copy| {
        // SAFETY: as above. A rethrown error runs no callbacks, so the copy can be of another one.
        !copy.message.is_null()
            && unsafe { CStr::from_ptr(copy.message) }.to_string_lossy() == report.message()
    });
    copy.unwrap_or_else(|| pg_sys::ErrorData {
        detail: report.detail().map_or(null_mut(), text::to_server),
        hint: report.hint().map_or(null_mut(), text::to_server),
        ..error_data(pg_sys::PGERROR, report.sql_error_code() as c_int, report.message())
    })
}

/// An error whose subtransaction has been rolled back.
pub struct Caught {
    pub sqlstate: String,
    pub message: String,
    data: *mut pg_sys::ErrorData,
}

impl Caught {
    /// A cancel, a timeout, a deadlock or a serialization failure: worth a retry, and no verdict on the data.
    pub fn is_passing(&self) -> bool {
        matches!(&self.sqlstate[..2], "40" | "53" | "57" | "58")
            || self.sqlstate == Code::LOCK_NOT_AVAILABLE.0
    }

    pub fn detail(&self) -> Option<String> {
        // SAFETY: as in `rethrow`.
        unsafe { (*self.data).detail.as_ref().map(|detail| text::from_server(detail)) }
    }

    pub fn rethrow(self) -> ! {
        // SAFETY: `data` was copied into the memory context of the caller of `subtransaction`.
        unsafe { pg_sys::ThrowErrorData(self.data) };
        unreachable!("an error does not return")
    }
}

/// Runs `body` in a subtransaction, which an error rolls back.
pub fn subtransaction<T>(body: impl FnOnce() -> T) -> Result<T, Caught> {
    // SAFETY: the sequence of a PL/pgSQL exception block. `boundary` keeps panics out of the FFI guard.
    unsafe {
        let (context, owner) = (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner);
        pg_sys::BeginInternalSubTransaction(std::ptr::null());
        pg_sys::CurrentMemoryContext = context;
        let outcome = boundary(|| {
            let frame = pg_sys::error_context_stack as usize;
            catch_unwind(AssertUnwindSafe(|| pg_guard_ffi_boundary(|| boundary(body)))).map_err(
                |payload| {
                    pg_sys::CurrentMemoryContext = context;
                    own(describe(payload, frame))
                },
            )
        });
        match outcome {
            Ok(_) => pg_sys::ReleaseCurrentSubTransaction(),
            Err(_) => pg_sys::RollbackAndReleaseCurrentSubTransaction(),
        }
        (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner) = (context, owner);
        outcome.map_err(|data| Caught {
            sqlstate: text::from_server(pg_sys::unpack_sql_state((*data).sqlerrcode)),
            message: text::from_server((*data).message),
            data,
        })
    }
}

/// Copies an error into the current memory context.
unsafe fn own(mut data: pg_sys::ErrorData) -> *mut pg_sys::ErrorData {
    (data.backtrace, data.internalquery) = (null_mut(), null_mut());
    (data.filename, data.funcname, data.internalpos) = (c"ramal".as_ptr(), std::ptr::null(), 0);
    (data.domain, data.context_domain) = (std::ptr::null(), std::ptr::null());
    let names = [
        &mut data.schema_name,
        &mut data.table_name,
        &mut data.column_name,
        &mut data.constraint_name,
    ];
    let texts = [
        &mut data.message,
        &mut data.detail,
        &mut data.detail_log,
        &mut data.hint,
        &mut data.context,
        &mut data.datatype_name,
    ];
    for field in names.into_iter().chain(texts).filter(|field| !field.is_null()) {
        // SAFETY: the caller's strings are still live.
        *field = unsafe { pg_sys::pstrdup(*field) };
    }
    memory::boxed(data)
}
