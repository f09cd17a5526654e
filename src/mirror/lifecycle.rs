//! What a backend owes the workers: a wake-up at each commit, and their end before a drop.

use super::decode::slot;
use super::{board, control};
use crate::pg::backend::{self, Local};
use crate::pg::events::{self, Event};
use crate::pg::{Code, Error, Oid, two_phase, wal, worker};
use std::cell::RefCell;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// What this transaction has done. A step that was rolled back to a savepoint costs a needless restart at most.
#[derive(Default)]
struct Pending {
    summons: bool,
    restarts: bool,
    drops_extension: Option<Oid>,
    /// Databases whose worker has been stopped, and whether a commit ends their mirror.
    held: Vec<(Oid, bool)>,
    settings_altered: Vec<Oid>,
}

static PENDING: Local<RefCell<Option<Pending>>> = Local::new(None);

fn note(change: impl FnOnce(&mut Pending)) {
    change(PENDING.borrow_mut().get_or_insert_default());
}

pub fn listen() {
    events::listen(on_command);
    backend::on_transaction_event(on_transaction_event);
}

/// The mappings have changed. With `restart`, the worker drops what it is doing to look at them.
pub fn call_worker_at_commit(restart: bool) {
    note(|pending| (pending.summons, pending.restarts) = (true, pending.restarts || restart));
}

/// A prepared transaction commits or not in another session, which knows nothing of what is pending.
pub fn forbid_prepare(what: &str) {
    let message = format!("unsupported: cannot PREPARE a transaction that has {what}");
    two_phase::forbid(
        Error::new(Code::UNSUPPORTED, message).hint("Do that in a transaction of its own."),
    );
}

pub fn has_uncommitted_mappings() -> bool {
    PENDING.borrow().as_ref().is_some_and(|pending| pending.summons)
}

fn on_transaction_event(event: backend::Event) {
    match event {
        backend::Event::Committing => {
            let dropped = PENDING.borrow().as_ref().and_then(|pending| pending.drops_extension);
            if dropped.is_some() && dropped != control::extension() {
                stop_worker(worker::database(), true);
                slot::drop_if_exists(worker::database());
            }
        }
        backend::Event::Committed => {
            PENDING.take().iter().for_each(settle);
            if let Some((end, post)) =
                wal::end_of_commit().and_then(|end| Some((end, board::find(worker::database())?)))
            {
                post.note_commit(end);
            }
        }
        backend::Event::Aborted => PENDING
            .take()
            .iter()
            .flat_map(|pending| &pending.held)
            .for_each(|held| let_worker_start(held.0)),
        backend::Event::SubtransactionAborted(_) => {}
    }
}

fn on_command(event: Event) {
    match event {
        // DROP DATABASE removes an idle slot itself.
        Event::DroppingDatabase(database) => stop_worker(database, true),
        Event::NeedsDatabaseAlone(database) => stop_worker(database, false),
        Event::DroppingExtension(extension) if Some(extension) == control::extension() => {
            forbid_prepare("dropped the extension ramal");
            note(|pending| pending.drops_extension = Some(extension));
        }
        Event::DroppingExtension(_) => {}
        Event::SettingsAltered(database) => note(|pending| pending.settings_altered.push(database)),
    }
}

fn settle(pending: &Pending) {
    for &(database, for_good) in &pending.held {
        if for_good { _ = board::vacate(database, |_| true) } else { let_worker_start(database) }
    }
    for (database, post) in board::posts() {
        if pending.settings_altered.iter().any(|altered| [database, Oid::INVALID].contains(altered))
        {
            post.must_exit.store(true, SeqCst);
            post.worker.wake();
        }
    }
    if pending.summons
        && let Some(post) = board::summon(worker::database())
    {
        post.must_restart.fetch_or(pending.restarts, SeqCst);
        post.worker.wake();
    }
}

/// Until this transaction ends.
fn stop_worker(database: Oid, for_good: bool) {
    let Some(post) = board::find(database).filter(|_| !backend::in_recovery()) else { return };
    note(|pending| pending.held.push((database, for_good)));
    let pid = post.update(|details| details.held_by = worker::pid()).pid;
    if pid != 0 {
        worker::terminate(pid);
        post.changed
            .wait_for(Duration::from_millis(100), || (post.details().pid != pid).then_some(()));
    }
}

fn let_worker_start(database: Oid) {
    if let Some(post) = board::find(database) {
        post.update(|details| details.held_by = 0);
        board::launcher().wake();
    }
}
