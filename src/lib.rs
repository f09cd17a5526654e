//! ramal: branches of live Postgres tables, and a mirror of those tables in ArcadeDB.
//!
//! Each module uses only those below it:
//!
//! - `api`: the SQL functions.
//! - `branch` and `mirror`: the two halves, which know nothing of each other.
//! - `arcadedb`: the HTTP client, in plain Rust.
//! - `pg`: safe wrappers over Postgres.

mod api;
mod arcadedb;
mod branch;
mod mirror;
mod pg;

use pg::{Code, Error};

pgrx::pg_module_magic!();

#[unsafe(no_mangle)]
extern "C-unwind" fn _PG_init() {
    pg::boundary(|| {
        if !pg::is_preloading() {
            Error::new(
                Code::PREREQUISITE,
                "not_preloaded: ramal is not in shared_preload_libraries",
            )
            .hint("Add ramal to shared_preload_libraries in postgresql.conf, and restart Postgres.")
            .raise();
        }
        pg::faults::define_setting();
        branch::init();
        mirror::init();
    });
}
