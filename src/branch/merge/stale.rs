//! Telling the caller of stale rows, as far as the caller may see them.

use super::check::{Check, Purpose, Reason, StaleRow};
use crate::branch::record::{Branch, Status};
use crate::branch::report::reading;
use crate::branch::viewer::Viewer;
use crate::branch::{log, overlay};
use crate::pg::memory::Scratch;
use crate::pg::value::{Jsonb, ToSql, Value};
use crate::pg::{Code, Error, Oid, catalog, check_for_interrupts};

const ROWS_IN_ERROR: usize = 100;

struct Shown {
    relation: Oid,
    /// `None` for a row that the caller could not select.
    key: Option<String>,
    reason: &'static str,
    touched: &'static str,
    columns: Vec<String>,
}

fn show<'a>(rows: impl IntoIterator<Item = &'a StaleRow>, mut visit: impl FnMut(Shown)) {
    overlay::looking_at_main(|| {
        let (viewer, scratch) = (Viewer::new(), Scratch::new());
        for row in rows {
            check_for_interrupts();
            let lens = viewer.lens(**row.table);
            scratch.fresh(|| {
                let is_shown = lens.shows(&row.row);
                let columns = lens
                    .columns
                    .iter()
                    .filter(|column| is_shown && row.main_changed.contains(&column.position));
                visit(Shown {
                    relation: lens.relation,
                    key: is_shown.then(|| lens.key(&row.row)).flatten(),
                    reason: ["changed", "deleted", "taken", "cascade"][row.reason as usize],
                    touched: if row.shadow.is_some() || row.reason == Reason::Cascade {
                        "written"
                    } else {
                        "read"
                    },
                    columns: columns.map(|column| column.name.clone()).collect(),
                });
            });
        }
    });
}

pub fn json<'a>(rows: impl IntoIterator<Item = &'a StaleRow>, limit: usize) -> String {
    let mut objects = Vec::new();
    show(rows.into_iter().take(limit), |Shown { relation, key, reason, touched, columns }| {
        let (relation, key, columns) = (
            crate::pg::json::string(&catalog::display_name(relation)),
            key.as_deref().unwrap_or("null"),
            serde_json::Value::from(columns),
        );
        let why = format!(r#""reason":"{reason}","touched":"{touched}","columns":{columns}"#);
        objects.push(format!(r#"{{"relation":{relation},"key":{key},{why}}}"#));
    });
    format!("[{}]", objects.join(","))
}

pub fn list(branch: &Branch, emit: &mut dyn FnMut(&[Value])) {
    reading(branch, |branch, _, _| {
        branch.require(&[Status::Open, Status::Proposed]);
        let check = Check::new(branch, Purpose::Report);
        show(&check.run(&log::shapes(branch.content), |_, _| ()), |row| {
            emit(&[
                row.relation.to_sql(),
                row.key.map(Jsonb).to_sql(),
                row.reason.to_sql(),
                row.touched.to_sql(),
                row.columns.to_sql(),
            ]);
        });
    });
}

fn error(branch: &Branch, rows: &[&StaleRow], what: &str) -> Error {
    let count = rows.len();
    let subject = if count == 1 { "1 row".to_owned() } else { format!("{count} rows") };
    Error::new(Code::STALE, format!("stale: {subject} of branch \"{}\" {what}", branch.name))
        .private_detail(
            format!(r#"{{"count":{count},"rows":{}}}"#, json(rows.iter().copied(), ROWS_IN_ERROR)),
            "The rows' keys went to the client.",
        )
}

pub fn refuse(branch: &Branch, rows: &[&StaleRow]) -> ! {
    let hint = "Nothing was written. ramal_stale lists the rows; \
                ramal_rebase or on_stale => 'merge' combines both sides' changes.";
    error(branch, rows, "moved on main").hint(hint).raise()
}

pub fn refuse_conflicts(branch: &Branch, rows: &[StaleRow]) {
    let conflicts: Vec<&StaleRow> = rows.iter().filter(|row| row.conflicts).collect();
    if conflicts.is_empty() {
        return;
    }
    let mut columns = std::collections::BTreeSet::new();
    show(conflicts.iter().copied().take(ROWS_IN_ERROR), |row| columns.extend(row.columns));
    let naming = if columns.is_empty() {
        String::new()
    } else {
        format!(", in {}", Vec::from_iter(columns).join(", "))
    };
    let hint = "Nothing was changed. \
                ramal_rebase(branch, prefer => 'main') drops the branch's side, except of a cascade; \
                prefer => 'branch' keeps it, unless its row is gone or taken.";
    let what = format!("cannot be combined with main's changes{naming}");
    error(branch, &conflicts, &what).hint(hint).raise()
}
