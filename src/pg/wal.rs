//! Positions in the write-ahead log.

use super::backend::Local;
use super::value::{FromSql, ToSql, Value};
use super::{Datum, Oid};
use pgrx::pg_sys;
use serde::{Deserialize, Serialize};
use std::cell::Cell;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lsn(pub u64);

impl Lsn {
    pub fn bytes_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl std::fmt::Display for Lsn {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl ToSql for Lsn {
    const TYPE: Oid = pg_sys::PG_LSNOID;
    fn to_sql(&self) -> Value {
        Some(self.0.into())
    }
}

impl FromSql for Lsn {
    unsafe fn from_datum(datum: Datum) -> Self {
        Self(datum.value() as u64)
    }
}

/// Where the commit record ends, if the transaction that has just committed wrote one.
pub fn end_of_commit() -> Option<Lsn> {
    static LAST: Local<Cell<u64>> = Local::cell(0);
    // SAFETY: reads the process's state.
    let end = unsafe { pg_sys::XactLastCommitEnd };
    (LAST.replace(end) != end).then_some(Lsn(end))
}

pub fn is_logical() -> bool {
    // SAFETY: reads a setting.
    unsafe { pg_sys::wal_level >= pg_sys::WalLevel::WAL_LEVEL_LOGICAL as i32 }
}

pub fn system_identifier() -> u64 {
    // SAFETY: reads the control file's copy in shared memory.
    unsafe { pg_sys::GetSystemIdentifier() }
}

/// Not during recovery, like the rest of this module.
pub fn timeline() -> u32 {
    // SAFETY: reads shared state.
    unsafe { pg_sys::GetWALInsertionTimeLine() }
}

pub fn flushed() -> Lsn {
    // SAFETY: reads shared state.
    Lsn(unsafe { pg_sys::GetFlushRecPtr(std::ptr::null_mut()) })
}

/// The end of the last record that has been inserted.
pub fn inserted() -> Lsn {
    // SAFETY: reads shared state and a setting.
    let (next, segment) =
        unsafe { (pg_sys::GetXLogInsertRecPtr(), pg_sys::wal_segment_size as u64) };
    // After a record that fills its page, the next one starts behind a header that cannot be flushed yet.
    let in_page = next % u64::from(pg_sys::XLOG_BLCKSZ);
    let header = match next % segment == in_page {
        true => size_of::<pg_sys::XLogLongPageHeaderData>(),
        false => size_of::<pg_sys::XLogPageHeaderData>(),
    };
    Lsn(if in_page == header.next_multiple_of(8) as u64 { next - in_page } else { next })
}

/// `to` is the end of a record.
pub fn flush(to: Lsn) {
    // SAFETY: any backend may flush.
    unsafe { pg_sys::XLogFlush(to.0) }
}
