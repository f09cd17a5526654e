//! What a replay tells the overlay about the row that it is writing.

use super::table::Table;
use crate::pg::backend::{self, Local, empty_map};
use crate::pg::tuple::Tid;
use crate::pg::value::Value;
use crate::pg::{Code, Error, Oid};
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};

#[derive(Clone, Default)]
pub struct Steering {
    /// The key that the row had in the branch, by column name, where a trigger assigned it.
    pub key: Vec<(String, Value)>,
    /// Drop the row once its BEFORE triggers have run.
    pub suppress: bool,
    /// The row's number, in a table without a key.
    pub number: i64,
    /// What the triggers write stands in for this write.
    pub stands_in: bool,
}

/// With the trigger depth of the replay's own statements.
static CURRENT: Local<RefCell<Option<(Steering, i32)>>> = Local::new(None);

/// Where the rows of tables without a key are, once a replay has inserted them.
#[derive(Default)]
struct Numbered {
    by_number: FxHashMap<(Oid, i64), Tid>,
    by_address: FxHashMap<(Oid, Tid), i64>,
}

static NUMBERED: Local<RefCell<Numbered>> =
    Local::new(Numbered { by_number: empty_map(), by_address: empty_map() });

/// Marks the length of a replay.
pub struct Replaying;

impl Replaying {
    pub fn begin() -> Self {
        CURRENT.replace(Some((Steering::default(), backend::trigger_depth())));
        Self
    }

    pub fn steer(&self, steering: Steering) {
        CURRENT.borrow_mut().iter_mut().for_each(|(current, _)| *current = steering.clone());
    }

    pub fn locate(&self, relation: Oid, number: i64) -> Option<Tid> {
        NUMBERED.borrow().by_number.get(&(relation, number)).copied()
    }
}

impl Drop for Replaying {
    fn drop(&mut self) {
        CURRENT.take();
        NUMBERED.take();
    }
}

pub fn is_replaying() -> bool {
    CURRENT.borrow().is_some()
}

/// The steering, if the replay's own statement is `triggers` triggers above the caller.
pub(super) fn current(triggers: i32) -> Option<Steering> {
    let depth = CURRENT.borrow().as_ref()?.1;
    (backend::trigger_depth() == depth + triggers)
        .then(|| CURRENT.borrow().as_ref().map(|(steering, _)| steering.clone()))?
}

pub(super) fn is_direct() -> bool {
    current(0).is_some() || current(1).is_some_and(|steering| steering.stands_in)
}

pub(super) fn number_for_new_row() -> i64 {
    current(0)
        .map(|steering| steering.number)
        .filter(|&number| number != 0)
        .unwrap_or_else(next_number)
}

/// Counts up from a random start, so that a session's rows are read back in the order of their insertion.
fn next_number() -> i64 {
    static LAST: Local<Cell<Option<i64>>> = Local::cell(None);
    let number = LAST.get().unwrap_or_else(|| backend::random() / 2) + 1;
    LAST.set(Some(number));
    number
}

pub(super) fn number_at(table: &Table, tid: Tid) -> Option<i64> {
    NUMBERED.borrow_mut().by_address.remove(&(table.rel.oid(), tid))
}

/// `None` for a row that has been deleted.
pub(super) fn note_address(table: &Table, number: i64, tid: Option<Tid>) {
    if !is_replaying() {
        return;
    }
    let (mut numbered, relation) = (NUMBERED.borrow_mut(), table.rel.oid());
    match tid {
        Some(tid) => {
            numbered.by_number.insert((relation, number), tid);
            numbered.by_address.insert((relation, tid), number);
        }
        None => drop(numbered.by_number.remove(&(relation, number))),
    }
}

/// For a write that the replay did not start itself. Unless a trigger did, it comes from a constraint or a policy,
/// where the log could not tell it from a statement of its own, and so has it too.
pub(super) fn refuse_repeated_write() {
    if current(0).is_some() {
        Error::new(
            Code::UNSUPPORTED,
            "a function in a constraint, a policy or a WHEN clause writes, and would do so twice",
        )
        .raise();
    }
}
