//! The SQL functions: each reads its arguments and makes one call down. `sql/` declares them.

mod branch;
mod mirror;
