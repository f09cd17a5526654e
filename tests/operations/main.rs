//! ramal as a DBA meets it: under load, crashes, backups, upgrades and poolers, and in the manual.

#[path = "../support/mod.rs"]
mod support;

mod harness;
