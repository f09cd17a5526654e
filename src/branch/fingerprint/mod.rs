//! Keeping the rows that a branch has read, so that a merge can tell whether they have moved.

mod recorded;

pub use recorded::reserve;

use super::log::transaction;
use super::record::{Branch, Content, Status};
use super::storage::{Layout, Storage, Store, Tag};
use super::touched::{self, Touch};
use crate::pg::Oid;
use crate::pg::backend::{self, Local, Subtransaction};
use crate::pg::relation::Lock;
use crate::pg::tuple::{self, KeptRow, View};
use crate::pg::value::Value;
use std::cell::RefCell;
use std::rc::Rc;

/// A row that was read after a savepoint. The client has it, whether or not the savepoint is rolled back.
struct Provisional {
    subtransaction: Subtransaction,
    branch: Rc<Branch>,
    relation: Oid,
    layout: Rc<Layout>,
    row: KeptRow,
}

static PROVISIONAL: Local<RefCell<Vec<Provisional>>> = Local::new(Vec::new());
static UNDONE: Local<RefCell<Vec<Provisional>>> = Local::new(Vec::new());

/// Only the first touch counts. Two transactions may both think that theirs is; then both rows are checked.
///
/// It reads the store outside any snapshot, so that reading makes no conflict under SERIALIZABLE.
pub fn record_read(storage: &Storage, branch: &Rc<Branch>, row: &[Value]) {
    let read = recorded::Read::new(storage, branch.content, row);
    if read.is_known() {
        return;
    }
    if !storage.heap(Store::Reads).has(View::now(), &storage.prefix(branch.content, row)) {
        transaction::count_read(branch.content);
        keep_read(storage, branch, row);
    }
    read.remember_at_commit();
}

fn keep_read(storage: &Storage, branch: &Rc<Branch>, row: &[Value]) {
    keep(storage, branch.content, 0, row);
    if backend::in_subtransaction() {
        let (subtransaction, row) = (backend::subtransaction(), KeptRow::new(*storage.table, row));
        let (branch, relation, layout) =
            (branch.clone(), storage.table.oid(), storage.layout.clone());
        PROVISIONAL.borrow_mut().push(Provisional {
            subtransaction,
            branch,
            relation,
            layout,
            row,
        });
    }
}

/// Has the merge expect this row on main, or with the flag `ABSENT` no row of this key.
pub fn keep(storage: &Storage, content: Content, flags: i32, row: &[Value]) {
    touched::note(content, storage.table.oid(), Touch::Read);
    storage.insert(Store::Reads, Tag::new(content, flags), row);
}

pub fn abort_from(first: Subtransaction) {
    recorded::finish(false);
    let mut provisional = PROVISIONAL.borrow_mut();
    let kept =
        provisional.iter().rposition(|read| read.subtransaction < first).map_or(0, |last| last + 1);
    UNDONE.borrow_mut().extend(provisional.drain(kept..));
}

/// Leaves out those whose branch or table the rollback changed too.
pub fn record_undone_reads() {
    let undone = UNDONE.take();
    for reads in
        undone.chunk_by(|a, b| Rc::ptr_eq(&a.layout, &b.layout) && Rc::ptr_eq(&a.branch, &b.branch))
    {
        let Provisional { branch, relation, layout, .. } = &reads[0];
        let is_open = Branch::named(&branch.name)
            .is_some_and(|now| now.content == branch.content && now.status == Status::Open);
        let Some(storage) = Storage::find(*relation, Lock::Read)
            .filter(|storage| is_open && storage.layout.has_shape_of(layout))
        else {
            continue;
        };
        tuple::with_active_snapshot(|| {
            reads.iter().for_each(|read| keep_read(&storage, branch, &read.row))
        });
    }
}

pub fn reset(committed: bool) {
    recorded::finish(committed);
    PROVISIONAL.take();
    UNDONE.take();
}
