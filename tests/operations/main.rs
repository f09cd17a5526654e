//! ramal as a DBA meets it: under load, crashes, backups, upgrades and poolers, and in the manual.

#[path = "../support/mod.rs"]
mod support;

mod backups;
mod cancel;
mod chinook;
mod harness;
mod manual;
mod orm;
mod pgbench;
mod pooler;
mod shop;
mod upgrades;
