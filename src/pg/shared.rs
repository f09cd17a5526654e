//! Shared memory, and the means for one process to wake another.

use pgrx::pg_sys;
use std::cell::{RefCell, UnsafeCell};
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::time::Duration;

/// Values of `T` in shared memory, made anew after a crash. They are `Sync` and own no heap memory, which is private.
pub struct Shared<T> {
    name: &'static CStr,
    count: usize,
    first: AtomicPtr<T>,
}

trait Region: Sync {
    fn request(&self);
    fn attach(&self);
}

type Hook = Option<unsafe extern "C-unwind" fn()>;
static PREVIOUS: OnceLock<(Hook, Hook)> = OnceLock::new();

thread_local! {
    static REGIONS: RefCell<Vec<&'static dyn Region>> = const { RefCell::new(Vec::new()) };
}

fn reserve(region: &'static dyn Region) {
    REGIONS.with_borrow_mut(|regions| regions.push(region));
    // SAFETY: the postmaster has one thread, and the hooks call those that they replace.
    PREVIOUS.get_or_init(|| unsafe {
        let request = (&raw mut pg_sys::shmem_request_hook).replace(Some(on_request));
        (request, (&raw mut pg_sys::shmem_startup_hook).replace(Some(on_startup)))
    });
}

impl<T: Default + Sync> Shared<T> {
    pub const fn new(name: &'static CStr) -> Self {
        Self::array(name, 1)
    }

    pub const fn array(name: &'static CStr, count: usize) -> Self {
        assert!(!std::mem::needs_drop::<T>());
        Self { name, count, first: AtomicPtr::new(null_mut()) }
    }

    /// Call while the library is being preloaded.
    pub fn reserve(&'static self) {
        reserve(self);
    }

    pub fn get(&self) -> &T {
        self.for_hash(0)
    }

    #[inline]
    pub fn for_hash(&self, hash: u64) -> &T {
        let first = self.first.load(SeqCst);
        assert!(!first.is_null(), "shared memory that was reserved");
        // SAFETY: set before any process is forked, to `count` values that outlive them all.
        unsafe { &*first.add(hash as usize % self.count) }
    }
}

impl<T: Default + Sync> Region for Shared<T> {
    fn request(&self) {
        // SAFETY: Postgres is taking requests.
        unsafe { pg_sys::RequestAddinShmemSpace(self.count * size_of::<T>()) }
    }

    fn attach(&self) {
        let (size, mut found) = (self.count * size_of::<T>(), false);
        // SAFETY: only the postmaster runs this; the memory has room for the values and is aligned to a cache line.
        unsafe {
            let first = pg_sys::ShmemInitStruct(self.name.as_ptr(), size, &mut found).cast::<T>();
            if !found {
                (0..self.count).for_each(|place| first.add(place).write(T::default()));
            }
            self.first.store(first, SeqCst);
        }
    }
}

/// Lightweight locks, one of which a hash picks. No wait for one can be cancelled or found to be a deadlock.
pub struct LightLocks {
    name: &'static CStr,
    first: AtomicPtr<pg_sys::LWLockPadded>,
}

impl LightLocks {
    const COUNT: usize = 128;

    /// The name shows as the wait event.
    pub const fn new(name: &'static CStr) -> Self {
        Self { name, first: AtomicPtr::new(null_mut()) }
    }

    /// Call while the library is being preloaded.
    pub fn reserve(&'static self) {
        reserve(self);
    }

    /// `body` may do what a btree does while it has a page locked. After an error, the rollback lets go.
    pub fn holding<T>(&self, hash: u64, body: impl FnOnce() -> T) -> T {
        let first = self.first.load(SeqCst);
        assert!(!first.is_null(), "locks that were reserved");
        // SAFETY: there are `COUNT` locks, which outlive every process.
        unsafe {
            let lock = first.add(hash as usize % Self::COUNT).cast();
            pg_sys::LWLockAcquire(lock, pg_sys::LWLockMode::LW_EXCLUSIVE);
            let result = body();
            pg_sys::LWLockRelease(lock);
            result
        }
    }
}

impl Region for LightLocks {
    fn request(&self) {
        // SAFETY: Postgres is taking requests.
        unsafe { pg_sys::RequestNamedLWLockTranche(self.name.as_ptr(), Self::COUNT as _) }
    }

    fn attach(&self) {
        // SAFETY: the locks were requested under this name.
        self.first.store(unsafe { pg_sys::GetNamedLWLockTranche(self.name.as_ptr()) }, SeqCst);
    }
}

unsafe extern "C-unwind" fn on_request() {
    // SAFETY: the previous hook expects this call.
    PREVIOUS.get().and_then(|hooks| hooks.0).inspect(|previous| unsafe { previous() });
    super::boundary(|| {
        REGIONS.with_borrow(|regions| regions.iter().for_each(|region| region.request()))
    });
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
