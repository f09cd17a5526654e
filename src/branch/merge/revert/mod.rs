//! Making a branch that undoes a merge.
//!
//! First the merge's own writes are undone, which fires their triggers and cascades again. Then what those had
//! deleted or changed is put back, as far as they have not done so themselves. Rows that triggers added, such as an
//! audit trail's, stay. Each row is expected on main as the merge left it, so a later change makes the revert stale.

mod rows;

use super::check::is_written;
use super::failure;
use super::finder::Finder;
use super::statement::{Planned, Running, row_is_missing};
use crate::branch::diff::Diff;
use crate::branch::errors::outrun;
use crate::branch::log::{self, Op, transaction};
use crate::branch::overlay::steering::Replaying;
use crate::branch::record::{Branch, Content, Status, set_problem};
use crate::branch::session::Side;
use crate::branch::storage::{ABSENT, NESTED};
use crate::branch::{fingerprint, overlay, touched};
use crate::pg::column::Column;
use crate::pg::feed::{Subject, Write};
use crate::pg::memory::Scratch;
use crate::pg::relation::{Lock, Open};
use crate::pg::tuple::{Row, Snapshot, View};
use crate::pg::value::Jsonb;
use crate::pg::{
    Code, Error, Oid, catalog, check_for_interrupts, constraints, identity, settings, spi,
    subtransaction,
};
use rows::{Landed, landed_rows, root};
use rustc_hash::FxHashMap;
use std::rc::Rc;

pub fn revert(merged: &Branch, name: Option<String>) -> Rc<Branch> {
    merged.require(&[Status::Merged]);
    if merged
        .changed_by
        .get()
        .is_some_and(|merge| Snapshot::next_statement().view().predates(merge))
    {
        outrun("the merge came after this transaction's snapshot").raise();
    }
    overlay::settle();
    let metadata = Jsonb(serde_json::json!({"reverts": merged.name}).to_string());
    let revert = Branch::create(name, metadata, merged.track_reads, None);
    let (snapshot, role) = (Snapshot::latest(), undoing_role(merged));
    let problem = overlay::on_side(Side::Branch(revert.building(revert.content)), || {
        let _replaying = Replaying::begin();
        let undone = subtransaction(|| {
            identity::as_role(role, || settings::scoped(|| build(merged, &revert, snapshot.view())))
        });
        undone.unwrap_or_else(|error| {
            if error.is_passing() || error.sqlstate == Code::UNSUPPORTED.0 {
                error.rethrow();
            }
            Error::new(
                Code::MERGE_FAILED,
                format!(
                    "merge_failed: the merge of \"{}\" cannot be undone: {}",
                    merged.name, error.message
                ),
            )
            .detail(failure::detail(&error.sqlstate, &error.message).to_string())
            .hint("No branch was made. ramal_diff shows what landed, to undo by hand.")
            .raise()
        })
    });
    problem.iter().for_each(|problem| set_problem(&[revert.content.0], problem));
    revert
}

/// The caller, unless undoing would run code that the branch's owner controls with a reviewer's rights.
fn undoing_role(merged: &Branch) -> Oid {
    let sql = "SELECT EXISTS (SELECT FROM pg_class WHERE oid = ANY ($2) AND pg_has_role($1, relowner, 'MEMBER'))
                   OR EXISTS (SELECT FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
                              WHERE tgrelid = ANY ($2) AND pg_has_role($1, proowner, 'MEMBER'))";
    let tables: Vec<Oid> = touched::written(merged.changes())
        .into_iter()
        .flat_map(catalog::with_all_ancestors)
        .collect();
    let is_less_trusted =
        merged.owner != identity::current_user() && !identity::is_superuser(merged.owner);
    if is_less_trusted && spi::catalog(sql).bind(merged.owner).bind(tables).value() {
        merged.owner
    } else {
        identity::current_user()
    }
}

/// Returns why the revert cannot be merged, if so.
fn build(merged: &Branch, revert: &Branch, view: View) -> Option<String> {
    let mut rows = landed_rows(merged, view);
    expect_on_main(&mut rows, revert.content);
    let mut direct: Vec<&Landed> =
        rows.iter().filter(|row| !row.nested && !row.abandoned).collect();
    // Each kind may need a unique value that the one before it frees.
    direct.sort_by_key(|row| (row.before.is_some(), row.after.is_none()));
    undo(&direct);
    let shapes = log::shapes(merged.content);
    let was_assigned = |row: &Landed, column: &Column| {
        shapes.iter().any(|shape| {
            shape.relations.contains(&row.storage.table.oid())
                && shape.assigned.contains(&column.name)
        })
    };
    // A time stamp moves on, and so may what only BEFORE triggers ever set, such as a version number.
    let counts = |row: &Landed, column: &Column| {
        !column.is_timestamp() && (row.after.is_none() || was_assigned(row, column))
    };
    let differs = |row: &Landed, column: &Column| row.nested || counts(row, column);
    undo(&Vec::from_iter(
        unrestored(&rows, differs)
            .into_iter()
            .filter(|(_, column)| column.is_none())
            .map(|(row, _)| row),
    ));
    undo(&Vec::from_iter(unrestored(&rows, differs).into_iter().map(|(row, _)| row)));
    constraints::end_stretch();
    transaction::commit_as(revert.content, identity::current_user());
    expect_side_effects(merged, revert, &rows, view);
    unrestored(&rows, counts).first().map(|(row, column)| {
        let what = column.as_ref().map_or("a row".to_owned(), |column| format!("column {column}"));
        format!("a trigger does not let {what} of {} be restored", row.storage.table.name())
    })
}

/// Makes the revert stale where its triggers and cascades did less, or more, than undo those of the merge.
fn expect_side_effects(merged: &Branch, revert: &Branch, rows: &[Landed], view: View) {
    for row in rows.iter().filter(|row| row.is_left_to_triggers) {
        if !is_written(&row.storage, revert.content, View::now(), row.subject(), |_| true) {
            fingerprint::keep(&row.storage, revert.content, 0, row.subject());
        }
    }
    Diff::of(revert, View::now()).for_each(|change| {
        let (storage, Some(before)) = (change.storage, change.before) else { return };
        if storage.shadow_of(merged.changes(), view, before).is_none() {
            fingerprint::keep(storage, revert.content, ABSENT | NESTED, before);
        }
    });
}

/// Fingerprints each row as the merge left it, in the columns that it changed.
fn expect_on_main(rows: &mut [Landed], revert: Content) {
    let snapshot = Snapshot::next_statement();
    let (mut finder, scratch) = (Finder::new(snapshot.view()), Scratch::new());
    for row in rows {
        check_for_interrupts();
        let storage = row.storage.clone();
        let current = finder.find(&storage, row.subject()).map(|(_, current)| current);
        let (flags, expected): (i32, Row) = match (&row.before, &row.after, &current) {
            (Some(_), Some(after), Some(current)) => {
                let mut expected = current.clone();
                row.changed
                    .iter()
                    .for_each(|column| expected[column.position] = after[column.position]);
                (0, expected)
            }
            (_, Some(after), _) => (0, after.to_vec()),
            (before, None, _) => {
                (ABSENT, storage.only_key(before.as_ref().expect("a row on one side")))
            }
        };
        let has_moved = current.as_ref().map_or(flags != ABSENT, |current| {
            flags == ABSENT || storage.differences(current, &expected).next().is_some()
        });
        // A total that triggers keep moves all the time, and undoing the write will have them adjust it.
        let is_left_to_triggers = row.nested && has_moved && current.is_some() && flags != ABSENT;
        row.abandoned = is_left_to_triggers || current.is_some() == (flags == ABSENT);
        row.is_left_to_triggers = is_left_to_triggers;
        if !is_left_to_triggers {
            scratch.fresh(|| fingerprint::keep(&storage, revert, flags, &expected));
        }
    }
}

/// The rows that are not as they were before the merge, each with a column that shows it, if the row is there.
fn unrestored<'a>(
    rows: &'a [Landed],
    counts: impl Fn(&Landed, &Column) -> bool,
) -> Vec<(&'a Landed, Option<String>)> {
    let snapshot = Snapshot::next_statement();
    let (mut finder, scratch) = (Finder::new(snapshot.view()), Scratch::new());
    let judge = |row: &'a Landed| {
        check_for_interrupts();
        let before = row.before.as_ref()?;
        let Some((_, current)) = finder.find(&row.storage, before) else {
            return row.after.is_none().then_some((row, None));
        };
        let has_landed = |column: &Column| {
            row.after.is_none()
                || row.changed.iter().any(|changed| changed.position == column.position)
        };
        scratch.fresh(|| {
            row.storage
                .differences(before, &current)
                .find(|column| has_landed(column) && counts(row, column))
                .map(|column| (row, Some(column.name.clone())))
        })
    };
    rows.iter().filter(|row| !row.abandoned).filter_map(judge).collect()
}

/// As one statement, so that foreign keys are checked once all the rows are back.
fn undo(rows: &[&Landed]) {
    if rows.is_empty() {
        return;
    }
    let (snapshot, scratch) = (Snapshot::next_statement(), Scratch::new());
    let mut finder = Finder::new(snapshot.view());
    let (mut kinds, mut roots) = (Vec::<(Op, Oid, Vec<String>)>::new(), FxHashMap::default());
    let mut kind_of = |row: &Landed| {
        let is_there = row.find(&mut finder).is_some();
        let op = if !is_there {
            Op::Insert
        } else if row.before.is_some() {
            Op::Update
        } else {
            Op::Delete
        };
        let columns = if row.after.is_none() { row.storage.columns() } else { &row.changed };
        let names = columns
            .iter()
            .filter(|column| !column.generated)
            .map(|column| column.name.clone())
            .collect();
        let kind = (
            op,
            *roots.entry(row.storage.table.oid()).or_insert_with(|| root(&row.storage)),
            names,
        );
        kinds.iter().position(|known| *known == kind).unwrap_or_else(|| {
            kinds.push(kind);
            kinds.len() - 1
        })
    };
    let writes_of_rows: Vec<usize> = rows.iter().map(|row| kind_of(row)).collect();
    let targets: Vec<Open> = kinds
        .iter()
        .map(|&(_, root, _)| Open::new(root, Lock::Write).expect("the root of a locked table"))
        .collect();
    let write = |((op, _, names), target): (&(Op, Oid, Vec<String>), &Open)| {
        let columns: Vec<Column> =
            target.columns().into_iter().filter(|column| names.contains(&column.name)).collect();
        Write {
            op: *op,
            target: **target,
            named: columns.iter().map(|column| column.position).collect(),
            columns,
            checked_as: None,
            selects: true,
        }
    };
    let writes: Vec<Write> = kinds.iter().zip(&targets).map(write).collect();
    let mut running = Running::start(Rc::new(Planned::new(&writes)));
    for (row, write) in rows.iter().zip(writes_of_rows) {
        check_for_interrupts();
        scratch.fresh(|| {
            let subject = match writes[write].op {
                Op::Insert => Subject::None,
                _ => Subject::At(
                    row.storage.table.oid(),
                    row.find(&mut running.finder)
                        .unwrap_or_else(|| row_is_missing("a row has just been deleted")),
                ),
            };
            running.feed(
                write,
                &row.storage,
                row.before.as_deref().unwrap_or(row.subject()),
                subject,
            );
        });
    }
    running.finish();
}
