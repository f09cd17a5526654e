//! Lays a branch over the live tables, below the executor.
//!
//! While a transaction is in a branch, the relcache entries of the tables that it writes, or that the branch has
//! changed, point at wrappers of the heap and index access methods. Postgres plans and runs each statement on the
//! real table, so constraints, triggers, policies and upserts need no emulation. The wrappers send writes and row
//! locks to the table's twin, and merge the twin's rows into scans.
//!
//! Postgres does not support patching the relcache, and a missed patch would write to main. So `patch` alone does
//! it, and `guard` aborts a transaction in which it was missed.
//!
//! Nothing here outlives a transaction, and all that it writes is WAL-logged like any row, so a crash needs no
//! recovery. An error leaves through Postgres's own access methods by longjmp: where one is called through its raw
//! pointer, the frames above it hold nothing that needs dropping.

mod anchor;
mod bitmap;
mod contents;
mod describe;
mod executor;
mod fetch;
mod guard;
mod hidden;
mod index_insert;
mod index_scan;
mod inlining;
mod listed;
mod migration;
mod nodes;
mod observe;
mod patch;
mod planner;
mod prepare;
mod reads;
mod side;
pub mod steering;
mod table;
mod table_scan;
mod tid;
mod tracking;
mod triggers;
mod utility;
mod write;
mod writing;

pub use prepare::expose;
pub use side::{
    is_active_in, is_looking_at_main, looking_at_main, obstacle_to_switching, on_side, settle,
    step_aside,
};
pub use triggers::capture;

use crate::pg::Oid;
use crate::pg::backend::Event;

pub fn install() {
    anchor::reserve();
    executor::install();
    planner::install();
    utility::install();
    migration::install();
}

pub fn on_relation_change(relation: Option<Oid>) {
    table::repatch(relation);
}

pub fn on_transaction_event(event: Event) {
    migration::on_transaction_event(event);
    reads::on_transaction_event(event);
    side::on_transaction_event(event);
}
