//! Background workers: starting them, their transactions, their sleep, and helper threads.

use super::{Datum, Oid, compat, settings, text};
use pgrx::bgworkers::{BackgroundWorkerBuilder, BgWorkerStartTime};
use pgrx::pg_sys::{self, GucContext, GucSource, panic::CaughtError};
use std::ffi::c_int;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

const HELPER: &str = "ramal helper";

/// Exports the main function of a worker. Its argument is an OID.
macro_rules! worker_main {
    ($symbol:ident = $main:path) => {
        #[unsafe(no_mangle)]
        extern "C-unwind" fn $symbol(argument: $crate::pg::Datum) {
            $crate::pg::boundary(|| $main($crate::pg::Oid::from(argument.value() as u32)))
        }
    };
}
pub(crate) use worker_main;

fn builder(kind: &str, symbol: &str) -> BackgroundWorkerBuilder {
    let builder = BackgroundWorkerBuilder::new(kind)
        .set_library("ramal")
        .set_function(symbol)
        .enable_spi_access();
    builder.set_start_time(BgWorkerStartTime::RecoveryFinished)
}

/// Has the postmaster keep a worker running on a primary. Call while the library is being preloaded.
pub fn keep_running(kind: &str, symbol: &str) {
    builder(kind, symbol).set_restart_time(Some(Duration::from_secs(1))).load();
}

/// Returns false if `max_worker_processes` leaves no room.
pub fn start(kind: &str, symbol: &str, argument: Oid) -> bool {
    builder(kind, symbol).set_argument(Some(argument.into())).load_dynamic().is_ok()
}

pub fn terminate(pid: i32) {
    // SAFETY: sends a signal.
    unsafe { libc::kill(pid, libc::SIGTERM) };
}

pub fn pid() -> i32 {
    // SAFETY: reads the process's state.
    unsafe { pg_sys::MyProcPid }
}

pub fn database() -> Oid {
    // SAFETY: reads the process's state.
    unsafe { pg_sys::MyDatabaseId }
}

/// Connects as the bootstrap superuser, even where connections are not allowed. With an invalid OID, only shared
/// catalogs can be read.
pub fn connect(database: Oid) {
    compat::die_on_sigterm();
    compat::note_sighup();
    // SAFETY: the start-up sequence of a worker.
    unsafe {
        pg_sys::BackgroundWorkerUnblockSignals();
        pg_sys::BackgroundWorkerInitializeConnectionByOid(
            database,
            Oid::INVALID,
            pg_sys::BGWORKER_BYPASS_ALLOWCONN,
        );
    }
}

/// Sets a value for the life of the worker, if this server has the setting.
pub fn pin_setting(name: &str, value: &str) {
    if settings::get(name).is_some() {
        let (name, value) = (text::to_server(name), text::to_server(value));
        // SAFETY: both are C strings, which Postgres copies.
        unsafe {
            pg_sys::SetConfigOption(name, value, GucContext::PGC_SUSET, GucSource::PGC_S_OVERRIDE)
        }
    }
}

/// Reads the configuration files again if the server was told to, or if `forced`. Returns whether it did.
pub fn reload_settings(forced: bool) -> bool {
    // SAFETY: the flag is a `sig_atomic_t`, and is cleared before the files are read.
    unsafe {
        let wanted = forced || (&raw const pg_sys::ConfigReloadPending).read_volatile() != 0;
        if wanted {
            (&raw mut pg_sys::ConfigReloadPending).write_volatile(0);
            pg_sys::ProcessConfigFile(GucContext::PGC_SIGHUP);
        }
        wanted
    }
}

/// Runs when the process exits, after it has let go of its locks and its replication slot.
pub fn on_exit(callback: fn()) {
    unsafe extern "C-unwind" fn run(_: c_int, callback: pg_sys::Datum) {
        // SAFETY: the argument is the `fn()` below.
        super::boundary(unsafe { std::mem::transmute::<*mut (), fn()>(callback.cast_mut_ptr()) });
    }
    // SAFETY: a function pointer lives for ever.
    unsafe { pg_sys::on_shmem_exit(Some(run), (callback as *mut ()).into()) }
}

pub fn transaction<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: a worker is outside any transaction when it calls this; after an error, `contain` aborts.
    unsafe {
        pg_sys::SetCurrentStatementStartTimestamp();
        pg_sys::StartTransactionCommand();
        let result = body();
        pg_sys::CommitTransactionCommand();
        result
    }
}

/// Runs `body` in a subtransaction that is rolled back, which gives up the locks that it took.
pub fn without_keeping_locks<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: the sequence of a PL/pgSQL exception block.
    unsafe {
        let (context, owner) = (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner);
        pg_sys::BeginInternalSubTransaction(std::ptr::null());
        let result = body();
        pg_sys::RollbackAndReleaseCurrentSubTransaction();
        (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner) = (context, owner);
        result
    }
}

/// Catches an error or a panic before it is logged, and keeps nothing of it but an error's SQLSTATE.
/// The worker can still run transactions afterwards, but should exit soon, as memory may have leaked.
pub fn contain<T>(body: impl FnOnce() -> T) -> Result<T, Option<String>> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|payload| {
        // SAFETY: what a backend's main loop does after an error.
        unsafe {
            pg_sys::CurrentMemoryContext = pg_sys::TopMemoryContext;
            (pg_sys::error_context_stack, pg_sys::InterruptHoldoffCount) = (null_mut(), 0);
            pg_sys::FlushErrorState();
            pg_sys::AbortOutOfAnyTransaction();
            pg_sys::LWLockReleaseAll();
            if !pg_sys::MyReplicationSlot.is_null() {
                pg_sys::ReplicationSlotRelease();
            }
            let Some(CaughtError::PostgresError(report)) = payload.downcast_ref() else {
                return None;
            };
            Some(text::from_server(pg_sys::unpack_sql_state(report.sql_error_code() as c_int)))
        }
    })
}

/// Sleeps until the process is woken, `socket` is readable or the time is up. It can be cancelled.
pub fn sleep(longest: Duration, socket: Option<RawFd>) {
    let readable = if socket.is_some() { pg_sys::WL_SOCKET_READABLE } else { 0 };
    let events = pg_sys::WL_LATCH_SET | pg_sys::WL_TIMEOUT | pg_sys::WL_EXIT_ON_PM_DEATH | readable;
    // SAFETY: waits on the process's own latch.
    unsafe {
        let (latch, socket) = (pg_sys::MyLatch, socket.unwrap_or(-1));
        pg_sys::WaitLatchOrSocket(
            latch,
            events as c_int,
            socket,
            longest.as_millis() as _,
            pg_sys::PG_WAIT_EXTENSION,
        );
        pg_sys::ResetLatch(latch);
    }
    super::check_for_interrupts();
}

/// A commit reaches the WAL a moment before new snapshots see it, or long before with a synchronous standby.
pub fn is_running(xid: u32) -> bool {
    // SAFETY: reads the process array.
    unsafe { pg_sys::TransactionIdIsInProgress(xid.into()) }
}

/// Returns a test of whether the write transactions that are running now, anywhere in the cluster, have ended.
pub fn watch_running_transactions() -> impl Fn() -> bool {
    // SAFETY: both read the process array.
    let next = unsafe { pg_sys::ReadNextFullTransactionId() }.value as u32;
    move || {
        u32::from(unsafe { pg_sys::GetOldestActiveTransactionId() }).wrapping_sub(next) as i32 >= 0
    }
}

/// Every database, and whether a worker may connect to it. Call in a transaction.
pub fn databases() -> Vec<(Oid, bool)> {
    let mut found = Vec::new();
    // SAFETY: a scan of a shared catalog, whose fixed fields can be read through its struct.
    unsafe {
        let catalog = pg_sys::table_open(pg_sys::DatabaseRelationId, pg_sys::AccessShareLock as _);
        let scan = pg_sys::table_beginscan_catalog(catalog, 0, null_mut());
        while let Some(tuple) =
            pg_sys::heap_getnext(scan, pg_sys::ScanDirection::ForwardScanDirection).as_mut()
        {
            let row = &*pg_sys::GETSTRUCT(tuple).cast::<pg_sys::FormData_pg_database>();
            // A limit of -2 marks a database whose drop was interrupted.
            found.push((row.oid, row.datallowconn && !row.datistemplate && row.datconnlimit != -2));
        }
        pg_sys::heap_endscan(scan);
        pg_sys::table_close(catalog, pg_sys::AccessShareLock as _);
    }
    found
}

/// Starts a thread that must never call Postgres. It gets no signals, and its panics print nothing.
pub fn spawn_helper(body: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    static PREPARED: std::sync::Once = std::sync::Once::new();
    PREPARED.call_once(|| {
        // SAFETY: the callback is static.
        unsafe { pg_sys::on_proc_exit(Some(skip_exit_handlers), Datum::null()) };
        let previous = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if std::thread::current().name() != Some(HELPER) {
                previous(panic);
            }
        }));
    });
    // SAFETY: the thread inherits the full mask, and this one gets its own back.
    unsafe {
        let (mut all, mut own) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut own);
        let spawned = std::thread::Builder::new().name(HELPER.into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &own, null_mut());
        spawned.map(drop)
    }
}

/// A helper may be inside OpenSSL when the process exits, and would crash once OpenSSL's exit handler had freed its
/// state. Postgres has done its own cleaning up by then, so the last handler registered ends the process.
unsafe extern "C-unwind" fn skip_exit_handlers(code: c_int, _: Datum) {
    static CODE: AtomicI32 = AtomicI32::new(0);
    extern "C" fn quit() {
        // SAFETY: what `exit` would do last.
        unsafe {
            libc::fflush(null_mut());
            libc::_exit(CODE.load(Relaxed));
        }
    }
    CODE.store(code, Relaxed);
    // SAFETY: the handler is static.
    unsafe { libc::atexit(quit) };
}
