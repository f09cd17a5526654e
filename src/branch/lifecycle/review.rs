//! Who may decide a proposal, and the digest that says which one was reviewed.

use crate::branch::diff::Diff;
use crate::branch::errors::denied;
use crate::branch::log::{Log, Op};
use crate::branch::record::Branch;
use crate::branch::report::{for_each_write, reading};
use crate::branch::rights;
use crate::pg::tuple::View;
use crate::pg::{Oid, identity, spi};
use openssl::sha::Sha256;

/// Changing roles within one login does not make a second person, unless a superuser is trying things out.
pub fn require_reviewer(branch: &Branch) {
    let (user, login) = (identity::current_user(), identity::session_user());
    if !rights::is_reviewer(user) {
        denied(
            "only a reviewer can decide a proposal",
            "GRANT EXECUTE ON FUNCTION ramal_approve makes a role a reviewer.",
        )
        .raise();
    }
    let sql = "SELECT proposed_by::oid, proposer_login::oid FROM ramal.branch
               WHERE id = $1 AND proposed_by IS NOT NULL";
    let proposers =
        spi::catalog(sql).bind(branch.id.0).first(|row| [row.get::<Oid>(0), row.get(1)]);
    let is_proposer = |[role, first_login]: [Oid; 2]| {
        role == user || !identity::is_superuser(login) && [role, first_login].contains(&login)
    };
    if proposers.is_some_and(is_proposer) {
        denied(
            "a proposal cannot be decided by its proposer",
            "Have another reviewer decide, or take it back with ramal_withdraw.",
        )
        .raise();
    }
}

/// No one approves what they could not have read.
pub fn require_full_view(branch: &Branch) {
    let sees_all = reading(branch, |branch, view, viewer| {
        let mut sees_all = true;
        for_each_write(&Log::open(branch.content, view), |_, statement, entry| {
            let (part, lens) = (statement.part(entry.step).1, viewer.lens(*entry.storage.table));
            let mut written = entry
                .storage
                .columns()
                .iter()
                .filter(|column| part.op == Op::Delete || part.gives(column));
            sees_all &= written.all(|column| lens.shows_column(column.position))
                && lens.shows(entry.written())
                && (part.op == Op::Insert || lens.shows(entry.old()));
        });
        Diff::of(branch, view).for_each(|change| {
            let lens = viewer.lens(*change.storage.table);
            let mut changed = change
                .before
                .zip(change.after)
                .into_iter()
                .flat_map(|(before, after)| change.storage.differences(before, after));
            let mut named = change.storage.key_columns();
            sees_all &= changed.all(|column| lens.shows_column(column.position))
                && named.all(|column| lens.shows_column(column.position));
            sees_all &=
                [change.before, change.after].into_iter().flatten().all(|row| lens.shows(row));
        });
        sees_all
    });
    if !sees_all {
        let hint =
            "It takes a reviewer who can SELECT every row and column that the branch writes.";
        denied(&format!("you cannot see all of proposal \"{}\"", branch.name), hint).raise();
    }
}

/// Covers all that a replay goes by. Settings go in by their id, as a digest of a secret could be guessed.
pub fn digest(branch: &Branch) -> String {
    let (log, mut hasher) = (Log::open(branch.content, View::now()), Sha256::new());
    let mut add = |bytes: &[u8]| {
        [&bytes.len().to_le_bytes()[..], bytes].iter().for_each(|bytes| hasher.update(bytes))
    };
    for transaction in log.transactions() {
        for statement in log.statements(Some(transaction.id)) {
            add(format!(
                "{:?}",
                (
                    transaction.id,
                    transaction.actor,
                    statement.actor,
                    statement.settings,
                    statement.nested
                )
            )
            .as_bytes());
            for part in &statement.parts {
                add(format!(
                    "{:?}",
                    (
                        part.step,
                        part.op.name(),
                        &part.action,
                        part.target,
                        &part.assigned,
                        part.checked_as
                    )
                )
                .as_bytes());
            }
        }
    }
    log.for_each_entry(|_, entry| {
        add(format!(
            "{:?}",
            (entry.seq, entry.step, entry.storage.table.oid(), entry.outcome as u8)
        )
        .as_bytes());
        for (row, column) in [entry.old(), &entry.input, entry.written()]
            .into_iter()
            .flat_map(|row| entry.storage.columns().iter().map(move |column| (row, column)))
        {
            add(&[row[column.position].is_some().into()]);
            row[column.position].iter().for_each(|datum| add(column.bytes(datum)));
        }
    });
    hasher.finish()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}
