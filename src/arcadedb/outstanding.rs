//! The request that a client is waiting for, as other threads see it.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

#[derive(Clone, Copy, PartialEq)]
pub struct Pending {
    pub since: Instant,
    /// What the server has to work through: the body or, for a commit, all of the session's.
    pub bytes: usize,
}

#[derive(Clone, Default)]
pub struct Outstanding(Arc<Mutex<Option<Pending>>>);

impl Outstanding {
    pub fn get(&self) -> Option<Pending> {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn during<T>(&self, bytes: usize, request: impl FnOnce() -> T) -> T {
        self.set(Some(Pending { since: Instant::now(), bytes }));
        let outcome = request();
        self.set(None);
        outcome
    }

    fn set(&self, pending: Option<Pending>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = pending;
    }
}
