//! A branch's diff and log as the rows that `ramal_diff` and `ramal_log` return.

use super::diff::Diff;
use super::log::{Entry, Log, Op, Outcome, Statement};
use super::record::Branch;
use super::viewer::Viewer;
use super::{claim, overlay};
use crate::pg::tuple::{Snapshot, View};
use crate::pg::value::{Jsonb, ToSql, Value};

/// Reads a branch as it is now, with no claim made meanwhile.
pub fn reading<T>(branch: &Branch, read: impl FnOnce(&Branch, View, &Viewer) -> T) -> T {
    claim::while_shared(branch, |branch| {
        crate::pg::backend::next_command();
        overlay::looking_at_main(|| read(branch, Snapshot::latest().view(), &Viewer::new()))
    })
}

pub fn diff(branch: &Branch, emit: &mut dyn FnMut(&[Value])) {
    reading(branch, |branch, view, viewer| {
        Diff::of(branch, view).for_each(|change| {
            let Some((lens, shown)) = viewer.change(&change) else { return };
            let [before, after] =
                [shown.before, shown.after].map(|row| row.map(|row| Jsonb(lens.row(row))).to_sql());
            emit(&[
                lens.relation.to_sql(),
                lens.key(shown.row()).map(Jsonb).to_sql(),
                change.kind().to_sql(),
                before,
                after,
            ]);
        });
    });
}

/// Visits the entries that count as writes, with their index.
pub fn for_each_write(log: &Log, mut visit: impl FnMut(i64, &Statement, &Entry)) {
    let mut index = 0;
    log.for_each_entry(|statement, entry| {
        if entry.outcome != Outcome::Conflicted {
            index += 1;
            visit(index, statement, entry);
        }
    });
}

pub fn log(branch: &Branch, emit: &mut dyn FnMut(&[Value])) {
    reading(branch, |branch, view, viewer| {
        for_each_write(&Log::open(branch.content, view), |index, statement, entry| {
            let (part, lens) = (statement.part(entry.step).1, viewer.lens(*entry.storage.table));
            if !lens.shows(entry.written()) || part.op == Op::Update && !lens.shows(entry.old()) {
                return;
            }
            let given = lens.columns.iter().filter(|column| part.gives(column));
            let input = (part.op != Op::Delete).then(|| Jsonb(lens.object(given, &entry.input)));
            emit(&[
                index.to_sql(),
                part.op.name().to_sql(),
                lens.relation.to_sql(),
                part.action.to_sql(),
                lens.key(entry.keyed(part.op)).map(Jsonb).to_sql(),
                input.to_sql(),
                statement.actor.to_sql(),
                statement.nested.to_sql(),
                statement.at.to_sql(),
            ]);
        });
    });
}
