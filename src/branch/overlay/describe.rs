//! Reads from a statement's plan what the log needs in order to run it again.

use crate::branch::errors::unsupported;
use crate::branch::log::{Op, Part, recorder};
use crate::branch::record::Branch;
use crate::branch::scope::{self, Scope};
use crate::pg::relation::{Lock, Open};
use crate::pg::{Oid, catalog, compat, list};
use pgrx::pg_sys::{self, CmdType, ModifyTableState, PlannedStmt, RangeTblEntry};
use std::ffi::c_int;

/// What the log needs to know of a statement.
#[derive(Default)]
pub struct Logged {
    parts: Vec<(usize, Part)>,
    has_statement_triggers: bool,
    /// A target outside the branch, whose triggers could write inside it.
    outside_with_triggers: Option<Oid>,
}

impl Logged {
    /// `parts` is called only for a target within the branch.
    pub fn add(&mut self, node: usize, target: Oid, parts: impl FnOnce() -> Vec<Part>) {
        let triggers_of =
            |table| Open::pin(table).map(|table| table.triggers()).unwrap_or_default();
        let is_inside =
            matches!(scope::of(target), Scope::Table | Scope::Partitioned | Scope::View);
        let tables =
            if is_inside { vec![target] } else { catalog::with_descendants(target, Lock::Read) };
        let triggers: Vec<_> = tables.iter().copied().flat_map(triggers_of).collect();
        let mut users = triggers.iter().filter(|trigger| !trigger.internal);
        match scope::of(target) {
            _ if is_inside => {
                self.has_statement_triggers |= users.any(|trigger| trigger.is_per_statement());
                self.parts.extend(parts().into_iter().map(|part| (node, part)));
            }
            scope => {
                if scope == Scope::Passthrough && triggers.iter().any(|trigger| trigger.internal) {
                    tables.into_iter().for_each(scope::refuse_keys_across);
                }
                if users.clone().any(|trigger| trigger.deferrable) {
                    unsupported(&format!(
                        "writing {}, whose deferrable trigger no merge would run again,",
                        catalog::display_name(target)
                    ))
                    .raise();
                }
                self.outside_with_triggers =
                    users.next().map(|_| target).or(self.outside_with_triggers);
            }
        }
    }

    pub fn begin(self, owner: usize, branch: &Branch) {
        if let Some(target) = self.outside_with_triggers.filter(|_| !self.parts.is_empty()) {
            unsupported(&format!(
                "writing both {}, which has triggers, and a table of the branch in one statement",
                catalog::display_name(target)
            ))
            .hint("Use two statements.")
            .raise();
        }
        recorder::begin(owner, branch.content, self.parts, self.has_statement_triggers);
    }
}

pub unsafe fn describe(plan: *mut PlannedStmt, writer: &ModifyTableState, logged: &mut Logged) {
    // SAFETY: the caller passes an initialized node of this plan.
    unsafe {
        let node = &*writer.ps.plan.cast::<pg_sys::ModifyTable>();
        let entry = list::nth::<RangeTblEntry>((*plan).rtable, node.nominalRelation as usize);
        let (target, rights) = ((*entry).relid, &*compat::plan_permissions(plan, entry));
        let (action, ops): (&str, &[Op]) = match writer.operation {
            CmdType::CMD_INSERT
                if node.onConflictAction == pg_sys::OnConflictAction::ONCONFLICT_UPDATE =>
            {
                ("INSERT", &[Op::Insert, Op::Update])
            }
            CmdType::CMD_INSERT => ("INSERT", &[Op::Insert]),
            CmdType::CMD_UPDATE => ("UPDATE", &[Op::Update]),
            CmdType::CMD_DELETE => ("DELETE", &[Op::Delete]),
            _ => ("MERGE", &Op::ALL),
        };
        let is_possible = |op: &&Op| {
            writer.operation != CmdType::CMD_MERGE
                || writer.mt_merge_subcommands & 1 << **op as c_int != 0
        };
        let part = |&op: &Op| {
            let columns =
                [rights.insertedCols, rights.updatedCols, std::ptr::null_mut()][op as usize];
            let assigned = list::attribute_numbers(columns)
                .map(|number| catalog::column_name(target, number))
                .collect();
            let checked_as = Some(rights.checkAsUser).filter(|&role| role != Oid::INVALID);
            // MERGE reads the table, but does not apply SELECT policies to what it inserts.
            let selects = compat::requires(rights, pg_sys::ACL_SELECT)
                && (op, writer.operation) != (Op::Insert, CmdType::CMD_MERGE);
            Part {
                checked_as,
                via: view_written(plan, target),
                selects,
                ..Part::new(op, action, Some(target), assigned)
            }
        };
        logged.add(std::ptr::from_ref(writer) as usize, target, || {
            ops.iter().filter(is_possible).map(part).collect()
        });
    }
}

/// The view on which the statement's own role needed the right to write.
unsafe fn view_written(plan: *mut PlannedStmt, target: Oid) -> Option<Oid> {
    const WRITES: u32 = pg_sys::ACL_INSERT | pg_sys::ACL_UPDATE | pg_sys::ACL_DELETE;
    // SAFETY: the caller passes a live plan.
    unsafe {
        let views = list::pointers::<RangeTblEntry>((*plan).rtable).filter(|&entry| {
            (*entry).relkind as u8 == pg_sys::RELKIND_VIEW && (*entry).relid != target
        });
        let is_written = |&entry: &*mut RangeTblEntry| {
            compat::plan_permissions(plan, entry).as_ref().is_some_and(|rights| {
                compat::requires(rights, WRITES) && rights.checkAsUser == Oid::INVALID
            })
        };
        views
            .filter(is_written)
            .map(|entry| (*entry).relid)
            .find(|&view| scope::of(view) == Scope::View)
    }
}
