//! A database's replication slot, and the snapshots that new slots give.

use super::Snapshot;
use super::reader::STOCK_READER;
use crate::pg::wal::Lsn;
use crate::pg::{Oid, compat, worker};
use pgrx::pg_sys::{self, ffi::pg_guard_ffi_boundary};
use std::ffi::{CStr, CString};
use std::ptr::null_mut;

unsafe extern "C-unwind" {
    fn SnapBuildInitialSnapshot(builder: *mut pg_sys::SnapBuild) -> pg_sys::Snapshot;
}

pub fn name(database: Oid) -> String {
    format!("ramal_{}", database.to_u32())
}

pub(super) fn c_name(database: Oid) -> CString {
    CString::new(name(database)).expect("a name without NUL")
}

#[derive(Clone, Copy)]
pub struct State {
    pub is_valid: bool,
    /// The oldest WAL that it keeps.
    pub restart: Lsn,
    pub confirmed: Lsn,
    /// Its plugin is ramal's.
    pub is_ours: bool,
}

pub fn are_allowed() -> bool {
    // SAFETY: reads a setting.
    unsafe { pg_sys::max_replication_slots > 0 }
}

pub fn state(database: Oid) -> Option<State> {
    // SAFETY: slots are never freed, and are read under their spinlock; without any, there is no array to search.
    unsafe {
        if !are_allowed() {
            return None;
        }
        let slot = pg_sys::SearchNamedReplicationSlot(c_name(database).as_ptr(), true).as_mut()?;
        pg_sys::SpinLockAcquire(&mut slot.mutex);
        let data = slot.data;
        pg_sys::SpinLockRelease(&mut slot.mutex);
        let is_invalidated = compat::slot_is_invalidated(&data);
        let is_valid = !is_invalidated && data.restart_lsn != 0 && data.database == database;
        Some(State {
            is_valid,
            is_ours: CStr::from_ptr(data.plugin.data.as_ptr()) == c"ramal",
            restart: Lsn(data.restart_lsn),
            confirmed: Lsn(data.confirmed_flush),
        })
    }
}

/// Waits if another process is using it.
pub fn drop_if_exists(database: Oid) {
    if state(database).is_some() {
        // SAFETY: this process holds no slot between the calls of this module.
        unsafe { pg_sys::ReplicationSlotDrop(c_name(database).as_ptr(), false) }
    }
}

/// Runs `body` in a transaction whose snapshot sees exactly the commits up to the position that it is given.
/// That takes a new slot, and so waits for the running write transactions of the whole cluster.
/// With `keep`, the slot becomes the database's.
pub fn with_exact_snapshot<T>(keep: bool, body: impl FnOnce(&Snapshot, Lsn) -> T) -> T {
    let database = worker::database();
    let name = if keep { name(database) } else { format!("{}_copy", name(database)) };
    let name = CString::new(name).expect("a name without NUL");
    worker::transaction(|| {
        // SAFETY: what a walsender does for CREATE_REPLICATION_SLOT … (SNAPSHOT 'use'). The slot is ephemeral
        // until it is whole, so an error or a crash removes it.
        let position = unsafe {
            (pg_sys::XactIsoLevel, pg_sys::XactReadOnly) =
                (pg_sys::XACT_REPEATABLE_READ as _, true);
            pg_sys::CheckLogicalDecodingRequirements();
            compat::create_slot(&name, keep);
            let mut routine = STOCK_READER;
            let plugin = c"ramal".as_ptr();
            let context = pg_sys::CreateInitDecodingContext(
                plugin,
                null_mut(),
                true,
                0,
                &mut routine,
                None,
                None,
                None,
            );
            pg_sys::DecodingContextFindStartpoint(context);
            pg_sys::InvalidateCatalogSnapshot();
            let snapshot =
                pg_guard_ffi_boundary(|| SnapBuildInitialSnapshot((*context).snapshot_builder));
            pg_sys::RestoreTransactionSnapshot(snapshot, pg_sys::MyProc.cast());
            pg_sys::FreeDecodingContext(context);
            let position = Lsn((*pg_sys::MyReplicationSlot).data.confirmed_flush);
            if keep {
                pg_sys::ReplicationSlotPersist();
                compat::wait_for_standbys(position.0);
            }
            pg_sys::ReplicationSlotRelease();
            position
        };
        Snapshot::of_transaction(|snapshot| body(snapshot, position))
    })
}
