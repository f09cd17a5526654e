//! Safe wrappers over `pg_sys`, and every difference between major versions.

pub mod access_hook;
pub mod backend;
pub mod catalog;
pub mod column;
pub mod compat;
pub mod constraints;
pub mod ddl;
pub mod error;
pub mod events;
pub mod faults;
pub mod feed;
pub mod function;
pub mod heap;
pub mod helper;
pub mod identity;
pub mod indexing;
pub mod json;
pub mod list;
pub mod lock;
pub mod memory;
pub mod policy;
pub mod query;
pub mod relation;
pub mod secret;
pub mod settings;
pub mod shared;
pub mod spi;
pub mod text;
pub mod tuple;
pub mod two_phase;
pub mod utility;
pub mod utility_hook;
pub mod value;
pub mod wal;
pub mod worker;

pub use error::{Code, Error, boundary, subtransaction};
pub use pgrx::pg_sys::{Datum, Oid};

/// A row that a branch has changed. The tuples have the row type of the leaf table `relation`.
pub struct RowChange {
    pub relation: Oid,
    pub before: Option<pgrx::pg_sys::HeapTuple>,
    pub after: Option<pgrx::pg_sys::HeapTuple>,
}

/// Lets a cancel or a shutdown take effect.
pub fn check_for_interrupts() {
    pgrx::check_for_interrupts!();
}

pub fn is_preloading() -> bool {
    // SAFETY: reads a flag of the process.
    unsafe { pgrx::pg_sys::process_shared_preload_libraries_in_progress }
}
