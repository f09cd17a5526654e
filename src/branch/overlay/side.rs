//! The side that the transaction is on, and moving it to the side that the session wants.
//!
//! The move is lazy: it happens at the first statement on a user's table. It is refused while a query or a deferred
//! check of the other side is unfinished, as those hold scans and row addresses that mean nothing on this one.

use super::guard::{self, Guard};
use super::table;
use crate::branch::errors::outrun;
use crate::branch::log::{recorder, transaction};
use crate::branch::record::Branch;
use crate::branch::session::{self, Side};
use crate::branch::{fingerprint, scope};
use crate::pg::backend::{self, Event, Local, Subtransaction};
use crate::pg::tuple::View;
use crate::pg::{Code, Error, Oid, constraints};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

struct Active {
    side: Side,
    is_forced: bool,
    guard: Option<Guard>,
    guard_needs_recount: bool,
    entered_in: Subtransaction,
    /// It was entered after a savepoint that has been rolled back, perhaps with changes to the branch itself.
    is_in_doubt: bool,
}

/// Each statement on main lists its relations too, so a few must not allocate.
pub type Oids = smallvec::SmallVec<[Oid; 4]>;

/// A query that has started and not ended.
struct Query {
    token: usize,
    subtransaction: Subtransaction,
    relations: Oids,
    in_branch: bool,
    scrolls: bool,
}

/// `None` is main.
static ACTIVE: Local<RefCell<Option<Active>>> = Local::new(None);
static QUERIES: Local<RefCell<Vec<Query>>> = Local::new(Vec::new());
/// Something has been written on the current side, and may have queued a deferred check.
static WROTE: Local<Cell<bool>> = Local::cell(false);
static LOOKING_AT_MAIN: Local<Cell<bool>> = Local::cell(false);

#[inline]
pub fn is_idle() -> bool {
    session::is_plainly_on_main() && ACTIVE.borrow().is_none()
}

pub fn active() -> Side {
    ACTIVE.borrow().as_ref().map_or(Side::Main, |active| active.side.clone())
}

pub fn note_write() {
    WROTE.set(true);
}

/// The result keeps the query on record until it is dropped.
pub fn note_query(relations: Oids, scrolls: bool) -> OpenQuery {
    static NEXT: Local<Cell<usize>> = Local::cell(0);
    let token = NEXT.replace(NEXT.get() + 1);
    let in_branch = matches!(*ACTIVE.borrow(), Some(Active { side: Side::Branch(_), .. }));
    QUERIES.borrow_mut().push(Query {
        token,
        subtransaction: backend::owning_subtransaction(),
        relations,
        in_branch,
        scrolls,
    });
    OpenQuery(token)
}

/// Whether a scan may be asked to go backward.
pub fn any_query_scrolls() -> bool {
    QUERIES.borrow().iter().any(|query| query.scrolls)
}

pub struct OpenQuery(usize);

impl Drop for OpenQuery {
    fn drop(&mut self) {
        let mut queries = QUERIES.borrow_mut();
        if let Some(place) = queries.iter().rposition(|query| query.token == self.0) {
            queries.remove(place);
        }
    }
}

/// Moves to the side that the session wants, for a statement with this snapshot.
pub fn sync(view: Option<View>) -> Side {
    table::revalidate();
    let forced = session::forced();
    readmit_if_in_doubt(view);
    let is_there = match (&*ACTIVE.borrow(), &forced) {
        (Some(active), Some(_)) => active.is_forced,
        (Some(Active { side: Side::Branch(branch), is_forced: false, .. }), None) => {
            session::is_in(branch)
        }
        (Some(_), None) | (None, Some(_)) => false,
        (None, None) => !session::in_branch(),
    };
    if !is_there {
        step_aside();
        match (forced, session::selected()) {
            (Some(side), _) => enter(side, true),
            (None, Some(name)) => enter(Side::Branch(admitted(&name, view)), false),
            (None, None) => {}
        }
    }
    if let Some(Active { guard: Some(guard), guard_needs_recount, .. }) = &mut *ACTIVE.borrow_mut()
    {
        guard.keep_counting();
        if std::mem::take(guard_needs_recount) {
            guard.recount();
        }
    }
    active()
}

fn readmit_if_in_doubt(view: Option<View>) {
    let doubted = match &*ACTIVE.borrow() {
        Some(Active {
            side: Side::Branch(branch), is_in_doubt: true, is_forced: false, ..
        }) => branch.clone(),
        _ => return,
    };
    if !session::is_in(&doubted) {
        return;
    }
    let branch = admitted(&doubted.name, view);
    if branch.content != doubted.content {
        return step_aside();
    }
    if let Some(active) = &mut *ACTIVE.borrow_mut() {
        (active.side, active.is_in_doubt) = (Side::Branch(branch), false);
    }
}

/// A snapshot from before a fork or a rebase would see a branch that never was.
fn admitted(name: &str, view: Option<View>) -> Rc<Branch> {
    let branch = session::admit(name);
    if let Some((view, writer)) = view.zip(branch.changed_by.get()) {
        if view.predates(writer) {
            outrun(&format!(
                "branch \"{name}\" has changed since this transaction's snapshot was taken"
            ))
            .raise();
        }
        branch.changed_by.set(None);
    }
    branch
}

fn enter(side: Side, is_forced: bool) {
    let is_branch = matches!(side, Side::Branch(_));
    if is_branch && !backend::is_parallel_worker() {
        refuse_if_obstructed();
        if backend::trigger_depth() > 0 {
            refuse(
                "a trigger cannot enter a branch",
                "Enter the branch before the statement that fires the trigger.",
            );
        }
    }
    WROTE.set(WROTE.get() && !is_branch);
    ACTIVE.replace(Some(Active {
        side,
        is_forced,
        guard: is_branch.then(Guard::new),
        guard_needs_recount: false,
        entered_in: backend::subtransaction(),
        is_in_doubt: false,
    }));
}

/// Takes the patches off, until the next statement on a user's table.
pub fn step_aside() {
    if matches!(active(), Side::Branch(_)) {
        refuse_if_obstructed();
        WROTE.set(false);
    }
    finish();
}

/// Runs `body` on a side of ramal's choosing, whatever the session has selected.
pub fn on_side<T>(side: Side, body: impl FnOnce() -> T) -> T {
    step_aside();
    session::force(side, || {
        sync(None);
        let result = body();
        step_aside();
        result
    })
}

pub fn is_active_in(branch: &Branch) -> bool {
    matches!(active(), Side::Branch(active) if active.id == branch.id)
}

/// Runs the deferred checks of the transaction so far, as a merge or a proposal ends its work on that side.
pub fn settle() {
    if WROTE.get() && constraints::any_pending() {
        let is_nested = backend::in_subtransaction()
            || backend::trigger_depth() > 0
            || super::writing::is_inside_a_write();
        if !is_nested {
            constraints::run_deferred();
        }
        if is_nested || constraints::any_pending() {
            refuse(PENDING.0, PENDING.1);
        }
    }
}

const PENDING: (&str, &str) = (
    "a deferred constraint or trigger is still pending",
    "Commit, or run SET CONSTRAINTS ALL IMMEDIATE, first.",
);

/// Why the transaction cannot change sides now, with a hint.
pub fn obstacle_to_switching() -> Option<(String, String)> {
    let in_branch = matches!(active(), Side::Branch(_));
    let relations: Vec<Oid> = QUERIES
        .borrow()
        .iter()
        .filter(|query| query.in_branch == in_branch)
        .flat_map(|query| query.relations.clone())
        .collect();
    let (obstacle, hint) = if recorder::is_running()
        || super::writing::is_inside_a_write_with_triggers()
        || relations.into_iter().any(|relation| scope::of(relation).differs_by_branch())
    {
        (
            "a cursor or a running query is still open",
            "Close the cursor, or switch in a statement of its own.",
        )
    } else if WROTE.get() && constraints::any_pending() {
        PENDING
    } else {
        return None;
    };
    Some((refusal(obstacle), hint.to_owned()))
}

fn refusal(obstacle: &str) -> String {
    format!("unsupported: cannot switch branches now: {obstacle}")
}

fn refuse(obstacle: &str, hint: &str) -> ! {
    Error::new(Code::UNSUPPORTED, refusal(obstacle)).hint(hint).raise()
}

fn refuse_if_obstructed() {
    if let Some((message, hint)) = obstacle_to_switching() {
        Error::new(Code::UNSUPPORTED, message).hint(hint).raise();
    }
}

fn finish() {
    // It stays in place while it checks: a breach that is caught and ignored must fail the commit again.
    let written =
        ACTIVE.borrow().as_ref().and_then(|active| active.guard.as_ref().map(Guard::written));
    written.into_iter().flatten().for_each(guard::refuse_if_mains);
    fingerprint::record_undone_reads();
    ACTIVE.take();
    table::release_all();
}

/// Has reads see main while `body` runs, whatever the side, and refuses writes.
pub fn looking_at_main<T>(body: impl FnOnce() -> T) -> T {
    let _restore = scopeguard::guard(LOOKING_AT_MAIN.replace(true), |was| LOOKING_AT_MAIN.set(was));
    body()
}

#[inline]
pub fn is_looking_at_main() -> bool {
    LOOKING_AT_MAIN.get()
}

pub fn on_transaction_event(event: Event) {
    match event {
        Event::Committing => {
            finish();
            transaction::commit_all();
        }
        Event::Committed | Event::Aborted => {
            recorder::reset();
            super::writing::abort_from(0);
            ACTIVE.take();
            table::release_all();
            QUERIES.borrow_mut().clear();
            WROTE.set(false);
        }
        Event::SubtransactionAborted(subtransaction) => {
            recorder::abort_from(subtransaction);
            super::writing::abort_from(subtransaction);
            QUERIES.borrow_mut().retain(|query| query.subtransaction < subtransaction);
            table::abort_from(subtransaction, |relation| {
                QUERIES
                    .borrow()
                    .iter()
                    .any(|query| query.in_branch && query.relations.contains(&relation))
            });
            let mut active = ACTIVE.borrow_mut();
            // A merge or a rebase has failed, with all that it did.
            if active.take_if(|active| active.is_forced && session::forced().is_none()).is_some() {
                table::release_all();
            }
            if let Some(active) = &mut *active {
                active.guard_needs_recount = true;
                active.is_in_doubt |= active.entered_in >= subtransaction;
            }
        }
    }
}
