//! The mirror: committed rows become vertices in ArcadeDB, and foreign keys edges, each transaction once.
//!
//! A `launcher` starts a `worker` for each database that has mappings. The worker derives a `model` from the
//! catalogs, passes `admission` to the graph, and then alternates between `copy` and `stream`, as the graph's
//! `ledger` demands. Both read through `decode`, build statements with `plan` and write through the `sink`,
//! behind the fenced checkpoint. Backends reach the worker through the `board` in shared memory.
//!
//! The checkpoint in the graph is the only record of progress. Whatever fails, the worker starts again from it.

mod admission;
mod board;
mod catalog;
mod control;
mod copy;
mod courier;
mod decode;
mod fault;
mod launcher;
mod ledger;
mod lifecycle;
mod limits;
mod lookout;
pub mod mapping;
mod model;
mod plan;
mod progress;
pub mod query;
mod settings;
mod sink;
pub mod status;
mod stream;
pub mod verify;
pub mod wait;
mod watch;
mod worker;

/// Call while the library is being preloaded.
pub fn init() {
    settings::define();
    board::reserve();
    launcher::register();
    lifecycle::listen();
}
