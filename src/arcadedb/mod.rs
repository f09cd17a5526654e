//! A client of ArcadeDB's HTTP API. It never calls Postgres, so it can run on any thread.

mod client;
mod error;
mod outstanding;
mod records;
mod request;
mod schema;
mod server;

pub use client::{Address, Client, Credentials, Session};
pub use error::{Error, Refusal};
pub use outstanding::{Outstanding, Pending};
pub use records::{Rid, Rids};
pub use request::{Body, Language, cypher_name, sql_name};
pub use schema::{Kind, Schema, Type, is_valid_type_name};
pub use server::{Rights, Token};
