//! The ways out of a halt: trying again, and copying afresh.

use super::{begin_change, raise_generation, require_owned};
use crate::mirror::fault::Reason;
use crate::mirror::{control, lifecycle, status};
use crate::pg::Oid;

pub fn resume() {
    lifecycle::forbid_prepare("resumed the mirror");
    let is_halted = control::read().halt.is_some();
    control::resume();
    lifecycle::call_worker_at_commit(is_halted);
}

pub fn resync(relation: Option<Oid>, take_over: bool) {
    relation.into_iter().for_each(require_owned);
    lifecycle::forbid_prepare("asked for a resync");
    begin_change(true);
    let halt = control::read()
        .halt
        .filter(|halt| halt.reason.doubts_ownership() || halt.reason == Reason::CheckpointBehind);
    if let Some(halt) = halt.filter(|halt| halt.reason.doubts_ownership() && !take_over) {
        status::explain(&halt).raise();
    }
    raise_generation(relation.map(|relation| vec![relation]));
    // No one table can mend a checkpoint.
    if control::has_mappings() && (relation.is_none() || take_over || halt.is_some()) {
        control::request_resync(take_over);
    }
    control::resume();
}
