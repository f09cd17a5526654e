//! Rebasing: the log is replayed into a new branch over main as it is now, which then takes the old one's place.
//! So triggers, cascades and constraints all have their say again.

use super::check::{Check, Purpose, refuse_if_broken};
use super::replay::{Authority, replay};
use super::resolve::{Prefer, resolve};
use super::stale;
use crate::branch::log::{self, Log};
use crate::branch::record::{Branch, Content, Status};
use crate::branch::session::Side;
use crate::branch::{claim, cleanup, confinement, fingerprint, lifecycle, overlay};
use crate::pg::tuple::View;

pub fn rebase(branch: &Branch, prefer: Option<Prefer>) {
    claim::refuse_if_held(branch);
    let branch = lifecycle::hold(branch, &[Status::Open]);
    if prefer != Some(Prefer::Main) {
        refuse_if_broken(&branch);
    }
    overlay::settle();
    let rebuilt = Content::new();
    let resolutions = overlay::looking_at_main(|| {
        // Nothing is locked, so each row that was judged is kept as read: if it moves before the replay, it is stale.
        let check = Check::new(&branch, Purpose::Rebase);
        let mut stale = check.run(&log::shapes(branch.content), |storage, row| {
            fingerprint::keep(storage, rebuilt, 0, row)
        });
        // A confined role's branch goes to a reviewer.
        if !stale.is_empty() && !confinement::applies() {
            super::require_say_over_writes(&branch);
        }
        let resolutions = resolve(&Log::open(branch.content, View::now()), &mut stale, prefer);
        stale::refuse_conflicts(&branch, &stale);
        resolutions
    });
    let authority = Authority { actor: None, authorize: true };
    overlay::on_side(Side::Branch(branch.building(rebuilt)), || {
        replay(branch.content, Some(rebuilt), resolutions, authority)
    });
    cleanup::erase(branch.content);
    branch.update("UPDATE ramal.branch SET content = $2, problem = NULL WHERE id = $1", |query| {
        query.bind(rebuilt)
    });
}
