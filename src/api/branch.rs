//! The SQL functions for branches.

use crate::branch::errors::{bad_argument, not_open, unsupported};
use crate::branch::merge::{self, OnStale, Options, Prefer};
use crate::branch::record::{Branch, Status, is_main};
use crate::branch::{
    claim, cleanup, confinement, fork, in_branch, lifecycle, overlay, report, rights, scope,
    session, show, storage,
};
use crate::pg::function::{Call, sql_functions, void};
use crate::pg::value::{Jsonb, ToSql, Value};
use crate::pg::{Code, Datum, Error, backend, helper};
use std::rc::Rc;

/// The branch that the first argument names, for a call that changes something.
fn to_change(call: &Call, find: fn(&str) -> Rc<Branch>) -> Rc<Branch> {
    require_writable();
    find(&call.argument::<String>(0))
}

/// Any failure of a merge ends the session's claim, this first one too.
fn to_merge(call: &Call, find: fn(&str) -> Rc<Branch>, status: Status) -> claim::Held {
    if backend::is_read_only() {
        claim::release(&find(&call.argument::<String>(0)));
    }
    lifecycle::hold(&to_change(call, find), &[status])
}

fn to_read(call: &Call) -> Rc<Branch> {
    rights::readable(&call.argument::<String>(0))
}

fn optional_text(call: &Call, index: usize) -> Option<String> {
    call.argument(index)
}

fn require_writable() {
    if backend::is_read_only() {
        Error::new(
            Code::READ_ONLY,
            "read_only: branches cannot be changed in a read-only transaction",
        )
        .hint("Call this on the primary, in a transaction that may write.")
        .raise();
    }
    if session::forced().is_some() || overlay::is_looking_at_main() {
        unsupported("changing a branch from code that ramal is running")
            .hint("Call it in a statement of its own.")
            .raise();
    }
}

fn choice<T: Copy>(name: &str, given: &str, choices: &[(&str, T)]) -> T {
    choices
        .iter()
        .find(|(known, _)| known.eq_ignore_ascii_case(given.trim()))
        .map(|&(_, value)| value)
        .unwrap_or_else(|| {
            let known: Vec<String> =
                choices.iter().map(|(known, _)| format!("'{known}'")).collect();
            bad_argument(
                &format!("{name} cannot be {given:?}"),
                &format!("Use {}.", known.join(" or ")),
            )
            .raise()
        })
}

/// The options start at argument `first`. They are read only once the branch is held, so that any failure ends a claim.
fn merge_with_options(call: &Call, first: usize, branch: &Branch, reason: Option<&str>) -> Value {
    let on_stale = choice(
        "on_stale",
        &call.argument::<String>(first),
        &[("error", OnStale::Error), ("ignore", OnStale::Ignore), ("merge", OnStale::Merge)],
    );
    choice("mode", &call.argument::<String>(first + 4), &[("replay", ())]);
    let options = Options {
        on_stale,
        stale_handler: call.argument(first + 1),
        actor: call.argument(first + 2),
        authorize: call.argument(first + 3),
    };
    let merged = merge::merge(branch, &options, reason);
    call.record(&[
        branch.name.to_sql(),
        Status::Merged.name().to_sql(),
        merged.replayed.to_sql(),
        merged.changed.to_sql(),
        merged.records.to_sql(),
        merged.stale.to_sql(),
    ])
}

fn entered_if(enter: bool, branch: &Branch) -> Value {
    if enter {
        session::enter(branch, false);
    }
    branch.name.to_sql()
}

sql_functions! {
    fn ramal_begin(call) {
        require_writable();
        let metadata = call.argument::<Option<Jsonb>>(1).unwrap_or_else(|| Jsonb("{}".to_owned()));
        let branch = Branch::create(call.argument(0), metadata, call.argument(2), None);
        entered_if(call.argument(3), &branch)
    }

    fn ramal_checkout(call) {
        let (name, local) = (call.argument::<String>(0), call.argument(1));
        if is_main(name.as_bytes()) && !name.is_empty() {
            session::leave(local);
        } else {
            let branch = rights::readable(&name);
            claim::while_shared(&branch, |branch| branch.require(&[Status::Open, Status::Proposed]));
            session::enter(&branch, local);
        }
        void()
    }

    fn ramal_current(_) {
        session::current_name().to_sql()
    }

    fn ramal_diff(call) {
        call.rows(|emit| report::diff(&to_read(call), emit))
    }

    fn ramal_log(call) {
        call.rows(|emit| report::log(&to_read(call), emit))
    }

    fn ramal_stale(call) {
        call.rows(|emit| merge::list_stale(&to_read(call), emit))
    }

    fn ramal_show(call) {
        let max_rows = u64::try_from(call.argument::<i32>(1)).unwrap_or_else(|_| {
            bad_argument("max_rows is negative", "Pass 0 for the totals alone.").raise()
        });
        let lines = show::lines(&to_read(call), max_rows);
        call.rows(|emit| lines.iter().for_each(|line| emit(&[line.to_sql()])))
    }

    fn ramal_claim(call) {
        let branch = to_change(call, rights::readable);
        claim::keep(lifecycle::hold(&branch, &[Status::Open, Status::Proposed]));
        void()
    }

    fn ramal_release(call) {
        claim::release(&to_read(call));
        void()
    }

    fn ramal_merge(call) {
        merge_with_options(call, 1, &to_merge(call, rights::owned, Status::Open), None)
    }

    fn ramal_discard(call) {
        lifecycle::discard(&to_change(call, rights::owned));
        void()
    }

    fn ramal_fork(call) {
        entered_if(call.argument(2), &fork::fork(&to_change(call, rights::owned), call.argument(1)))
    }

    fn ramal_rebase(call) {
        let sides = [("main", Prefer::Main), ("branch", Prefer::Branch)];
        let prefer = optional_text(call, 1).map(|prefer| choice("prefer", &prefer, &sides));
        merge::rebase(&to_change(call, rights::owned), prefer);
        void()
    }

    fn ramal_propose(call) {
        let branch = to_change(call, rights::owned);
        lifecycle::propose(&branch, optional_text(call, 1).as_deref()).to_sql()
    }

    fn ramal_withdraw(call) {
        lifecycle::withdraw(&to_change(call, rights::owned));
        void()
    }

    fn ramal_approve(call) {
        let branch = to_merge(call, rights::readable, Status::Proposed);
        lifecycle::require_reviewer(&branch);
        let expected = optional_text(call, 2).map(|digest| digest.trim().to_lowercase());
        if expected.is_some() && expected != branch.digest {
            let state = "is not the proposal that was reviewed: its digest differs";
            let hint = "Read it again with ramal_show, and pass the digest that it gives.";
            not_open(&branch.name, state, hint).raise();
        }
        lifecycle::require_full_view(&branch);
        merge_with_options(call, 3, &branch, optional_text(call, 1).as_deref())
    }

    fn ramal_reject(call) {
        lifecycle::reject(&to_change(call, rights::readable), optional_text(call, 1).as_deref());
        void()
    }

    fn ramal_revert(call) {
        merge::revert(&to_change(call, rights::readable), call.argument(1)).name.to_sql()
    }

    fn ramal_confine(call) {
        require_writable();
        confinement::set(call.argument(0), call.argument(1));
        void()
    }

    fn ramal_passthrough(call) {
        require_writable();
        if in_branch() {
            unsupported("ramal_passthrough").raise();
        }
        overlay::step_aside();
        scope::set_passthrough(call.argument(0), call.argument(1));
        void()
    }

    fn ramal_prune(call) {
        require_writable();
        confinement::refuse("prune");
        cleanup::prune(Some(call.argument(0))).to_sql()
    }

    fn ramal_capture(call) {
        overlay::capture(call)
    }

    fn ramal_notify(call) {
        if !in_branch() {
            call.forward_to_pg_notify();
        }
        void()
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ramal_maintain_storage(_: Datum) {
    helper::serve(storage::maintain);
}
