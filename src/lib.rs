//! ramal: branches of live Postgres tables, and a mirror of those tables in ArcadeDB.

pgrx::pg_module_magic!();

#[pgrx::pg_guard]
pub extern "C-unwind" fn _PG_init() {}
