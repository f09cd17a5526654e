//! What differs between Postgres 15 and 18, behind one signature each.

mod decoding;
mod process;
mod queries;
mod relations;
mod rights;
mod scans;
mod settings;

pub use decoding::*;
pub use process::*;
pub use queries::*;
pub use relations::*;
pub use rights::*;
pub use scans::*;
pub use settings::*;
