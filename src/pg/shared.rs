//! Shared memory, and the means for one process to wake another.

use pgrx::pg_sys;
use std::cell::{RefCell, UnsafeCell};
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::time::Duration;

/// A `T` in shared memory, made anew after a crash. It is `Sync` and owns no heap memory, which is private.
pub struct Shared<T> {
    name: &'static CStr,
    value: AtomicPtr<T>,
}

trait Region: Sync {
    fn size(&self) -> usize;
    fn attach(&self);
}

type Hook = Option<unsafe extern "C-unwind" fn()>;
static PREVIOUS: OnceLock<(Hook, Hook)> = OnceLock::new();

thread_local! {
    static REGIONS: RefCell<Vec<&'static dyn Region>> = const { RefCell::new(Vec::new()) };
}

impl<T: Default + Sync> Shared<T> {
    pub const fn new(name: &'static CStr) -> Self {
        assert!(!std::mem::needs_drop::<T>());
        Self { name, value: AtomicPtr::new(null_mut()) }
    }

    /// Call while the library is being preloaded.
    pub fn reserve(&'static self) {
        REGIONS.with_borrow_mut(|regions| regions.push(self));
        // SAFETY: the postmaster has one thread, and the hooks call those that they replace.
        PREVIOUS.get_or_init(|| unsafe {
            let request = (&raw mut pg_sys::shmem_request_hook).replace(Some(on_request));
            (request, (&raw mut pg_sys::shmem_startup_hook).replace(Some(on_startup)))
        });
    }

    pub fn get(&self) -> &T {
        // SAFETY: set before any process is forked, to memory that outlives them all.
        unsafe { self.value.load(SeqCst).as_ref() }.expect("shared memory that was reserved")
    }
}

impl<T: Default + Sync> Region for Shared<T> {
    fn size(&self) -> usize {
        size_of::<T>()
    }

    fn attach(&self) {
        let mut found = false;
        // SAFETY: only the postmaster runs this; the memory has the size of a `T` and is aligned to a cache line.
        unsafe {
            let value =
                pg_sys::ShmemInitStruct(self.name.as_ptr(), self.size(), &mut found).cast::<T>();
            if !found {
                value.write(T::default());
            }
            self.value.store(value, SeqCst);
        }
    }
}

unsafe extern "C-unwind" fn on_request() {
    // SAFETY: Postgres calls this when it takes requests.
    unsafe {
        PREVIOUS.get().and_then(|hooks| hooks.0).inspect(|previous| previous());
        let size = REGIONS.with_borrow(|regions| regions.iter().map(|region| region.size()).sum());
        super::boundary(|| pg_sys::RequestAddinShmemSpace(size));
    }
}

unsafe extern "C-unwind" fn on_startup() {
    // SAFETY: the previous hook expects this call.
    PREVIOUS.get().and_then(|hooks| hooks.1).inspect(|previous| unsafe { previous() });
    super::boundary(|| {
        REGIONS.with_borrow(|regions| regions.iter().for_each(|region| region.attach()))
    });
}

/// Ends one process's [`sleep`](super::worker::sleep).
#[derive(Default)]
pub struct Waker(AtomicPtr<pg_sys::Latch>);

impl Waker {
    pub fn point_at_me(&self) {
        // SAFETY: reads the process's state.
        self.0.store(unsafe { pg_sys::MyLatch }, SeqCst);
    }

    pub fn clear(&self) {
        self.0.store(null_mut(), SeqCst);
    }

    pub fn wake(&self) {
        let latch = self.0.load(SeqCst);
        if !latch.is_null() {
            // SAFETY: a process's latch is in shared memory; waking its next owner by mistake does no harm.
            unsafe { pg_sys::SetLatch(latch) }
        }
    }
}

/// Wakes any number of processes.
pub struct Signal(UnsafeCell<pg_sys::ConditionVariable>);

// SAFETY: a condition variable has a lock of its own.
unsafe impl Sync for Signal {}

impl Default for Signal {
    fn default() -> Self {
        let mut variable = pg_sys::ConditionVariable::default();
        // SAFETY: it holds no pointer to itself, so it may move afterwards.
        unsafe { pg_sys::ConditionVariableInit(&mut variable) };
        Self(variable.into())
    }
}

impl Signal {
    pub fn broadcast(&self) {
        // SAFETY: the variable is initialized.
        unsafe { pg_sys::ConditionVariableBroadcast(self.0.get()) }
    }

    /// Calls `check` after each broadcast, and at each `interval`, until it has a result. It can be cancelled.
    pub fn wait_for<T>(&self, interval: Duration, mut check: impl FnMut() -> Option<T>) -> T {
        loop {
            if let Some(result) = check() {
                // SAFETY: harmless if the process never slept; after an error, the rollback does it.
                unsafe { pg_sys::ConditionVariableCancelSleep() };
                return result;
            }
            // SAFETY: the variable is initialized. The first call only joins the queue.
            unsafe {
                pg_sys::ConditionVariableTimedSleep(
                    self.0.get(),
                    interval.as_millis() as _,
                    pg_sys::PG_WAIT_EXTENSION,
                )
            };
        }
    }
}
