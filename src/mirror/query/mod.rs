//! Graph queries from a backend, on the graph as it is or as it would be with a branch's changes.

mod access;
mod guard;

pub use access::{Access, Tokens, contained};

use super::decode::{self, Encoder};
use super::fault::{Cause, Fault, Op, Reason, Result};
use super::model::Model;
use super::plan::{Batch, Change, Planner, Scope};
use super::sink::drafts;
use super::{catalog, status};
use crate::arcadedb::{Body, Client, Language, Rights};
use crate::pg::{self, Code, Error, RowChange};
use access::Line;
use serde_json::value::RawValue;

/// Calls its argument with each row that a branch has changed.
pub type Changes<'a> = &'a dyn Fn(&mut dyn FnMut(RowChange));

/// Returns one JSON object for each row. With `changes`, those are applied in a session that is never committed.
pub fn run(query: &str, parameters: &str, changes: Option<Changes>) -> Vec<Box<RawValue>> {
    if !parameters.starts_with('{') {
        Error::new(Code::BAD_ARGUMENT, "bad_argument: params is not a JSON object")
            .hint("Pass '{\"name\": value}'.")
            .raise();
    }
    if query.trim().is_empty() {
        Error::new(Code::BAD_ARGUMENT, "bad_argument: the query is empty")
            .hint("Pass a Cypher query.")
            .raise();
    }
    if guard::may_load(query) {
        Error::new(Code::DENIED, "denied: a graph query cannot read files or URLs")
            .hint("Load the data into Postgres, or pass it in params.")
            .raise();
    }
    // ArcadeDB knows the keyword only with a space after it.
    let explain = guard::explained(query).map(|rest| format!("EXPLAIN {rest}"));
    let statement = explain.as_deref().unwrap_or(query);
    let body = Body::with_parameters(Language::Cypher, statement, parameters.as_bytes());
    let (access, is_explain) = (Access::after_commits(), explain.is_some());
    let changes = changes.filter(|_| !is_explain);
    let outcome =
        access.with_line(if changes.is_some() { Rights::Write } else { Rights::Read }, |line| {
            changes.map_or(Ok(()), |changes| contained(|| draft(line, changes)))?;
            line.call(move |connection| {
                let rows = if is_explain {
                    plan(&connection.client, &body)
                } else {
                    connection.query(&body)
                };
                connection.roll_back();
                Ok(rows)
            })
        });
    outcome
        .unwrap_or_else(|fault| status::raise(fault))
        .unwrap_or_else(|fault| raise_for_query(fault))
}

fn plan(client: &Client, body: &Body) -> Result<Vec<Box<RawValue>>> {
    let row = serde_json::json!({"plan": client.plan(body)?});
    Ok(vec![serde_json::value::to_raw_value(&row).expect("a string as JSON")])
}

fn draft(line: &Line, changes: Changes) -> Result<()> {
    let model = Model::derive(&catalog::latest());
    let (mut encoder, mut planner) =
        (Encoder::new(&model), Planner::new(&model, Scope::uniform(&model, true)));
    // Main may have changed the same rows since.
    planner.wary = true;
    let send = |batch: Batch| {
        let bodies = drafts(&planner.clauses(&batch));
        if bodies.is_empty() {
            Ok(())
        } else {
            line.call(move |connection| connection.draft(&bodies))
        }
    };
    let (mut batch, mut outcome) = (Batch::default(), Ok(()));
    changes(&mut |change| {
        pg::check_for_interrupts();
        let Some(index) = encoder.table_of(change.relation.to_u32()).filter(|_| outcome.is_ok())
        else {
            return;
        };
        let table = &model.tables[index];
        outcome = decode::with_tuples(&change, |before, after| {
            let (op, change) = match (before, after) {
                // Keys that Postgres takes for equal, such as two spellings of a citext, are two keys in the graph.
                (Some(before), Some(after)) => {
                    let old = encoder.identity(before).cloned();
                    (
                        Op::Update,
                        old.and_then(|old| {
                            Ok(Change::Update { old: Some(old), new: encoder.row(after)?.clone() })
                        }),
                    )
                }
                (None, Some(after)) => {
                    (Op::Insert, encoder.row(after).cloned().map(Change::Insert))
                }
                (Some(before), None) => {
                    (Op::Delete, encoder.identity(before).cloned().map(Change::Delete))
                }
                (None, None) => return Ok(()),
            };
            batch.add(
                index,
                table.identity(),
                change.map_err(|refused| Fault::from(refused).on(table.relation).during(op))?,
            );
            batch.keep();
            if batch.is_full() { send(batch.take()) } else { Ok(()) }
        });
    });
    outcome.and_then(|()| send(batch))
}

fn raise_for_query(fault: Fault) -> ! {
    let refusal = if let Some(Cause::Arcadedb(refusal)) = fault.cause {
        refusal
    } else {
        status::raise(fault)
    };
    let (code, message, hint) = match fault.reason {
        Reason::TransactionTooLarge => (
            Code::LIMIT,
            "too_large: the result is past what ArcadeDB returns at once",
            "The limit is 1,000,000 rows or 1 GB. Aggregate, or page with SKIP and LIMIT.",
        ),
        _ if refusal.status == 403 || &refusal.exception == "QueryNotIdempotentException" => (
            Code::DENIED,
            "denied: a graph query can only read",
            "Change the tables; the graph follows.",
        ),
        Reason::SinkFailed => (
            Code::BAD_ARGUMENT,
            "bad_query: ArcadeDB could not run the query",
            "Its own message is withheld, as it can quote values. Run the query in ArcadeDB's Studio to read it.",
        ),
        _ => status::raise(fault),
    };
    Error::new(code, message).detail(refusal.to_string()).hint(hint).raise()
}
