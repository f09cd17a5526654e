//! Running INSERT, UPDATE and DELETE as one statement, with the rows handed in one at a time.
//!
//! Each write is planned with parameters, `UPDATE t SET a = $1 WHERE ctid = $2`, so it has the real privileges,
//! policies, constraints and triggers. Then its source is run once for each row, in place of once for all.

mod plan;
mod run;

pub use plan::{Plan, Write};
pub use run::{Run, Subject};

use super::catalog;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Op {
    Insert,
    Update,
    Delete,
}

impl Op {
    pub const ALL: [Self; 3] = [Self::Insert, Self::Update, Self::Delete];

    pub fn name(self) -> &'static str {
        ["insert", "update", "delete"][self as usize]
    }

    pub fn privilege(self) -> catalog::Privilege {
        [catalog::Privilege::Insert, catalog::Privilege::Update, catalog::Privilege::Delete]
            [self as usize]
    }
}
