//! Getting a table ready for a statement: checking that the side allows it, and patching it.

use super::{side, table};
use crate::branch::errors::{denied, not_open, unsupported};
use crate::branch::record::{Branch, Status};
use crate::branch::scope::{self, Scope};
use crate::branch::session::Side;
use crate::branch::storage::Storage;
use crate::branch::touched;
use crate::branch::{claim, confinement, publication};
use crate::pg::relation::Lock;
use crate::pg::{Oid, backend, catalog, identity};

/// `pg_write_all_data`, or a grant made by mistake, must not let anyone forge a log.
pub fn protect_own_table(relation: Oid) {
    if scope::of(relation) == Scope::Own && !identity::is_superuser(identity::current_user()) {
        denied("only ramal writes its own tables", "Use ramal's functions.").raise();
    }
}

pub fn check_write_on_main(mut relations: impl Iterator<Item = Oid>) {
    let Some(first) = relations.next() else { return };
    side::note_write();
    let is_lasting = |relation| !matches!(scope::of(relation), Scope::Temporary | Scope::Own);
    if confinement::applies() && std::iter::once(first).chain(relations).any(is_lasting) {
        confinement::refuse("write or lock rows on main");
    }
}

pub fn check_write_in_branch(branch: &Branch, mut relations: impl Iterator<Item = Oid>) {
    side::note_write();
    if relations
        .any(|relation| !matches!(scope::of(relation), Scope::Temporary | Scope::Passthrough))
    {
        if branch.status == Status::Proposed {
            not_open(
                &branch.name,
                "is proposed, and so read-only",
                "ramal_withdraw opens it again.",
            )
            .raise();
        }
        claim::refuse_if_held(branch);
        publication::refuse_if_published();
    }
}

/// Patches the tables that have rows of the branch, and says whether there are any.
pub fn prepare_reading(branch: &Branch, relations: &[Oid]) -> bool {
    let always =
        backend::is_serializable() && !backend::in_recovery() && !backend::in_parallel_mode();
    let all_written = (relations.len() > 8).then(|| touched::written(branch.content));
    let is_written = |relation: Oid| match &all_written {
        Some(written) => {
            written.binary_search_by_key(&relation.to_u32(), |written| written.to_u32()).is_ok()
        }
        None => Storage::exists(relation) && touched::is_written(branch.content, relation),
    };
    let mut overlaid = false;
    for &relation in relations.iter().filter(|&&relation| scope::of(relation) == Scope::Table) {
        if table::find(relation).is_some_and(table::Table::is_overlaid)
            || always
            || is_written(relation)
        {
            table::patch(relation, branch.content, false).storage();
            overlaid = true;
        }
    }
    overlaid
}

/// Lets a scan that is no part of a query see the current side's rows of a table that the caller has locked.
pub fn expose(relation: Oid) {
    if let Side::Branch(branch) = side::active() {
        prepare_reading(&branch, &[relation]);
    }
}

pub fn prepare_locking(branch: &Branch, relation: Oid) {
    match scope::of(relation) {
        Scope::Table => _ = table::patch(relation, branch.content, false),
        Scope::Foreign | Scope::Catalog => {
            unsupported(&format!("locking rows of {}", catalog::display_name(relation))).raise()
        }
        _ => {}
    }
}

/// For a relation that the statement has locked and is about to write.
pub fn prepare_target(relation: Oid, upserts: bool) {
    match (side::active(), scope::of(relation)) {
        (Side::Replay(Some(landed)), Scope::Table) => _ = table::patch(relation, landed, true),
        (Side::Branch(branch), Scope::Table | Scope::View) => {
            let table = table::patch(relation, branch.content, false);
            // It looks for a conflict before it writes, and must see the rows of transactions under way.
            if upserts {
                table.storage();
            }
        }
        (Side::Branch(_), Scope::Foreign | Scope::Catalog) => {
            unsupported(&format!("writing {}", catalog::display_name(relation))).raise()
        }
        _ => {}
    }
}

pub fn prepare_all_partitions(root: Oid) {
    catalog::with_descendants(root, Lock::Write)
        .into_iter()
        .for_each(|relation| prepare_target(relation, false));
}
