//! Which side a session wants to be on: the setting `ramal.branch`, and what overrides it.

use super::errors::{not_found, not_open};
use super::record::{Branch, BranchId, Content, FINISHED_HINT, MAIN, Status, is_main};
use super::{claim, rights};
use crate::pg::backend::{self, Local};
use crate::pg::{Code, Error, Oid, identity, settings, text, two_phase};
use std::cell::{Cell, RefCell};
use std::ffi::CStr;
use std::rc::Rc;

pub const SETTING: &CStr = c"ramal.branch";

/// Where a statement's reads and writes go.
#[derive(Clone)]
pub enum Side {
    Main,
    Branch(Rc<Branch>),
    /// Main, while a merge replays. What lands is recorded under this content, if any.
    Replay(Option<Content>),
}

/// The branch that the name meant when it was chosen, so that a session never drifts into a namesake.
struct Choice {
    name: String,
    id: BranchId,
    role: Oid,
}

/// The setting's value in the server's encoding; empty for main.
static SELECTED: Local<RefCell<Vec<u8>>> = Local::new(Vec::new());
static CHOICE: Local<RefCell<Option<Choice>>> = Local::new(None);
static FORCED: Local<RefCell<Option<Side>>> = Local::new(None);
static PLANNED_ON_MAIN: Local<Cell<bool>> = Local::cell(false);

pub fn note_selection(name: &[u8]) {
    let mut selected = SELECTED.borrow_mut();
    selected.clear();
    if !is_main(name) {
        selected.extend(name);
        drop_main_plans();
    }
}

/// A `SET` chooses anew, even if the name stays the same.
pub fn note_new_choice() {
    CHOICE.take();
}

pub fn note_plan_for_main() {
    PLANNED_ON_MAIN.set(true);
}

/// Plans for a branch serve main too, but those for main track no reads and send notifications.
fn drop_main_plans() {
    if PLANNED_ON_MAIN.replace(false) {
        settings::reset_cached_plans();
    }
}

pub fn selects(name: &[u8]) -> bool {
    let selected = SELECTED.borrow();
    if is_main(name) { selected.is_empty() } else { *selected == name }
}

pub fn selected() -> Option<String> {
    let selected = SELECTED.borrow();
    (!selected.is_empty()).then(|| text::decode(&selected))
}

pub fn forced() -> Option<Side> {
    FORCED.borrow().clone()
}

#[inline]
pub fn is_plainly_on_main() -> bool {
    SELECTED.borrow().is_empty() && FORCED.borrow().is_none()
}

pub fn in_branch() -> bool {
    forced().map_or(!SELECTED.borrow().is_empty(), |side| matches!(side, Side::Branch(_)))
}

pub fn current_name() -> String {
    match forced() {
        Some(Side::Branch(branch)) => branch.name.clone(),
        Some(_) => MAIN.to_owned(),
        None => selected().unwrap_or_else(|| MAIN.to_owned()),
    }
}

/// Puts the session on `side` while `body` runs, whatever the setting says.
pub fn force<T>(side: Side, body: impl FnOnce() -> T) -> T {
    settings::scoped(|| {
        let choice = CHOICE.take();
        settings::set(
            "ramal.branch",
            if let Side::Branch(branch) = &side { &branch.name } else { MAIN },
        );
        CHOICE.replace(choice);
        let _restore =
            scopeguard::guard(FORCED.replace(Some(side)), |was| drop(FORCED.replace(was)));
        body()
    })
}

/// Checks that the selected branch can be used, and keeps claimants out until the transaction ends.
pub fn admit(name: &str) -> Rc<Branch> {
    backend::accept_changes();
    let branch = Branch::named(name).unwrap_or_else(|| not_found(name).raise());
    if backend::is_parallel_worker() {
        return branch;
    }
    let chosen = CHOICE
        .borrow()
        .as_ref()
        .filter(|choice| choice.name == name)
        .map(|choice| (choice.id, choice.role));
    let role = match chosen {
        Some((id, _)) if id != branch.id => not_open(name, "has finished", FINISHED_HINT).raise(),
        Some((_, role)) => Some(role).filter(|&role| rights::may_read(role, &branch)),
        None => entitled_role(&branch),
    };
    let role = role.unwrap_or_else(|| not_found(name).raise());
    if chosen.is_none() {
        choose(&branch, role);
    }
    let branch = claim::share(branch);
    branch.require(&[Status::Open, Status::Proposed]);
    branch
}

/// An application may log in as the branch's owner and then `SET ROLE`. A superuser who does so means to be limited.
fn entitled_role(branch: &Branch) -> Option<Oid> {
    let login = Some(identity::session_user())
        .filter(|&login| login == branch.owner || !identity::is_superuser(login));
    [Some(identity::outer_user()), login]
        .into_iter()
        .flatten()
        .find(|&role| rights::may_read(role, branch))
}

fn choose(branch: &Branch, role: Oid) {
    CHOICE.replace(Some(Choice { name: branch.name.clone(), id: branch.id, role }));
}

/// No rollback undoes this, unless it is `local`: a session must never slip onto main.
pub fn enter(branch: &Branch, local: bool) {
    let set = if local { settings::set_for_transaction } else { settings::set_for_good };
    set("ramal.branch", &branch.name);
    choose(branch, identity::current_user());
}

/// A rollback undoes this.
pub fn leave(local: bool) {
    let set = if local { settings::set_for_transaction } else { settings::set_for_session };
    set("ramal.branch", MAIN);
}

/// Returns to main from a branch that this transaction has ended, for as long as the session had chosen it.
pub fn leave_ended(branch: &Branch) {
    let local = settings::after_commit(SETTING) != branch.name;
    leave(local);
    // Postgres keeps a prepared transaction's settings, and tells this session nothing of its rollback.
    if !local {
        let message =
            "unsupported: cannot PREPARE a transaction that has ended its session's branch";
        let hint = "Leave the branch first, with SELECT ramal_checkout('main').";
        two_phase::forbid(Error::new(Code::UNSUPPORTED, message).hint(hint));
    }
}

pub fn is_in(branch: &Branch) -> bool {
    SELECTED.borrow().as_slice() == branch.name.as_bytes() && branch.name.is_ascii()
        || selected().is_some_and(|name| name == branch.name)
}
