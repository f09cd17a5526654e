//! Statements other than queries: which of them a branch allows, and a confined role on main.

mod objects;

use super::describe::Logged;
use super::{executor, migration, prepare, reads, side, steering, table, writing};
use crate::branch::errors::{denied, unsupported};
use crate::branch::log::{Op, Part, recorder};
use crate::branch::record::{Branch, Status};
use crate::branch::session::{self, Side};
use crate::branch::{claim, confinement, storage};
use crate::pg::relation::{Lock, Open};
use crate::pg::tuple::{self, View};
use crate::pg::utility::{Kind, Utility};
use crate::pg::utility_hook::{self, Invocation};
use crate::pg::{Oid, access_hook, backend, boundary, constraints, identity};

pub fn install() {
    utility_hook::watch(process);
    access_hook::watch(objects::on_access);
}

unsafe fn process(invocation: Invocation) {
    // SAFETY: the plan holds a utility statement, which outlives this call.
    unsafe {
        let plan = invocation.plan;
        let (statement, owner) = (Utility::from_raw((*plan).utilityStmt), plan as usize);
        // Transaction control also runs in a transaction that has failed, where no catalog can be read.
        let is_watched = !statement.controls_transactions()
            && !storage::is_running_own_ddl()
            && !invocation.is_part_of_another();
        if is_watched && !boundary(|| admit(statement, owner)) {
            return;
        }
        let watch = is_watched.then(|| boundary(|| migration::begin(statement)));
        invocation.proceed();
        if let Some(watch) = watch {
            writing::end_write(owner);
            boundary(|| migration::end(statement, watch));
        }
    }
}

/// False for a statement that is to do nothing.
fn admit(statement: Utility, owner: usize) -> bool {
    if statement.sets_constraints() {
        constraints::note_set();
    }
    if side::is_idle()
        && !side::is_looking_at_main()
        && !confinement::applies()
        && !statement.is_copy()
    {
        return true;
    }
    table::revalidate();
    let kind = statement.kind();
    // What a replayed trigger leaves in the session would run, later, with the merger's rights.
    if steering::is_replaying()
        && identity::current_user() != identity::outer_user()
        && matches!(kind, Kind::Temporary | Kind::LeavesStateBehind)
    {
        denied(
            &format!("{} is not allowed while another role's writes are replayed", statement.tag()),
            "Have the trigger do without it.",
        )
        .raise();
    }
    match kind {
        Kind::Harmless | Kind::Temporary | Kind::LeavesStateBehind => {}
        // The statistics are main's, and a branch adds nothing to them.
        Kind::Analyze if session::in_branch() => return false,
        Kind::Notify => return !session::in_branch(),
        Kind::Copy { relation, columns, is_from } => {
            prepare_copy(relation, is_from.then_some(columns), owner)
        }
        Kind::SetConstraints { names, deferred } => {
            log_set_constraints(Part::set_constraints(names, deferred))
        }
        Kind::Lasting if session::in_branch() || side::is_looking_at_main() => {
            unsupported(&statement.tag()).raise()
        }
        Kind::Lasting | Kind::Analyze => {
            confinement::refuse(&format!("run {}", statement.tag()));
            side::sync(None);
        }
    }
    true
}

/// `written` are the columns that a COPY FROM names.
fn prepare_copy(relation: Oid, written: Option<Vec<String>>, owner: usize) {
    if side::is_looking_at_main() {
        unsupported("COPY from a policy or an index function").raise();
    }
    let side = side::sync(View::active());
    if let Side::Branch(branch) = &side {
        backend::accept_changes();
        prepare::prepare_reading(branch, &[relation]);
    }
    let Some(mut columns) = written else {
        if let (Side::Branch(branch), Some(view), Some(table)) =
            (&side, View::active(), Open::pin(relation))
            && executor::tracks_reads(branch)
        {
            reads::note_all(*table, view);
        }
        return;
    };
    steering::refuse_repeated_write();
    prepare::protect_own_table(relation);
    writing::begin_write(owner, true);
    match &side {
        Side::Branch(branch) => prepare::check_write_in_branch(branch, [relation].into_iter()),
        _ => prepare::check_write_on_main([relation].into_iter()),
    }
    if matches!(side, Side::Main) {
        return;
    }
    let table = Open::new(relation, Lock::None).expect("a locked table");
    if table.is_partitioned() {
        prepare::prepare_all_partitions(relation)
    } else {
        prepare::prepare_target(relation, false)
    }
    if let Side::Branch(branch) = &side {
        if columns.is_empty() {
            columns = table
                .columns()
                .into_iter()
                .filter(|column| !column.generated)
                .map(|column| column.name)
                .collect();
        }
        let mut logged = Logged::default();
        logged.add(0, relation, || vec![Part::new(Op::Insert, "COPY", Some(relation), columns)]);
        logged.begin(owner, branch);
    }
}

/// A replay must defer what the transaction deferred.
fn log_set_constraints(part: Part) {
    let can_write = |branch: &Branch| {
        branch.status == Status::Open && !backend::is_read_only() && !claim::is_held(branch)
    };
    if session::in_branch()
        && let Side::Branch(branch) = side::sync(View::active())
        && can_write(&branch)
    {
        // The statement runs without a snapshot, and is logged before any trigger that it fires.
        tuple::with_active_snapshot(|| {
            recorder::begin(0, branch.content, vec![(0, part)], true);
            recorder::end(0);
        });
    }
}
