//! Doing a job in a transaction of its own, in a short-lived background worker.
//!
//! The worker joins the caller's lock group. So it never waits for a lock that the caller holds, and a
//! deadlock through the caller is detected.

use super::{Oid, boundary, identity, settings};
use pgrx::pg_sys;
use std::ffi::{c_char, c_int};

#[derive(Clone, Copy)]
#[repr(C)]
struct Request {
    leader: *mut pg_sys::PGPROC,
    leader_pid: c_int,
    database: Oid,
    argument: Oid,
}

/// Runs the exported function `entry`, which calls [`serve`], and waits for it to end.
/// There is no result: the caller looks for the job's effect, which is missing too if no worker was free.
pub fn run(entry: &str, name: &str, argument: Oid) {
    fn fill<const N: usize>(field: &mut [c_char; N], text: &str) {
        field
            .iter_mut()
            .zip(text.bytes().take(N - 1))
            .for_each(|(place, byte)| *place = byte as c_char);
    }
    // SAFETY: the request fits `bgw_extra`, and a PGPROC has one address in all processes.
    unsafe {
        pg_sys::BecomeLockGroupLeader();
        let mut worker = pg_sys::BackgroundWorker {
            bgw_flags: (pg_sys::BGWORKER_SHMEM_ACCESS
                | pg_sys::BGWORKER_BACKEND_DATABASE_CONNECTION) as c_int,
            bgw_start_time: pg_sys::BgWorkerStartTime::BgWorkerStart_RecoveryFinished,
            bgw_restart_time: pg_sys::BGW_NEVER_RESTART,
            bgw_notify_pid: pg_sys::MyProcPid,
            ..Default::default()
        };
        fill(&mut worker.bgw_name, name);
        fill(&mut worker.bgw_type, name);
        fill(&mut worker.bgw_library_name, "ramal");
        fill(&mut worker.bgw_function_name, entry);
        let request = Request {
            leader: pg_sys::MyProc,
            leader_pid: pg_sys::MyProcPid,
            database: pg_sys::MyDatabaseId,
            argument,
        };
        worker.bgw_extra.as_mut_ptr().cast::<Request>().write_unaligned(request);
        let mut handle = std::ptr::null_mut();
        if pg_sys::RegisterDynamicBackgroundWorker(&mut worker, &mut handle) {
            pg_sys::WaitForBackgroundWorkerShutdown(handle);
            pg_sys::pfree(handle.cast());
        }
    }
}

/// The body of a worker that [`run`] started: does `job` as a superuser, and commits.
pub fn serve(job: fn(Oid)) {
    // SAFETY: the life of a worker with one transaction.
    boundary(|| unsafe {
        let request =
            (*pg_sys::MyBgworkerEntry).bgw_extra.as_ptr().cast::<Request>().read_unaligned();
        super::compat::die_on_sigterm();
        pg_sys::BackgroundWorkerUnblockSignals();
        if !pg_sys::BecomeLockGroupMember(request.leader, request.leader_pid) {
            return;
        }
        pg_sys::BackgroundWorkerInitializeConnectionByOid(request.database, Oid::INVALID, 0);
        // The caller's own commit flushes this one.
        for (name, value) in [
            ("synchronous_commit", "off"),
            ("default_transaction_isolation", "read committed"),
            ("default_transaction_read_only", "off"),
            // A member of a lock group cannot lead workers of its own.
            ("max_parallel_maintenance_workers", "0"),
            ("max_parallel_workers_per_gather", "0"),
        ] {
            settings::set_for_session(name, value);
        }
        pg_sys::SetCurrentStatementStartTimestamp();
        pg_sys::StartTransactionCommand();
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        identity::as_owner(|| job(request.argument));
        pg_sys::PopActiveSnapshot();
        pg_sys::CommitTransactionCommand();
    });
}
