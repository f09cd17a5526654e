//! Ending a branch's time as an open one, other than by a merge: discarding, proposing and rejecting it.

mod review;

pub use review::{require_full_view, require_reviewer};

use super::record::{Branch, Status, check_note};
use super::{claim, cleanup, overlay, session};
use crate::pg::{backend, identity};

/// Claims the branch for this transaction, and ends the transaction's own work in it.
pub fn hold(branch: &Branch, allowed: &[Status]) -> claim::Held {
    let branch = claim::take(branch);
    branch.require(allowed);
    if overlay::is_active_in(&branch) {
        overlay::settle();
        overlay::step_aside();
    }
    backend::next_command();
    branch
}

pub fn leave_if_in(branch: &Branch) {
    if session::is_in(branch) {
        session::leave_ended(branch);
    }
}

pub fn discard(branch: &Branch) {
    let branch = hold(branch, &[Status::Open, Status::Proposed]);
    cleanup::erase(branch.content);
    branch.finish(Status::Discarded, None, false);
    leave_if_in(&branch);
}

pub fn propose(branch: &Branch, reason: Option<&str>) -> String {
    let branch = hold(branch, &[Status::Open]);
    check_note("reason", reason);
    let digest = review::digest(&branch);
    let sql = "UPDATE ramal.branch SET status = 'proposed', digest = $2, proposed_by = $3,
               proposer_login = $4, proposed_at = now(), proposal_reason = $5 WHERE id = $1";
    branch.update(sql, |query| {
        query
            .bind(&digest)
            .bind(identity::current_user())
            .bind(identity::session_user())
            .bind(reason)
    });
    leave_if_in(&branch);
    digest
}

pub fn withdraw(branch: &Branch) {
    let sql = "UPDATE ramal.branch SET status = 'open', digest = NULL, proposed_by = NULL,
               proposer_login = NULL, proposed_at = NULL, proposal_reason = NULL WHERE id = $1";
    hold(branch, &[Status::Proposed]).update(sql, |query| query);
}

pub fn reject(branch: &Branch, reason: Option<&str>) {
    require_reviewer(branch);
    let branch = hold(branch, &[Status::Proposed]);
    cleanup::after_finishing(branch.content, true, &Default::default());
    branch.finish(Status::Rejected, reason, false);
    leave_if_in(&branch);
}
