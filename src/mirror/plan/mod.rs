//! From row changes to ArcadeDB statements. Plain Rust.
//!
//! After each batch an edge exists exactly where a foreign key matches a row, in whatever order the rows
//! came. A child without its parent carries a marker, and a join row without an end waits as a vertex.
//! A parent that leaves *releases* its children into that state, and one that arrives *adopts* them.

mod batch;
mod changes;
mod cypher;
mod edges;
mod repair;
mod row;
mod schema;

pub use batch::{Batch, Change};
pub use changes::{Planner, Scope};
pub use row::{Row, Rows};
pub use schema::Layout;

/// A statement that returns nothing. Cypher with `rows` runs once for each of them, as `r`.
pub struct Clause {
    pub text: String,
    pub rows: Option<Rows>,
}

impl Clause {
    pub fn bytes(&self) -> usize {
        self.rows.as_ref().map_or(0, Rows::value_bytes)
    }

    /// For one in SQL, which needs a request of its own: its parameter `:rows`.
    pub fn records(&self) -> Option<&Rows> {
        self.rows.as_ref().filter(|rows| rows.are_records())
    }

    fn each(rows: Rows, text: String) -> Self {
        Self { text, rows: Some(rows) }
    }

    fn once(text: String) -> Self {
        Self { text, rows: None }
    }
}
