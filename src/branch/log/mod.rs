//! The log of a branch's writes.
//!
//! A transaction has a row in `ramal.log_commit`, a statement one in `ramal.log_statement` for each kind of write
//! that it can make (a *part*), and each written row an *entry* in the storage of its own table. One counter
//! numbers a transaction's parts and entries, so a statement that ran inside another is found within its range.

mod entries;
mod entry;
mod reader;
pub mod recorder;
pub mod settings;
mod statement;
pub mod transaction;

pub use entry::{Entry, Outcome, move_out_of_twin};
pub use reader::{Log, Shape, shapes};
pub use statement::{Op, Part, Statement};
