//! Memory contexts.

use pgrx::pg_sys::{self, MemoryContext};

/// Runs `body` with `context` as the current memory context. After an error, Postgres sets it anew.
#[inline]
pub fn within<T>(context: MemoryContext, body: impl FnOnce() -> T) -> T {
    // SAFETY: only swaps a pointer that belongs to the backend's one thread.
    unsafe {
        let outer = (&raw mut pg_sys::CurrentMemoryContext).replace(context);
        let result = body();
        pg_sys::CurrentMemoryContext = outer;
        result
    }
}

/// Moves a value into the current memory context. It is never dropped.
pub fn boxed<T>(value: T) -> *mut T {
    // SAFETY: palloc aligns for any Postgres type, and raises rather than return null.
    unsafe {
        let place = pg_sys::palloc(size_of::<T>()).cast::<T>();
        place.write(value);
        place
    }
}

/// Copies a slice into the current memory context.
pub fn array<T: Copy>(items: &[T]) -> *mut T {
    // SAFETY: the allocation has the size of the slice.
    unsafe {
        let place = pg_sys::palloc(size_of_val(items)).cast::<T>();
        place.copy_from_nonoverlapping(items.as_ptr(), items.len());
        place
    }
}

/// A memory context that someone else owns.
#[derive(Clone, Copy)]
pub struct Context(MemoryContext);

impl Context {
    /// For a value that lives no longer than the call that makes it.
    pub fn current() -> Self {
        // SAFETY: reads the backend's state.
        Self(unsafe { pg_sys::CurrentMemoryContext })
    }

    pub fn keep<T>(self, body: impl FnOnce() -> T) -> T {
        within(self.0, body)
    }
}

/// A child of the current memory context, for what one row or one step allocates.
pub struct Scratch(MemoryContext);

impl Scratch {
    pub fn new() -> Self {
        // SAFETY: the name is static, and the sizes are Postgres's defaults.
        Self(unsafe {
            pg_sys::AllocSetContextCreateInternal(
                pg_sys::CurrentMemoryContext,
                c"ramal".as_ptr(),
                0,
                8 << 10,
                8 << 20,
            )
        })
    }

    /// Runs `body` in this context and keeps what it allocates.
    pub fn keep<T>(&self, body: impl FnOnce() -> T) -> T {
        within(self.0, body)
    }

    /// Frees what the last call allocated, then runs `body` in this context.
    pub fn fresh<T>(&self, body: impl FnOnce() -> T) -> T {
        self.reset();
        self.keep(body)
    }

    pub fn reset(&self) {
        // SAFETY: the context lives as long as `self`.
        unsafe {
            if !(*self.0).isReset || !(*self.0).firstchild.is_null() {
                pg_sys::MemoryContextReset(self.0);
            }
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // After an error the context may be current, or hold an executor; its parent frees it.
        if !std::thread::panicking() {
            // SAFETY: created in `new` and deleted only here.
            unsafe { pg_sys::MemoryContextDelete(self.0) }
        }
    }
}

/// Moves a value into the current memory context, to be dropped when that is reset, as by an abort.
pub fn owned<T>(value: T) -> *mut T {
    unsafe extern "C-unwind" fn release<T>(value: *mut std::ffi::c_void) {
        // SAFETY: registered below for this value, and called once.
        unsafe { value.cast::<T>().drop_in_place() }
    }
    let value = boxed(value);
    let callback = boxed(pg_sys::MemoryContextCallback {
        func: Some(release::<T>),
        arg: value.cast(),
        next: std::ptr::null_mut(),
    });
    // SAFETY: the callback lives in the context that calls it.
    unsafe { pg_sys::MemoryContextRegisterResetCallback(pg_sys::CurrentMemoryContext, callback) };
    value
}

/// A child of the current memory context, which goes when that does.
pub fn child() -> MemoryContext {
    std::mem::ManuallyDrop::new(Scratch::new()).0
}
