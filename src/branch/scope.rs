//! Which relations a branch covers, and the tables that are exempt by choice.

use super::confinement;
use super::errors::{bad_argument, denied};
use super::schema::{self, Cache};
use crate::pg::relation::{Lock, Open};
use crate::pg::tuple::View;
use crate::pg::value::ToSql;
use crate::pg::{Code, Error, Oid, backend, catalog, identity, spi};
use pgrx::pg_sys::{
    RELKIND_FOREIGN_TABLE, RELKIND_PARTITIONED_TABLE, RELKIND_RELATION, RELKIND_VIEW,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Table,
    Partitioned,
    View,
    Foreign,
    Passthrough,
    Temporary,
    Catalog,
    /// One of ramal's own tables.
    Own,
    /// An index, a sequence, a materialized view, a TOAST table, or nothing at all.
    Other,
}

impl Scope {
    /// Whether a statement on it depends on the session's branch.
    pub fn differs_by_branch(self) -> bool {
        matches!(self, Self::Table | Self::Partitioned | Self::Foreign)
    }
}

static SCOPES: Cache<Oid, Scope> = Cache::new();

pub fn forget(relation: Option<Oid>) {
    match relation {
        Some(relation) if !schema::concerns(Some(relation), |schema| schema.passthrough.oid) => {
            SCOPES.remove(&relation)
        }
        _ => SCOPES.clear(),
    }
}

pub fn of(relation: Oid) -> Scope {
    if catalog::is_builtin(relation) {
        Scope::Catalog
    } else {
        SCOPES.get(relation, |&relation| classify(relation))
    }
}

fn classify(relation: Oid) -> Scope {
    let Some(class) = catalog::class(relation) else { return Scope::Other };
    let schema = schema::find();
    let passes_through = || {
        let Some(schema) = schema else { return false };
        let listed = schema.passthrough.read();
        catalog::with_ancestors(relation)
            .iter()
            .any(|table| listed.has(View::now(), &[table.to_sql()]))
    };
    match class.kind {
        _ if class.temporary => Scope::Temporary,
        _ if schema.is_some_and(|schema| [schema.own, schema.store].contains(&class.schema)) => {
            Scope::Own
        }
        RELKIND_RELATION | RELKIND_PARTITIONED_TABLE if passes_through() => Scope::Passthrough,
        RELKIND_RELATION => Scope::Table,
        RELKIND_PARTITIONED_TABLE => Scope::Partitioned,
        RELKIND_VIEW => Scope::View,
        RELKIND_FOREIGN_TABLE => Scope::Foreign,
        _ => Scope::Other,
    }
}

pub fn set_passthrough(relation: Oid, enabled: bool) {
    confinement::refuse("change which tables pass through");
    // Waits for the transactions that are using it as it was.
    let tables = catalog::with_descendants(relation, Lock::Exclusive);
    let is_table = matches!(of(relation), Scope::Table | Scope::Partitioned | Scope::Passthrough);
    let table = Open::pin(relation).filter(|table| is_table && !table.is_partition());
    let table = table.unwrap_or_else(|| {
        bad_argument(
            &format!("{} cannot pass through", catalog::display_name(relation)),
            "Name an ordinary or a partitioned table.",
        )
        .raise()
    });
    if !identity::has_privileges_of(identity::current_user(), table.owner()) {
        denied(
            &format!("only its owner can have {} pass through", table.name()),
            "Ask the table's owner.",
        )
        .raise();
    }
    if enabled {
        refuse_if_written(&table.name(), &tables);
        spi::catalog("INSERT INTO ramal.passthrough VALUES ($1) ON CONFLICT DO NOTHING")
            .bind(relation)
            .run();
    } else {
        spi::catalog("DELETE FROM ramal.passthrough WHERE relation = $1").bind(relation).run();
    }
    backend::announce_change(schema::get().passthrough.oid);
}

fn refuse_if_written(name: &str, tables: &[Oid]) {
    let sql =
        "SELECT count(DISTINCT content) FROM ramal.branch_table JOIN ramal.branch USING (content)
               WHERE relation::oid = ANY ($1) AND written AND status IN ('open', 'proposed')";
    let writers: i64 = spi::catalog(sql).bind(tables).value();
    if writers > 0 {
        Error::new(
            Code::PREREQUISITE,
            format!("in_use: {writers} unfinished branches have written {name}"),
        )
        .hint("Merge or discard them first: they would no longer see their own changes.")
        .raise();
    }
}

/// A foreign key between a real write and a branch's rows would be checked against one side and hold on neither.
pub fn refuse_keys_across(relation: Oid) {
    let sql = "SELECT conname::text, CASE conrelid WHEN $1 THEN confrelid ELSE conrelid END FROM pg_constraint
               WHERE oid IN (SELECT tgconstraint FROM pg_trigger WHERE tgrelid = $1) AND contype = 'f'";
    let keys =
        spi::catalog(sql).bind(relation).rows(|row| (row.get::<String>(0), row.get::<Oid>(1)));
    if let Some((key, other)) = keys.iter().find(|(_, other)| of(*other) != Scope::Passthrough) {
        let (table, other) = (catalog::display_name(relation), catalog::display_name(*other));
        Error::new(Code::UNSUPPORTED, format!("unsupported: {table} passes through, but foreign key \"{key}\" ties it to {other}, which does not"))
            .hint("Have both tables pass through or neither, or drop the foreign key.")
            .raise();
    }
}
