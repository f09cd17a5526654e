//! State that belongs to one backend, and the callbacks that keep it true.

use super::{Datum, Oid, boundary};
use pgrx::pg_sys::{self, SubXactEvent, XactEvent};
use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};

/// A static for the backend's main thread. Unlike a thread-local, it is never dropped.
pub struct Local<T>(T);

// SAFETY: a backend calls Postgres from one thread, and these statics serve only code that does.
unsafe impl<T> Sync for Local<T> {}

impl<T> Local<Cell<T>> {
    pub const fn cell(value: T) -> Self {
        Self(Cell::new(value))
    }
}

impl<T> Local<RefCell<T>> {
    pub const fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }
}

impl<T> std::ops::Deref for Local<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.0
    }
}

pub const fn empty_map<K, V>() -> rustc_hash::FxHashMap<K, V> {
    rustc_hash::FxHashMap::with_hasher(rustc_hash::FxBuildHasher)
}

/// Subtransactions are numbered as they begin, so an abort covers its own number and all higher ones.
pub type Subtransaction = pg_sys::SubTransactionId;

#[derive(Clone, Copy)]
pub enum Event {
    /// Deferred triggers have run; the transaction can still write, and fail.
    Committing,
    Committed,
    Aborted,
    SubtransactionAborted(Subtransaction),
}

pub fn on_transaction_event(handler: fn(Event)) {
    unsafe fn call(handler: *mut c_void, event: Event) {
        // SAFETY: the argument was registered below.
        boundary(|| unsafe { std::mem::transmute::<*mut c_void, fn(Event)>(handler)(event) });
    }
    unsafe extern "C-unwind" fn transaction(event: XactEvent::Type, handler: *mut c_void) {
        use XactEvent::*;
        let event = match event {
            XACT_EVENT_PRE_COMMIT | XACT_EVENT_PARALLEL_PRE_COMMIT | XACT_EVENT_PRE_PREPARE => {
                Event::Committing
            }
            XACT_EVENT_COMMIT | XACT_EVENT_PARALLEL_COMMIT => Event::Committed,
            // A prepared transaction may yet be rolled back, so nothing that it learned can be kept.
            _ => Event::Aborted,
        };
        // SAFETY: passes the argument on.
        unsafe { call(handler, event) }
    }
    unsafe extern "C-unwind" fn subtransaction(
        event: SubXactEvent::Type,
        id: Subtransaction,
        _: Subtransaction,
        handler: *mut c_void,
    ) {
        if event == SubXactEvent::SUBXACT_EVENT_ABORT_SUB {
            // SAFETY: passes the argument on.
            unsafe { call(handler, Event::SubtransactionAborted(id)) }
        }
    }
    // SAFETY: both callbacks live as long as the process.
    unsafe {
        pg_sys::RegisterXactCallback(Some(transaction), handler as *mut c_void);
        pg_sys::RegisterSubXactCallback(Some(subtransaction), handler as *mut c_void);
    }
}

/// `handler` gets the relation that changed, or `None` for all. It must not read the catalogs.
pub fn on_relation_change(handler: fn(Option<Oid>)) {
    unsafe extern "C-unwind" fn changed(handler: Datum, relation: Oid) {
        // SAFETY: the argument was registered below.
        let handler = unsafe { std::mem::transmute::<usize, fn(Option<Oid>)>(handler.value()) };
        boundary(|| handler((relation != Oid::INVALID).then_some(relation)));
    }
    // SAFETY: the callback lives as long as the process.
    unsafe { pg_sys::CacheRegisterRelcacheCallback(Some(changed), Datum::from(handler as usize)) }
}

pub fn on_publication_change(handler: fn()) {
    unsafe extern "C-unwind" fn changed(handler: Datum, _: c_int, _: u32) {
        // SAFETY: the argument was registered below.
        unsafe { std::mem::transmute::<usize, fn()>(handler.value())() }
    }
    use pg_sys::SysCacheIdentifier::{PUBLICATIONNAMESPACEMAP, PUBLICATIONOID};
    for cache in [PUBLICATIONOID, PUBLICATIONNAMESPACEMAP] {
        // SAFETY: the callback lives as long as the process.
        unsafe {
            pg_sys::CacheRegisterSyscacheCallback(
                cache as c_int,
                Some(changed),
                Datum::from(handler as usize),
            )
        }
    }
}

/// Tells every backend at commit, and this one at once, that what it cached under `relation` has changed.
pub fn announce_change(relation: Oid) {
    // SAFETY: queues a message.
    unsafe { pg_sys::CacheInvalidateRelcacheByRelid(relation) };
    next_command();
}

/// Runs the callbacks for what other backends have announced.
pub fn accept_changes() {
    // SAFETY: allowed at any point of a transaction where a lock could be taken.
    unsafe { pg_sys::AcceptInvalidationMessages() }
}

/// Makes this transaction's writes visible to its next snapshot.
pub fn next_command() {
    // SAFETY: raises where it is not allowed.
    unsafe { pg_sys::CommandCounterIncrement() }
}

// Unguarded, as each statement asks them, and none can fail.
unsafe extern "C" {
    fn GetCurrentSubTransactionId() -> Subtransaction;
    fn GetTopTransactionIdIfAny() -> pg_sys::TransactionId;
    fn IsSubTransaction() -> bool;
    fn IsInParallelMode() -> bool;
    fn RecoveryInProgress() -> bool;
    fn pg_trigger_depth(call: pg_sys::FunctionCallInfo) -> Datum;
}

macro_rules! readers {
    ($($name:ident: $result:ty = $read:expr;)*) => {$(
        pub fn $name() -> $result {
            // SAFETY: reads the backend's state.
            unsafe { $read }
        }
    )*};
}

readers! {
    subtransaction: Subtransaction = GetCurrentSubTransactionId();
    in_transaction: bool = pg_sys::IsTransactionState();
    in_subtransaction: bool = IsSubTransaction();
    in_recovery: bool = RecoveryInProgress();
    in_parallel_mode: bool = IsInParallelMode();
    is_parallel_worker: bool = pg_sys::ParallelWorkerNumber >= 0;
    is_read_only: bool = pg_sys::XactReadOnly;
    is_upgrading: bool = pg_sys::IsBinaryUpgrade;
    is_serializable: bool = pg_sys::XactIsoLevel == pg_sys::XACT_SERIALIZABLE as c_int;
    keeps_one_snapshot: bool = pg_sys::XactIsoLevel >= pg_sys::XACT_REPEATABLE_READ as c_int;
    trigger_depth: i32 = pg_trigger_depth(std::ptr::null_mut()).value() as i32;
    has_transaction_id: bool = GetTopTransactionIdIfAny() != pg_sys::InvalidTransactionId;
    assigned_transaction_id: u32 = pg_sys::GetTopTransactionId().into_inner();
}

/// The subtransaction whose rollback ends a query that starts now. What a cursor starts lasts as the cursor does.
pub fn owning_subtransaction() -> Subtransaction {
    // SAFETY: reads the backend's state.
    let portal = unsafe {
        pg_sys::ActivePortal
            .as_ref()
            .filter(|portal| portal.resowner == pg_sys::CurrentResourceOwner)
    };
    portal.map_or_else(subtransaction, |portal| portal.createSubid)
}

/// Lets ramal keep its own books in a READ ONLY transaction. After an error, the rollback restores the flag.
pub fn despite_read_only<T>(body: impl FnOnce() -> T) -> T {
    let was_read_only = is_read_only();
    // SAFETY: sets a flag of the backend.
    unsafe { pg_sys::XactReadOnly = false };
    let result = body();
    // SAFETY: as above.
    unsafe { pg_sys::XactReadOnly = was_read_only };
    result
}

/// Unlike SQL's `random()`, it leaves the session's seed alone.
pub fn random() -> i64 {
    static GENERATOR: Local<RefCell<Option<fastrand::Rng>>> = Local::new(None);
    let seeded = || {
        let mut seed = 0_u64;
        // SAFETY: fills as many bytes as `seed` has.
        assert!(
            unsafe { pg_sys::pg_strong_random((&raw mut seed).cast(), size_of::<u64>()) },
            "a source of randomness"
        );
        fastrand::Rng::with_seed(seed)
    };
    GENERATOR.borrow_mut().get_or_insert_with(seeded).i64(1..)
}
