//! The mirror, against a real Postgres and a real ArcadeDB.

#[path = "../support/mod.rs"]
mod support;

mod fixture;
mod oracle;

mod changes;
