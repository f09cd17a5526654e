//! What the integration tests share: real servers, and terse clients of them.
//!
//! Tests run in the sandbox that `scripts/test.sh` starts. Every helper panics with the statement
//! and the server's answer when something that it does fails.

// Each test binary uses a part of this module.
#![allow(dead_code, unused_imports)]

mod arcadedb;
mod cluster;
mod database;
mod graph;
mod process;
mod proxy;
mod random;
mod server;
mod session;
mod wait;

pub use arcadedb::{ArcadeDb, ArcadeEndpoint};
pub use cluster::Cluster;
pub use database::{Database, Role};
pub use graph::Graph;
pub use process::{
    copy_directory, free_port, output, pause_worker, peak_memory_during, private_memory,
    private_path, sandbox, scratch_directory, signal, skip,
};
pub use proxy::{Proxy, ProxyFault};
pub use random::{Rng, for_each_seed, for_seeds_side_by_side, soaking};
pub use server::Server;
pub use session::{Background, Outcome, Session, SqlError};
pub use wait::{eventually, within};
