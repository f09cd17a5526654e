//! The mirror, against a real Postgres and a real ArcadeDB.

#[path = "../support/mod.rs"]
mod support;

mod fixture;
mod oracle;

mod changes;
mod ddl;
mod edges;
mod halts;
mod leaks;
mod lifecycle;
mod limits;
mod mapping;
mod query;
mod random;
mod recovery;
mod settings;
mod values;
