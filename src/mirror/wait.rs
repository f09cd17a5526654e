//! Waiting for the graph to catch up.

use super::board::{self, Post};
use super::fault::Policy;
use super::{control, lifecycle, limits, status};
use crate::pg::wal::{self, Lsn};
use crate::pg::{Code, Error, backend, spi, worker};
use std::time::{Duration, Instant};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const INTERVAL: Duration = Duration::from_millis(100);

/// Returns once the checkpoint has been written past all that is committed now, and returns its position.
pub fn for_checkpoint(timeout: Duration) -> Lsn {
    require_primary();
    if lifecycle::has_uncommitted_mappings() {
        let warning = Error::new(
            Code::WARNING,
            "not_committed: this transaction's changes to the mirror are not waited for",
        );
        warning.hint("They take effect when it commits; wait after that.").warn();
    }
    // Not the last commit that a backend has reported: others can see a commit before that.
    let now = wal::inserted();
    let Some(post) = post() else { return now };
    wait(post, now, true, timeout);
    post.details().applied.filter(|_| is_ours(post)).unwrap_or(now)
}

/// Returns once the graph has all that a snapshot taken before the call can see.
pub fn for_visible() {
    require_primary();
    let now = wal::inserted();
    post().into_iter().for_each(|post| wait(post, now, true, Duration::MAX));
}

fn require_primary() {
    if backend::in_recovery() {
        Error::new(Code::PREREQUISITE, "not_primary: the mirror runs on the primary")
            .hint("Call this there.")
            .raise();
    }
}

/// Returns once the graph has every commit that has returned to its client. `None` if nothing is mirrored here.
pub fn for_commits() -> Option<&'static Post> {
    let post = Some(()).filter(|()| !backend::in_recovery()).and_then(|()| post())?;
    wait(post, post.last_commit(), false, DEFAULT_TIMEOUT);
    is_ours(post).then_some(post)
}

pub fn summon() -> &'static Post {
    board::summon(worker::database()).unwrap_or_else(|| {
        Error::new(
            Code::LIMIT,
            format!(
                "too_many_databases: a server mirrors at most {} databases",
                limits::databases()
            ),
        )
        .hint("Stop mirroring another database.")
        .raise()
    })
}

fn post() -> Option<&'static Post> {
    (board::find(worker::database()).is_some() || control::has_mappings()).then(summon)
}

/// A worker that finds nothing to mirror gives its post up.
fn is_ours(post: &Post) -> bool {
    board::find(worker::database()).is_some_and(|found| std::ptr::eq(found, post))
}

fn wait(post: &Post, position: Lsn, insist: bool, timeout: Duration) {
    let start = Instant::now();
    if position > wal::flushed() {
        wal::flush(position);
    }
    let ticket = post.ask(insist);
    let (mut next_look, mut waits) = (INTERVAL, 0);
    let failure = post.changed.wait_for(INTERVAL.min(timeout), || {
        let (is_refused, details) = (post.refused() >= ticket, post.details());
        if post.answered() >= ticket || !is_ours(post) {
            return Some(None);
        }
        if let Some(fault) =
            details.fault.filter(|fault| is_refused && fault.policy() != Policy::Retry)
        {
            return Some(Some(status::explain(&fault)));
        }
        if start.elapsed() > next_look {
            next_look += INTERVAL;
            // A database without mappings needs no worker, whether or not one can start.
            if details.pid == 0 && !control::has_mappings() && control::read().lineage.is_none() {
                return Some(None);
            }
            // A moment's wait may be for a slot that is all but made.
            waits = if details.is_awaiting_snapshot { waits + 1 } else { 0 };
            if waits > 10 && has_written() {
                let error = Error::new(
                    Code::MIRROR_TIMEOUT,
                    "mirror_timeout: a copy is waiting for this transaction to end",
                );
                return Some(Some(error.hint("Commit or roll back, then call again.")));
            }
        }
        // One who would wait for ever does so only while the mirror gets on.
        let timeout = if timeout == Duration::MAX && details.fault.is_some() {
            DEFAULT_TIMEOUT
        } else {
            timeout
        };
        (start.elapsed() >= timeout).then(|| Some(timed_out(post)))
    });
    if let Some(error) = failure {
        error.raise();
    }
}

fn has_written() -> bool {
    spi::catalog("SELECT pg_current_xact_id_if_assigned() IS NOT NULL").value()
}

fn timed_out(post: &Post) -> Error {
    let error =
        Error::new(Code::MIRROR_TIMEOUT, "mirror_timeout: the graph has not caught up in time");
    match post.details() {
        board::Details { fault: Some(fault), .. } => error.detail(status::detail(&fault)).hint(fault.reason.hint()),
        details if details.is_awaiting_snapshot => error.hint("A copy waits for older write transactions: see pg_stat_activity and pg_prepared_xacts."),
        _ => error.hint("See ramal.mirror_status and ramal.mirror_tables, and call ramal_wait() with a longer timeout."),
    }
}
