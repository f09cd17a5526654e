//! Branches: named sets of changes laid over the live tables, and merging them.
//!
//! From the top down: `merge`, `fork`, `lifecycle`, `show` and `report` do what the SQL functions ask; `overlay` makes
//! ordinary SQL run in a branch; `log`, `fingerprint` and `storage` hold what it did; `session`, `claim`, `rights` and
//! `record` say which branch that is, and who may use it.

pub mod claim;
pub mod cleanup;
pub mod confinement;
mod diff;
pub mod errors;
mod fingerprint;
pub mod fork;
mod landed;
pub mod lifecycle;
mod log;
pub mod merge;
pub mod overlay;
mod publication;
pub mod record;
pub mod report;
pub mod rights;
mod schema;
pub mod scope;
pub mod session;
mod settings;
pub mod show;
pub mod storage;
mod touched;
mod version;
mod viewer;

pub use session::in_branch;

use crate::pg::backend::{self, Event};
use crate::pg::tuple::{self, Snapshot};
use crate::pg::{Oid, RowChange, settings::Hooks};

pub fn init() {
    settings::define();
    crate::pg::settings::define_reported::<Selection>(
        session::SETTING,
        c"The branch that this session is in, or main.",
        c"main",
    );
    version::reserve();
    claim::install();
    fingerprint::reserve();
    overlay::install();
    backend::on_relation_change(forget);
    backend::on_publication_change(publication::forget);
    backend::on_transaction_event(on_transaction_event);
}

struct Selection;

impl Hooks for Selection {
    fn check(name: &[u8]) -> Option<(String, String)> {
        if session::forced().is_some() {
            return Some((
                "unsupported: cannot switch branches during a replay".to_owned(),
                "Have the trigger do without it.".to_owned(),
            ));
        }
        let is_a_switch =
            !session::selects(name) && backend::in_transaction() && !backend::is_parallel_worker();
        let obstacle = is_a_switch.then(overlay::obstacle_to_switching).flatten();
        if obstacle.is_none() {
            session::note_new_choice();
        }
        obstacle
    }

    fn assigned(name: &[u8]) {
        session::note_selection(name);
    }
}

fn forget(relation: Option<Oid>) {
    overlay::on_relation_change(relation);
    record::forget(relation);
    storage::forget(relation);
    scope::forget(relation);
    confinement::forget(relation);
    // An extension that is made anew, or restored, uses the same numbers for other branches.
    if schema::concerns(relation, |schema| schema.storage.oid) {
        forget_contents();
    }
    schema::forget(relation);
}

fn on_transaction_event(event: Event) {
    overlay::on_transaction_event(event);
    if let Event::Committed | Event::Aborted = event {
        crate::pg::constraints::note_end_of_transaction();
        log::transaction::reset();
        claim::leave_seat();
    }
    if let Event::Aborted | Event::SubtransactionAborted(_) = event {
        record::forget(None);
        forget_contents();
    }
}

fn forget_contents() {
    touched::forget();
    log::settings::forget();
    log::transaction::forget();
}

/// Visits what the session's branch would change on main, its uncommitted writes included.
pub fn session_changes(visit: &mut dyn FnMut(RowChange)) {
    let Some(name) = session::selected() else { return };
    let (branch, snapshot) = (session::admit(&name), Snapshot::next_statement());
    diff::Diff::of(&branch, snapshot.view()).for_each(|change| {
        let [before, after] = [change.before, change.after]
            .map(|row| row.map(|row| tuple::form_flat(*change.storage.table, row)));
        visit(RowChange { relation: change.storage.table.oid(), before, after });
    });
}
