//! Merging a branch: claim, check, replay, in the caller's transaction.
//!
//! The check locks the rows that it passes, and the status changes along with the writes. So nothing slips in
//! between, and after a crash the branch is either open with nothing written or merged with all of it.

mod cascade;
mod check;
mod failure;
mod finder;
mod rebase;
mod replay;
mod resolve;
mod revert;
mod stale;
mod statement;
mod trigger_made;

pub use rebase::rebase;
pub use resolve::Prefer;
pub use revert::revert;
pub use stale::list as list_stale;

use super::diff::{Change, Diff};
use super::errors::{bad_argument, denied};
use super::log::{self, Log, Op, Shape};
use super::record::{Branch, Status};
use super::session::Side;
use super::storage::Storage;
use super::viewer::Viewer;
use super::{cleanup, confinement, lifecycle, overlay, settings};
use crate::pg::policy::Policies;
use crate::pg::relation::{Lock, Open};
use crate::pg::tuple::View;
use crate::pg::value::Jsonb;
use crate::pg::{Code, Error, Oid, backend, catalog, compat, faults, identity, json, spi};
use check::{Check, Findings, Purpose, StaleRow};
use replay::{Authority, replay};
use resolve::Resolutions;

const MAX_RECORDS: usize = 1000;
/// They go to the handler and into the result as one jsonb.
const MAX_STALE_ROWS: usize = 1_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum OnStale {
    Error,
    Ignore,
    Merge,
}

pub struct Options {
    pub on_stale: OnStale,
    pub stale_handler: Option<Oid>,
    pub actor: Option<Oid>,
    pub authorize: bool,
}

pub struct Merged {
    pub replayed: i64,
    pub changed: i64,
    pub records: Jsonb,
    pub stale: Jsonb,
}

/// For a branch that the caller holds.
pub fn merge(branch: &Branch, options: &Options, reason: Option<&str>) -> Merged {
    confinement::refuse("merge");
    let handler = options.stale_handler.map(handler_name);
    if options.actor.is_some_and(|actor| identity::role_name(actor).is_none()) {
        bad_argument("the actor is no role", "Pass a role's name.").raise();
    }
    if options.actor.is_some_and(|actor| !compat::may_set_role(identity::current_user(), actor)) {
        denied(
            "the actor must be a role that you can SET ROLE to",
            "Leave actor out to replay each write as the role that made it.",
        )
        .raise();
    }
    faults::point("merge_claimed");
    // The caller's own deferred checks must not run later, as one of the branch's roles.
    overlay::settle();
    let merged = settings::with_lock_timeout(|| {
        let (stale, resolutions, foreseen, unanchored) =
            overlay::on_side(Side::Replay(None), || {
                let check = Check::new(branch, Purpose::Merge);
                let shapes = log::shapes(branch.content);
                if !options.authorize {
                    shapes
                        .iter()
                        .filter(|shape| !shape.nested)
                        .filter_map(|shape| shape.target)
                        .for_each(require_owner);
                }
                let (Findings { mut stale, unanchored }, diff) =
                    check.run_with_diff(branch, &shapes);
                let resolutions = decide(branch, &mut stale, options.on_stale, handler.as_deref());
                let lands_as_it_is = stale.is_empty() && !shapes.iter().any(may_land_differently);
                let stale = stale::json(&stale, usize::MAX);
                (stale, resolutions, lands_as_it_is.then_some(diff), unanchored)
            });
        faults::point("merge_after_check");
        let observed = foreseen.is_none();
        let landed = observed.then(|| branch.content.landed());
        let replayed = overlay::on_side(Side::Replay(landed), || {
            replay(
                branch.content,
                landed,
                resolutions,
                Authority { actor: options.actor, authorize: options.authorize },
            )
        });
        cleanup::after_finishing(branch.content, !observed, &unanchored);
        branch.finish(Status::Merged, reason, observed);
        let (changed, records) = records(&branch.name, foreseen);
        Merged { replayed, changed, records, stale: Jsonb(stale) }
    });
    lifecycle::leave_if_in(branch);
    faults::point("merge_after_replay");
    merged
}

fn handler_name(handler: Oid) -> String {
    let sql = "SELECT format('%s.%I', pronamespace::regnamespace, proname) FROM pg_proc
               WHERE oid = $1 AND prokind = 'f' AND proargtypes::text = 'jsonb'::regtype::oid::text AND prorettype = 'bool'::regtype AND NOT proretset";
    spi::catalog(sql).bind(handler).first(|row| row.get(0)).unwrap_or_else(|| {
        bad_argument(
            "stale_handler has the wrong signature",
            "It must be a function (rows jsonb) RETURNS boolean.",
        )
        .raise()
    })
}

fn require_owner(target: Oid) {
    if Open::new(target, Lock::Read).is_some_and(|target| {
        !identity::has_privileges_of(identity::current_user(), target.owner())
    }) {
        denied(
            &format!("authorize => false needs the owner of {}", catalog::display_name(target)),
            "Merge as the owner, or leave authorize on.",
        )
        .raise();
    }
}

/// A definer function's checks held for the rows that it saw. Waiving staleness would waive them, so that takes
/// someone who could have made the writes without the function.
fn require_say_over_writes(branch: &Branch) {
    let user = identity::current_user();
    for shape in log::shapes(branch.content)
        .iter()
        .filter(|shape| !shape.nested && !identity::has_privileges_of(user, shape.actor))
    {
        let could_write = |table: &Open| {
            catalog::has_table_privilege(user, table.oid(), shape.op.privilege())
                && !Policies::apply_to(**table)
        };
        if let Some(table) = shape
            .target
            .and_then(|target| Open::new(target, Lock::Read))
            .filter(|table| !could_write(table))
        {
            let message = format!(
                "another role wrote {} in this branch, so you cannot let its stale rows through",
                table.name()
            );
            denied(
                &message,
                "Do the work again in a new branch, or propose this one to a reviewer.",
            )
            .raise();
        }
    }
}

fn decide(
    branch: &Branch,
    stale: &mut [StaleRow],
    on_stale: OnStale,
    handler: Option<&str>,
) -> Resolutions {
    if stale.is_empty() {
        return Resolutions::default();
    }
    let resolutions = match on_stale {
        OnStale::Merge => resolve::resolve(&Log::open(branch.content, View::now()), stale, None),
        _ => Resolutions::default(),
    };
    if handler.is_some() || on_stale != OnStale::Error {
        if branch.status != Status::Proposed {
            require_say_over_writes(branch);
        }
        if stale.len() > MAX_STALE_ROWS {
            Error::new(
                Code::LIMIT,
                format!("too_many_stale_rows: a merge can let {MAX_STALE_ROWS} stale rows through"),
            )
            .hint("Rebase the branch first.")
            .raise();
        }
    }
    let passes = match (handler, on_stale) {
        (Some(handler), _) => {
            let verdict = spi::sql(&format!("SELECT {handler}($1)"))
                .bind(Jsonb(stale::json(&*stale, usize::MAX)))
                .value::<Option<bool>>();
            overlay::settle();
            verdict == Some(true)
        }
        (None, OnStale::Merge) => {
            stale::refuse_conflicts(branch, stale);
            true
        }
        (None, on_stale) => on_stale == OnStale::Ignore,
    };
    if !passes {
        stale::refuse(branch, &stale.iter().collect::<Vec<_>>());
    }
    resolutions
}

/// Otherwise main's rows will be exactly the branch's, and there is no need to record them again.
fn may_land_differently(shape: &Shape) -> bool {
    let acts = |table: Open| {
        table.triggers().iter().any(|trigger| {
            !trigger.internal || shape.op != Op::Insert && cascade::is_action(trigger.function)
        })
    };
    let mut tables =
        shape.target.into_iter().flat_map(|target| catalog::with_descendants(target, Lock::Write));
    let needs_addresses = shape.op != Op::Insert
        && shape.relations.iter().any(|&relation| Storage::key_positions(relation).is_none());
    shape.nested
        || shape.eventful
        || needs_addresses
        || tables.any(|table| Open::pin(table).is_some_and(acts))
}

fn records(name: &str, foreseen: Option<Diff>) -> (i64, Jsonb) {
    backend::next_command();
    let merged = Branch::named(name).expect("the branch that was just merged");
    overlay::looking_at_main(|| {
        let diff = foreseen.unwrap_or_else(|| Diff::of(&merged, View::now()));
        let (viewer, mut records, mut bytes) = (Viewer::new(), Vec::new(), 0);
        diff.take_while(|change| {
            let Some(record) = record(&viewer, &change) else { return true };
            bytes += record.len();
            records.extend((bytes <= MAX_RECORD_BYTES).then_some(record));
            records.len() < MAX_RECORDS && bytes < MAX_RECORD_BYTES
        });
        (diff.len() as i64, Jsonb(format!("[{}]", records.join(","))))
    })
}

/// `None` for a row that the caller may not see.
fn record(viewer: &Viewer, change: &Change) -> Option<String> {
    let (lens, shown) = viewer.change(change)?;
    let or_null = |json: Option<String>| json.unwrap_or_else(|| "null".to_owned());
    let [before, after] =
        [shown.before, shown.after].map(|row| or_null(row.map(|row| lens.row(row))));
    let (key, kind) = (or_null(lens.key(shown.row())), change.kind());
    let relation = json::string(&catalog::display_name(lens.relation));
    Some(format!(
        r#"{{"relation":{relation},"key":{key},"kind":"{kind}","before":{before},"after":{after}}}"#
    ))
}

/// A jsonb holds 256 MB, and a merge must not fail over its own receipt.
const MAX_RECORD_BYTES: usize = 16 << 20;
