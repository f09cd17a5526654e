//! Copying a branch.

use super::log::{Log, transaction};
use super::record::{Branch, Content, Status, set_problem};
use super::storage::{self, Storage, Store};
use super::{claim, overlay, schema, touched};
use crate::pg::heap::Heap;
use crate::pg::indexing::Inserter;
use crate::pg::memory::Scratch;
use crate::pg::relation::Lock;
use crate::pg::tuple::{Slot, Snapshot, View};
use crate::pg::value::{ToSql, Value};
use crate::pg::{backend, check_for_interrupts, identity};
use std::rc::Rc;

pub fn fork(source: &Branch, name: Option<String>) -> Rc<Branch> {
    // Its deferred triggers have yet to write, and its checks to pass.
    if overlay::is_active_in(source) {
        overlay::settle();
    }
    claim::while_shared(source, |source| {
        source.require(&[Status::Open, Status::Proposed]);
        let fork = Branch::create(name, source.metadata(), source.track_reads, Some(&source.name));
        backend::next_command();
        let snapshot = Snapshot::latest();
        let copy = Copy { from: source.content, to: fork.content, view: snapshot.view() };
        let storages = touched::all(source.content)
            .into_iter()
            .filter_map(|(relation, _)| Storage::find(relation, Lock::Read));
        storages.for_each(|storage| copy.storage(&storage));
        let schema = schema::get();
        [schema.statement, schema.commit, schema.settings, schema.branch_table]
            .iter()
            .for_each(|table| copy.heap(&table.write()));
        if let Some(running) = transaction::running(source.content)
            .and(Log::open(source.content, copy.view).transactions().pop())
        {
            transaction::commit_copy(fork.content, running.id, running.actor);
        }
        source.problem.iter().for_each(|problem| set_problem(&[fork.content.0], problem));
        fork
    })
}

/// Every table that holds a branch's data has the content number first.
struct Copy {
    from: Content,
    to: Content,
    view: View,
}

impl Copy {
    fn storage(&self, storage: &Storage) {
        let twin = storage.twin_for_writing();
        [Store::Shadows, Store::Reads, Store::Log]
            .into_iter()
            .for_each(|store| self.heap(storage.heap(store)));
        overlay::looking_at_main(|| {
            identity::sandboxed(storage.table.owner(), || {
                let inserter = Inserter::new(*twin.table);
                self.rows(twin, |row| !storage::is_anchor(row), |row| inserter.insert(row));
            })
        });
    }

    fn heap(&self, heap: &Heap) {
        self.rows(heap, |_| true, |row| _ = heap.insert(row));
    }

    fn rows(&self, heap: &Heap, wanted: impl Fn(Slot) -> bool, insert: impl Fn(&[Value])) {
        let (mut rows, scratch) = (heap.matching(self.view, &[self.from.to_sql()]), Scratch::new());
        while let Some(stored) = rows.forward() {
            check_for_interrupts();
            if wanted(stored) {
                let mut row = stored.row();
                row[0] = self.to.to_sql();
                scratch.fresh(|| insert(&row));
            }
        }
    }
}
