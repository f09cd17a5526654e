//! What the worker keeps an eye on whatever it is doing: requests, settings, locks, and the WAL that it holds back.

use super::board::{self, Phase, Post};
use super::control;
use super::decode::{self, slot};
use super::fault::{Reason, Result};
use super::settings::{self, Settings};
use crate::pg::backend::Local;
use crate::pg::worker::{self as process, transaction};
use crate::pg::{Code, Error, Oid, wal};
use std::cell::RefCell;
use std::sync::atomic::Ordering::SeqCst;

/// The database's name, and the settings that the present attempt began with.
static IN_USE: Local<RefCell<(String, Option<Settings>)>> = Local::new((String::new(), None));

/// The settings for a new attempt, which ends if they change.
pub fn adopt_settings() -> Result<Settings> {
    let name = transaction(control::database_name);
    let settings = Settings::current(&name);
    IN_USE.replace((name, settings.clone().ok()));
    settings
}

/// Whether the attempt that has just failed was asked to end, or had settings that are no longer in force.
pub fn is_superseded(post: &Post) -> bool {
    process::reload_settings(false);
    is_called_off(post) || have_settings_changed()
}

fn is_called_off(post: &Post) -> bool {
    post.must_restart.load(SeqCst) || post.must_exit.load(SeqCst)
}

fn have_settings_changed() -> bool {
    let (name, in_use) = &*IN_USE.borrow();
    Settings::current(name).ok() != *in_use
}

/// Ends the present attempt if something matters more.
pub fn attend() -> Result<()> {
    let Some(post) = board::find(process::database()) else { return Ok(()) };
    let is_reconfigured = process::reload_settings(false) && have_settings_changed();
    let is_stuck =
        || post.details().phase == Phase::Failing && retains_too_much(process::database());
    if is_called_off(post) || is_reconfigured || decode::is_in_the_way() || is_stuck() {
        return Err(Reason::Interrupted.into());
    }
    Ok(())
}

pub fn retains_too_much(database: Oid) -> bool {
    slot::state(database).is_some_and(|slot| {
        slot.is_valid && wal::flushed().bytes_since(slot.restart) > settings::max_retained_wal()
    })
}

/// Drops the slot of a mirror that cannot go on before its WAL fills the disk.
pub fn guard_disk() {
    let database = process::database();
    if board::find(database).is_some_and(|post| post.details().phase == Phase::Failing)
        && retains_too_much(database)
    {
        transaction(|| {
            // A slot that does not vouch for the checkpoint has nothing to pass on.
            if control::extension().is_some()
                && !control::read().halt.is_some_and(|halt| halt.reason.doubts_ownership())
            {
                control::release(wal::flushed());
            }
        });
        give_up_slot(database);
    }
}

pub fn give_up_slot(database: Oid) {
    let message = format!(
        "slot_dropped: replication slot \"{}\" passed ramal.max_retained_wal",
        slot::name(database)
    );
    Error::new(Code::WARNING, message)
        .hint("The mirror copies everything afresh once it can go on.")
        .warn();
    slot::drop_if_exists(database);
}
