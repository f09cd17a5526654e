//! The stated limits that take too long to reach in a test. The switch `low_limits` lowers them.

use crate::pg::faults;

pub const MAX_DATABASES: usize = 128;

pub fn databases() -> usize {
    unless_lowered(MAX_DATABASES, 2)
}

/// ArcadeDB holds a transaction in memory, and its WAL entry in one array.
pub fn transaction_bytes() -> usize {
    unless_lowered(1 << 30, 1 << 20)
}

/// Of `ramal_verify`.
pub fn findings() -> usize {
    unless_lowered(1_000_000, 10)
}

fn unless_lowered(limit: usize, lowered: usize) -> usize {
    if faults::switched_on("low_limits") { lowered } else { limit }
}
