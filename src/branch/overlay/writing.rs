//! The statements that are writing, on any side. Each has a level of its own in Postgres's queue of AFTER triggers.

use super::reads;
use crate::branch::log::recorder;
use crate::pg::backend::{self, Local, Subtransaction};
use crate::pg::boundary;
use std::cell::RefCell;

/// Each with its executor's address, and whether its targets have triggers.
static WRITES: Local<RefCell<Vec<(usize, Subtransaction, bool)>>> = Local::new(Vec::new());

pub fn begin_write(owner: usize, has_triggers: bool) {
    WRITES.borrow_mut().push((owner, backend::subtransaction(), has_triggers));
}

pub fn end_write(owner: usize) {
    if WRITES.borrow_mut().pop_if(|(running, ..)| *running == owner).is_some()
        && recorder::is_running()
    {
        boundary(|| {
            reads::flush();
            recorder::end(owner);
        });
    }
}

pub fn is_inside_a_write() -> bool {
    !WRITES.borrow().is_empty()
}

pub fn is_inside_a_write_with_triggers() -> bool {
    WRITES.borrow().iter().any(|&(.., has_triggers)| has_triggers)
}

pub fn abort_from(first: Subtransaction) {
    WRITES.borrow_mut().retain(|&(_, subtransaction, _)| subtransaction < first);
}
