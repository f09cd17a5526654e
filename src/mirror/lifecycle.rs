//! What a backend owes the workers: a wake-up at each commit, and their end before a drop.

use super::board;
use super::decode::slot;
use crate::pg::events::{self, Event};
use crate::pg::{Oid, wal, worker};
use std::cell::RefCell;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// What this transaction has done. A step that was rolled back to a savepoint costs a needless restart at most.
#[derive(Default)]
struct Pending {
    summons: bool,
    restarts: bool,
    drops_extension: Option<Oid>,
    /// Databases whose worker has been stopped for a drop.
    held: Vec<Oid>,
    settings_altered: Vec<Oid>,
}

thread_local! {
    static PENDING: RefCell<Option<Pending>> = const { RefCell::new(None) };
}

fn note(change: impl FnOnce(&mut Pending)) {
    PENDING.with_borrow_mut(|pending| change(pending.get_or_insert_default()));
}

pub fn listen() {
    events::listen(on_event);
}

/// The mappings have changed. With `restart`, the worker drops what it is doing to look at them.
pub fn call_worker_at_commit(restart: bool) {
    note(|pending| (pending.summons, pending.restarts) = (true, pending.restarts || restart));
}

pub fn has_uncommitted_mappings() -> bool {
    PENDING.with_borrow(|pending| pending.as_ref().is_some_and(|pending| pending.summons))
}

fn on_event(event: Event) {
    match event {
        Event::Committed(end) => {
            if let Some(pending) = PENDING.take() {
                settle(&pending);
            }
            if let Some((end, post)) =
                end.and_then(|end| Some((end, board::find(worker::database())?)))
            {
                post.note_commit(end);
            }
        }
        Event::Ended => {
            PENDING.take().into_iter().flat_map(|pending| pending.held).for_each(let_worker_start)
        }
        Event::Committing => {
            let dropped = PENDING.with_borrow(|pending| pending.as_ref()?.drops_extension);
            if dropped.is_some() && dropped != events::installed_extension() {
                stop_worker(worker::database());
                slot::drop_if_exists(worker::database());
            }
        }
        // DROP DATABASE removes an idle slot itself.
        Event::DroppingDatabase(database) => stop_worker(database),
        Event::DroppingExtension(extension) if Some(extension) == events::installed_extension() => {
            note(|pending| pending.drops_extension = Some(extension));
        }
        Event::DroppingExtension(_) => {}
        Event::SettingsAltered(database) => note(|pending| pending.settings_altered.push(database)),
    }
}

fn settle(pending: &Pending) {
    pending.held.iter().for_each(|&database| _ = board::vacate(database, |_| true));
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
fn stop_worker(database: Oid) {
    let Some(post) = board::find(database).filter(|_| !wal::is_recovering()) else { return };
    note(|pending| pending.held.push(database));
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
