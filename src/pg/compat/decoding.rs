//! Replication slots and logical decoding.

use pgrx::pg_sys;
use std::ffi::CStr;

/// Creates a logical slot that an error removes, and holds it. The caller holds no other.
pub unsafe fn create_slot(name: &CStr, _fails_over: bool) {
    let ephemeral = pg_sys::ReplicationSlotPersistency::RS_EPHEMERAL;
    // SAFETY: as the caller promises.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        pg_sys::ReplicationSlotCreate(name.as_ptr(), true, ephemeral, false);
        #[cfg(not(any(feature = "pg15", feature = "pg16")))]
        pg_sys::ReplicationSlotCreate(name.as_ptr(), true, ephemeral, false, _fails_over, false);
    }
}

/// Raises if another process holds it. The caller holds no other.
pub unsafe fn acquire_slot(name: &CStr) {
    // SAFETY: as the caller promises.
    unsafe {
        #[cfg(not(feature = "pg18"))]
        pg_sys::ReplicationSlotAcquire(name.as_ptr(), true);
        #[cfg(feature = "pg18")]
        pg_sys::ReplicationSlotAcquire(name.as_ptr(), true, true);
    }
}

pub fn slot_is_invalidated(slot: &pg_sys::ReplicationSlotPersistentData) -> bool {
    #[cfg(feature = "pg15")]
    return slot.invalidated_at != 0;
    #[cfg(not(feature = "pg15"))]
    return slot.invalidated != pg_sys::ReplicationSlotInvalidationCause::RS_INVAL_NONE;
}

/// Waits until the standbys of `synchronized_standby_slots` (17 and later) have this WAL. The caller holds a slot.
pub unsafe fn wait_for_standbys(_position: pg_sys::XLogRecPtr) {
    #[cfg(not(any(feature = "pg15", feature = "pg16")))]
    // SAFETY: as the caller promises.
    unsafe {
        pg_sys::WaitForStandbyConfirmation(_position)
    }
}

/// The old and the new tuple of a decoded insert, update or delete.
pub unsafe fn tuples_of_change(
    change: &pg_sys::ReorderBufferChange,
) -> [Option<&pg_sys::HeapTupleData>; 2] {
    // SAFETY: such a change holds this member, and owns its tuples.
    unsafe {
        [change.data.tp.oldtuple, change.data.tp.newtuple].map(|tuple| {
            #[cfg(any(feature = "pg15", feature = "pg16"))]
            let tuple = &raw const tuple.as_ref()?.tuple;
            tuple.as_ref()
        })
    }
}
