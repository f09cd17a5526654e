//! Saying which entry a replay failed at.

use crate::branch::log::{Entry, Log};
use crate::branch::record::Content;
use crate::branch::report::for_each_write;
use crate::pg::error::Caught;
use crate::pg::tuple::View;
use crate::pg::{Code, Error, Oid, catalog, identity};
use serde_json::{Value, json};

/// The entries whose row, end-of-statement checks or deferred checks were running.
#[derive(Clone, Copy)]
pub struct Suspects {
    pub txn: i64,
    pub first_seq: i32,
    pub last_seq: i32,
    pub role: Oid,
}

struct Blamed {
    index: i64,
    last_index: i64,
    op: &'static str,
    table: String,
    action: String,
}

pub fn report(content: Content, suspects: Option<Suspects>, error: Caught) -> ! {
    if error.is_passing() {
        error.rethrow();
    }
    let blamed = suspects.and_then(|suspects| blame(content, suspects, error.detail().as_deref()));
    let subject = match &blamed {
        None => "a statement".to_owned(),
        Some(Blamed { index, last_index, .. }) if index != last_index => {
            format!("one of entries {index} to {last_index}")
        }
        Some(Blamed { index, op, table, .. }) => format!("entry {index} ({op} on {table})"),
    };
    let mut detail = detail(&error.sqlstate, &error.message);
    if let Some(Blamed { index, last_index, op, table, action }) = blamed {
        [detail["index"], detail["last_index"]] = [index, last_index].map(Value::from);
        [detail["type"], detail["resource"], detail["action"]] =
            [op.to_owned(), table, action].map(Value::from);
    }
    // Postgres's own detail shows what the entry's role may see.
    if suspects.is_some_and(|suspects| {
        identity::has_privileges_of(identity::current_user(), suspects.role)
    }) {
        detail["error"]["detail"] = error.detail().into();
    }
    let hint = "Nothing was written. ramal_log shows the entries; \
                remove the cause on main and try again, or discard the branch.";
    Error::new(Code::MERGE_FAILED, format!("merge_failed: {subject} failed: {}", error.message))
        .private_detail(detail.to_string(), format!("SQLSTATE {}.", error.sqlstate))
        .hint(hint)
        .raise()
}

pub fn detail(sqlstate: &str, message: &str) -> Value {
    let error = json!({"sqlstate": sqlstate, "message": message});
    json!({"index": null, "type": null, "resource": null, "action": null, "error": error})
}

fn blame(content: Content, suspects: Suspects, detail: Option<&str>) -> Option<Blamed> {
    let (mut range, mut named) = (None::<Blamed>, None);
    for_each_write(&Log::open(content, View::now()), |index, statement, entry| {
        if statement.nested
            || statement.txn != suspects.txn
            || !(suspects.first_seq..=suspects.last_seq).contains(&entry.seq)
        {
            return;
        }
        let blamed = || {
            let (part, table) = (
                statement.part(entry.step).1,
                catalog::with_ancestors(entry.storage.table.oid())[0],
            );
            Blamed {
                index,
                last_index: index,
                op: part.op.name(),
                table: catalog::display_name(table),
                action: part.action.clone(),
            }
        };
        range.get_or_insert_with(blamed).last_index = index;
        if named.is_none() && detail.is_some_and(|detail| names(detail, entry)) {
            named = Some(blamed());
        }
    });
    named.or(range)
}

/// Whether a constraint's detail, `Key (a, b)=(1, 2) …`, is about this entry's row.
fn names(detail: &str, entry: &Entry) -> bool {
    let Some((columns, values)) = detail.split_once('(').and_then(|(_, key)| key.split_once(")=("))
    else {
        return false;
    };
    [entry.written(), entry.old()].into_iter().any(|row| {
        let text = |name| {
            entry
                .storage
                .column_named(name)
                .and_then(|column| Some(column.text(row[column.position]?)))
        };
        columns
            .split(", ")
            .map(text)
            .collect::<Option<Vec<_>>>()
            .is_some_and(|own| values.starts_with(&format!("{})", own.join(", "))))
    })
}
