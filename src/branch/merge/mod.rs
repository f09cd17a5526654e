//! Merging a branch: claim, check, replay, in the caller's transaction.
//!
//! The check locks the rows that it passes, and the status changes along with the writes. So nothing slips in
//! between, and after a crash the branch is either open with nothing written or merged with all of it.

mod cascade;
mod check;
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

use super::diff::Diff;
use super::errors::{bad_argument, denied};
use super::log::{self, Log, Op, Shape};
use super::record::{Branch, Status};
use super::session::Side;
use super::storage::Storage;
use super::viewer::{Viewer, json_string};
use super::{cleanup, confinement, lifecycle, overlay, settings};
use crate::pg::relation::{Lock, Open};
use crate::pg::tuple::View;
use crate::pg::value::Jsonb;
use crate::pg::{Oid, backend, catalog, compat, faults, identity, spi};
use check::{Check, StaleRow};
use replay::{Authority, replay};
use resolve::Resolutions;

const MAX_RECORDS: usize = 1000;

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
        let (stale, resolutions, observed) = overlay::on_side(Side::Replay(None), || {
            let check = Check::new(branch, true);
            let shapes = log::shapes(branch.content);
            if !options.authorize {
                shapes
                    .iter()
                    .filter(|shape| !shape.nested)
                    .filter_map(|shape| shape.target)
                    .for_each(require_owner);
            }
            let mut stale = check.run(&shapes, |_, _| ());
            let resolutions = decide(branch, &mut stale, options.on_stale, handler.as_deref());
            let observed = !stale.is_empty() || shapes.iter().any(may_land_differently);
            (stale::json(&stale, usize::MAX), resolutions, observed)
        });
        faults::point("merge_after_check");
        let landed = observed.then(|| branch.content.landed());
        let replayed = overlay::on_side(Side::Replay(landed), || {
            replay(
                branch.content,
                landed,
                resolutions,
                Authority { actor: options.actor, authorize: options.authorize },
            )
        });
        cleanup::after_finishing(branch.content, !observed);
        branch.finish(Status::Merged, reason, observed);
        let (changed, records) = records(&branch.name);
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

fn records(name: &str) -> (i64, Jsonb) {
    backend::next_command();
    let merged = Branch::named(name).expect("the branch that was just merged");
    overlay::looking_at_main(|| {
        let (diff, viewer, mut records) =
            (Diff::of(&merged, View::now()), Viewer::new(), Vec::new());
        diff.take_while(|change| {
            if let Some((lens, shown)) = viewer.change(&change) {
                let [key, before, after] = [lens.key(shown.row()), shown.before.map(|row| lens.row(row)), shown.after.map(|row| lens.row(row))];
                let [key, before, after] = [key, before, after].map(|json| json.unwrap_or_else(|| "null".to_owned()));
                let relation = json_string(&catalog::display_name(lens.relation));
                records.push(format!(r#"{{"relation":{relation},"key":{key},"kind":"{}","before":{before},"after":{after}}}"#, change.kind()));
            }
            records.len() < MAX_RECORDS && records.iter().map(String::len).sum::<usize>() < MAX_RECORD_BYTES
        });
        (diff.len() as i64, Jsonb(format!("[{}]", records.join(","))))
    })
}

/// A jsonb holds 256 MB, and a merge must not fail over its own receipt.
const MAX_RECORD_BYTES: usize = 16 << 20;
