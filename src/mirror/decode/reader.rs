//! Reading the WAL in process, one record at a time, without ever sleeping inside Postgres.

use super::{Listener, plugin, slot};
use crate::pg::wal::{self, Lsn};
use crate::pg::{compat, memory, worker};
use pgrx::pg_sys::{self, XLogReaderRoutine, XLogReaderState, ffi::pg_guard_ffi_boundary};
use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

const BYTES_BETWEEN_RESTART_POINTS: u64 = 16 << 20;

// Postgres calls the first three itself, so they must be outside pg_sys's guards.
unsafe extern "C-unwind" {
    fn read_local_xlog_page(
        reader: *mut XLogReaderState,
        page: u64,
        wanted: c_int,
        record: u64,
        to: *mut c_char,
    ) -> c_int;
    fn wal_segment_open(
        reader: *mut XLogReaderState,
        segment: pg_sys::XLogSegNo,
        timeline: *mut pg_sys::TimeLineID,
    );
    fn wal_segment_close(reader: *mut XLogReaderState);
    fn LogicalDecodingProcessRecord(
        context: *mut pg_sys::LogicalDecodingContext,
        reader: *mut XLogReaderState,
    );
}

/// Polls for more WAL.
pub(super) const STOCK_READER: XLogReaderRoutine = XLogReaderRoutine {
    page_read: Some(read_local_xlog_page),
    segment_open: Some(wal_segment_open),
    segment_close: Some(wal_segment_close),
};

/// Stops at `LIMIT`.
const BOUNDED_READER: XLogReaderRoutine =
    XLogReaderRoutine { page_read: Some(read_page), ..STOCK_READER };

thread_local! {
    static LIMIT: Cell<u64> = const { Cell::new(0) };
}

unsafe extern "C-unwind" fn read_page(
    reader: *mut XLogReaderState,
    page: u64,
    wanted: c_int,
    record: u64,
    to: *mut c_char,
) -> c_int {
    let available = LIMIT.get().saturating_sub(page).min(pg_sys::XLOG_BLCKSZ.into()) as c_int;
    // SAFETY: passes the call on as it came. All up to the limit is flushed, so this returns at once.
    if available < wanted {
        -1
    } else {
        unsafe { read_local_xlog_page(reader, page, wanted, record, to) }.min(available)
    }
}

/// The end of a record, and enough to know that record again.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Position {
    pub end: Lsn,
    /// Zero where the record is not known.
    pub start: Lsn,
    pub checksum: u32,
}

impl Position {
    /// Whether this server's WAL has that very record, or took another course, as after a restore.
    pub fn is_in_wal(&self, retained_from: Lsn) -> bool {
        if self.start < retained_from || self.end > wal::flushed() {
            return false;
        }
        LIMIT.set(wal::flushed().0);
        let mut routine = BOUNDED_READER;
        // SAFETY: a reader of its own, which checks whatever it finds at the position.
        unsafe {
            let reader = pg_sys::XLogReaderAllocate(
                pg_sys::wal_segment_size,
                std::ptr::null(),
                &mut routine,
                null_mut(),
            );
            assert!(!reader.is_null(), "out of memory");
            pg_sys::XLogBeginRead(reader, self.start.0);
            let found = read_record(reader);
            pg_sys::XLogReaderFree(reader);
            found == Ok(Some(*self))
        }
    }
}

/// `Err` if the WAL is damaged.
unsafe fn read_record(reader: *mut XLogReaderState) -> Result<Option<Position>, ()> {
    let mut complaint = null_mut();
    // SAFETY: the caller's reader is live and positioned.
    unsafe {
        let record = pg_sys::XLogReadRecord(reader, &mut complaint).as_ref();
        let (start, end) = (Lsn((*reader).ReadRecPtr), Lsn((*reader).EndRecPtr));
        if complaint.is_null() {
            Ok(record.map(|record| Position { start, end, checksum: record.xl_crc }))
        } else {
            Err(())
        }
    }
}

/// Holds the database's slot.
pub struct Reader {
    context: *mut pg_sys::LogicalDecodingContext,
    next: Lsn,
    confirmed: Lsn,
    /// The end of the last restart point that this reader wrote, or else where it began.
    restart_point: Lsn,
}

impl Reader {
    /// Call in a transaction, which may end afterwards. Outside one, Postgres would tell vacuum to ignore the
    /// worker's snapshots from then on.
    pub fn open() -> Self {
        let (name, mut routine) = (slot::c_name(worker::database()), BOUNDED_READER);
        // SAFETY: the sequence of pg_logical_slot_get_changes.
        unsafe {
            compat::acquire_slot(&name);
            let create = || {
                pg_sys::CreateDecodingContext(0, null_mut(), false, &mut routine, None, None, None)
            };
            let context = memory::within(pg_sys::TopMemoryContext, create);
            let slot = &(*pg_sys::MyReplicationSlot).data;
            pg_sys::XLogBeginRead((*context).reader, slot.restart_lsn);
            pg_sys::InvalidateSystemCaches();
            let (next, confirmed) = (Lsn(slot.restart_lsn), Lsn(slot.confirmed_flush));
            Self { context, next, confirmed, restart_point: next }
        }
    }

    /// A new reader decodes again all since the last record of running transactions that was confirmed. Postgres
    /// writes one only every 15 seconds, so this adds one after much WAL.
    pub fn write_restart_point_if_due(&mut self) {
        if self.confirmed.bytes_since(self.restart_point) > BYTES_BETWEEN_RESTART_POINTS {
            // SAFETY: as the background writer does, on a primary and outside a transaction.
            self.restart_point = Lsn(unsafe { pg_sys::LogStandbySnapshot() });
            wal::flush(self.restart_point);
        }
    }

    pub fn restart_point(&self) -> Lsn {
        self.restart_point
    }

    pub fn confirmed(&self) -> Lsn {
        self.confirmed
    }

    /// Lets `advance` read the records that end at or before `limit`, which is flushed.
    pub fn allow(&self, limit: Lsn) {
        // The graph must not get ahead of a standby that would take over.
        // SAFETY: the slot is held.
        unsafe { compat::wait_for_standbys(limit.0) };
        LIMIT.set(limit.0);
    }

    /// Decodes one record, if there is one. A commit record plays its transaction to the listener.
    pub fn advance(&mut self, listener: &mut dyn Listener) -> Option<Position> {
        if self.next.0 >= LIMIT.get() {
            return None;
        }
        // SAFETY: the context is live. Decoding a commit runs a transaction, which leaves other owners current.
        unsafe {
            let (context, reader) = (self.context, (*self.context).reader);
            let Some(position) = read_record(reader).expect("WAL that can be read") else {
                // The record is not whole yet.
                pg_sys::XLogBeginRead(reader, self.next.0);
                return None;
            };
            let owners = (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner);
            plugin::with_listener(listener, || {
                pg_guard_ffi_boundary(|| LogicalDecodingProcessRecord(context, reader))
            });
            (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner) = owners;
            self.next = position.end;
            Some(position)
        }
    }

    /// Runs `body`, which reads the catalogs as they are now. Decoding fills the caches as they were.
    pub fn in_the_present<T>(&self, body: impl FnOnce() -> T) -> T {
        // SAFETY: no record is being decoded.
        unsafe { pg_sys::InvalidateSystemCaches() };
        let result = body();
        // SAFETY: as above.
        unsafe { pg_sys::InvalidateSystemCaches() };
        result
    }

    /// Lets Postgres forget the transactions up to `position`.
    pub fn confirm(&mut self, position: Lsn) {
        // While it reads the WAL again, the slot may pass only what it has read.
        let position = position.min(self.next);
        if position > self.confirmed {
            // SAFETY: the slot is held.
            unsafe { pg_sys::LogicalConfirmReceivedLocation(position.0) };
            self.confirmed = position;
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // After an error the context is in an unknown state; the worker releases the slot and exits.
        if !std::thread::panicking() {
            // SAFETY: undoes `open`.
            unsafe {
                pg_sys::FreeDecodingContext(self.context);
                pg_sys::ReplicationSlotMarkDirty();
                pg_sys::ReplicationSlotRelease();
                pg_sys::InvalidateSystemCaches();
            }
        }
    }
}
