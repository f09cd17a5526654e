//! The mirror's state, for people: the two views, and a fault as an error.

use super::board::{self, Phase};
use super::decode::slot;
use super::fault::{Fault, Policy, Reason};
use super::model::{Flaw, Model};
use super::progress::{self, Stage};
use super::{catalog, control};
use crate::pg::value::Timestamp;
use crate::pg::{Code, Error, Oid, backend, spi, wal, worker};
use serde_json::{Value, json};

const SLOT_DROPPED: &str =
    " The slot has been dropped, so the mirror will then copy everything afresh.";

/// Call in a transaction.
pub fn relation_name(relation: u32) -> String {
    crate::pg::catalog::display_name(relation.into())
}

/// Call in a transaction.
pub fn explain(fault: &Fault) -> Error {
    let (code, what) = match fault.policy() {
        Policy::Halt | Policy::Suspend => {
            (Code::MIRROR_HALTED, "mirror_halted: the mirror has halted")
        }
        Policy::Misconfigured => (Code::PREREQUISITE, "not_configured: the mirror cannot start"),
        Policy::Retry | Policy::Restart => {
            (Code::WARNING, "mirror_retrying: the mirror is held up")
        }
    };
    Error::new(code, format!("{what} with {}", fault.reason))
        .detail(detail(fault))
        .hint(fault.reason.hint())
}

pub fn detail(fault: &Fault) -> String {
    let (lsn, cause) =
        (fault.lsn.map(|lsn| lsn.to_string()), fault.cause.map(|cause| cause.to_string()));
    let relation = fault.relation.map(relation_name);
    json!({"reason": fault.reason, "relation": relation, "op": fault.op, "lsn": lsn, "cause": cause}).to_string()
}

/// The row of `ramal.mirror_status`.
pub fn summary() -> Value {
    let (database, control) = (worker::database(), control::read());
    let post = board::find(database);
    let details = post.map(|post| post.details()).unwrap_or_default();
    let has_work = control::has_mappings() || control.lineage.is_some();
    // The table knows of a halt, and of its end, before the worker does.
    let fault = control
        .halt
        .or(details.fault.filter(|fault| fault.policy() != Policy::Halt))
        .filter(|_| has_work);
    let state = match fault.map(|fault| fault.policy()) {
        _ if !has_work || backend::in_recovery() => "idle",
        Some(Policy::Halt | Policy::Suspend) => "halted",
        Some(_) => "retrying",
        None if details.fault.is_some() => "retrying",
        None if details.phase == Phase::Streaming
            && details.pid != 0
            && !control.resync
            && is_all_copied() =>
        {
            "streaming"
        }
        None => "copying",
    };
    let now = if state == "idle" { None } else { Some(wal::flushed()) };
    let behind_since = post.and_then(|post| post.behind_since());
    let lag_bytes = now
        .zip(details.applied)
        .map(|(now, applied)| behind_since.map_or(0, |_| now.bytes_since(applied)));
    let lag = now.map(|_| behind_since.map_or(0, |since| Timestamp::now().0 - since.0).max(0));
    let dropped =
        if control.released_at.or(details.released_at).is_some() { SLOT_DROPPED } else { "" };
    let waiting = details.is_awaiting_snapshot.then(|| {
        "A copy waits for older write transactions: see pg_stat_activity and pg_prepared_xacts."
            .into()
    });
    let slot = slot::state(database);
    json!({
        "state": state,
        "applied_lsn": now.and(details.applied).map(|lsn| lsn.to_string()),
        "lag_bytes": lag_bytes,
        "lag": lag.map(|microseconds| format!("{microseconds} microseconds")),
        "retained_wal": now.zip(slot.filter(|slot| slot.is_valid)).map_or(0, |(now, slot)| now.bytes_since(slot.restart)),
        "transactions_applied": details.transactions_applied,
        "transactions_skipped": details.transactions_skipped,
        "rows_applied": details.rows_applied,
        "reason": fault.map(|fault| fault.reason),
        "relation": fault.and_then(|fault| fault.relation).map(|relation| relation.to_string()),
        "op": fault.and_then(|fault| fault.op),
        "hint": fault.map(|fault| format!("{}{dropped}", fault.reason.hint())).or(waiting),
        "cause": fault.and_then(|fault| fault.cause).map(|cause| cause.to_string()),
        "slot_name": slot.map(|_| slot::name(database)),
        "pid": Some(details.pid).filter(|&pid| pid != 0),
    })
}

fn is_all_copied() -> bool {
    let copied = progress::read();
    let mappings = spi::catalog(
        "SELECT relation::oid, generation FROM ramal.mirror_mappings m WHERE NOT EXISTS (
             SELECT FROM pg_partition_ancestors(m.relation) a JOIN ramal.mirror_mappings o ON o.relation = a.relid
             WHERE o.relation <> m.relation)",
    );
    mappings.rows(|row| (row.get::<Oid>(0), row.get::<i64>(1))).iter().all(
        |(relation, generation)| {
            copied.get(&relation.to_u32()).is_some_and(|entry| {
                entry.stage == Stage::Streaming && entry.version.1 == *generation
            })
        },
    )
}

/// What `ramal.mirror_tables` adds to each mapping.
pub fn tables() -> Vec<Value> {
    let (model, copied) = (Model::derive(&catalog::latest()), progress::read());
    let mirrored = model.tables.iter().enumerate().map(|(index, table)| {
        let entry = copied.get(&table.relation).filter(|entry| entry.version == progress::version_of(table));
        let edges = model.links.iter().filter(|link| link.child == index);
        json!({
            "relation": table.relation,
            "label": table.label,
            "kind": table.kind(),
            "edges": edges.map(|link| (link.constraint.clone(), link.label.clone())).collect::<Value>(),
            "state": entry.map_or(Stage::Pending, |entry| entry.stage).to_string(),
            "rows_copied": entry.and_then(|entry| entry.rows_copied),
            "note": (!table.identifiable).then(|| note(&Flaw::UnusableIdentity)).or(table.note().map(String::from)),
        })
    });
    let flawed = model.flawed.iter().map(
        |(relation, flaw)| json!({"relation": relation, "state": "unusable", "note": note(flaw)}),
    );
    mirrored.chain(flawed).collect()
}

pub fn note(flaw: &Flaw) -> String {
    format!("{flaw}. {}", flaw.hint())
}

/// For a fault of the caller's own request, not of the worker.
pub fn raise(fault: Fault) -> ! {
    let (code, hint) = match fault.reason {
        Reason::SinkFailed => (Code::SINK_FAILED, "Look the request up in ArcadeDB's log."),
        reason if matches!(fault.policy(), Policy::Retry | Policy::Restart) => (
            Code::SINK_UNAVAILABLE,
            if reason == Reason::Interrupted {
                "Try again."
            } else {
                "Check ArcadeDB, and try again."
            },
        ),
        reason => (Code::PREREQUISITE, reason.hint()),
    };
    Error::new(code, format!("{}: the graph could not be read", fault.reason))
        .detail(detail(&fault))
        .hint(hint)
        .raise()
}
