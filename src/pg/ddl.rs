//! Repeating on one table what DDL did to another.

use super::column::Column;
use super::relation::{Lock, Rel};
use super::tuple::Slot;
use super::value::Value;
use super::{Oid, compat, list, spi, text};
use pgrx::pg_sys::{self, Node, ffi::pg_guard_ffi_boundary};
use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

unsafe extern "C-unwind" {
    fn transformIndexStmt(
        table: Oid,
        statement: *mut pg_sys::IndexStmt,
        text: *const c_char,
    ) -> *mut pg_sys::IndexStmt;
}

/// # Safety
/// `sql` is one statement, whose parse node is a `T`.
unsafe fn parse<T>(sql: *const c_char) -> *mut T {
    // SAFETY: the caller's promise.
    unsafe { (*list::nth::<pg_sys::RawStmt>(pg_sys::pg_parse_query(sql), 1)).stmt.cast() }
}

/// Builds an index like `original`, but not unique, on a table with the same column names. It takes its name and
/// a further predicate from the CREATE INDEX in `template`, and as a btree also its first columns.
pub fn copy_index(original: Oid, table: Oid, template: &str) {
    // SAFETY: both texts are CREATE INDEX statements, and the trees are this function's own.
    unsafe {
        let definition = pg_sys::pg_get_indexdef_string(original);
        let (index, template) = (
            parse::<pg_sys::IndexStmt>(definition),
            &*parse::<pg_sys::IndexStmt>(text::to_server(template)),
        );
        let copy = &mut *index;
        (copy.idxname, copy.unique, copy.tableSpace) = (template.idxname, false, null_mut());
        if text::from_server(copy.accessMethod) == "btree" {
            copy.indexParams = pg_sys::list_concat(template.indexParams, copy.indexParams);
        }
        let conditions = list::of(
            [template.whereClause, copy.whereClause]
                .into_iter()
                .filter(|condition| !condition.is_null()),
        );
        copy.whereClause = match copy.whereClause.is_null() {
            true => template.whereClause,
            false => pg_sys::makeBoolExpr(pg_sys::BoolExprType::AND_EXPR, conditions, -1).cast(),
        };
        pg_sys::LockRelationOid(table, pg_sys::ShareLock as c_int);
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        compat::define_index(
            table,
            pg_guard_ffi_boundary(|| transformIndexStmt(table, index, definition)),
        );
        pg_sys::PopActiveSnapshot();
    }
}

/// Gives the same column of `other` the value that `ADD COLUMN … DEFAULT` gave the rows of `table` without a rewrite.
pub fn copy_missing_value(table: Rel, column: &Column, other: Oid) {
    if let Some(value) = missing_value(table.oid(), &column.name) {
        // SAFETY: both are C strings; the value is an array of one element, as the function expects.
        unsafe {
            pg_sys::SetAttrMissing(other, text::to_server(&column.name), text::to_server(&value))
        };
        super::backend::next_command();
    }
}

pub fn missing_value(table: Oid, column: &str) -> Option<String> {
    let sql = "SELECT attmissingval::text FROM pg_attribute WHERE attrelid = $1 AND attname = $2 AND atthasmissing";
    spi::catalog(sql).bind(table).bind(column).first(|row| row.get(0))
}

/// An `ALTER COLUMN … TYPE`.
pub struct Retyping {
    pub column: String,
    /// The raw USING expression, or null.
    using: *mut Node,
}

impl Retyping {
    /// # Safety
    /// `statement` is a utility statement that outlives the result.
    pub unsafe fn all_in(statement: *mut Node) -> Vec<Self> {
        // SAFETY: each cast follows its tag.
        unsafe {
            if (*statement).type_ != pg_sys::NodeTag::T_AlterTableStmt {
                return Vec::new();
            }
            list::pointers::<pg_sys::AlterTableCmd>(
                (*statement.cast::<pg_sys::AlterTableStmt>()).cmds,
            )
            .filter(|&command| (*command).subtype == pg_sys::AlterTableType::AT_AlterColumnType)
            .map(|command| Self {
                column: text::from_server((*command).name),
                using: (*(*command).def.cast::<pg_sys::ColumnDef>()).raw_default,
            })
            .collect()
        }
    }

    /// The conversion, for rows of `old`, which has the columns that the table named `alias` had.
    pub fn conversion(&self, old: Rel, alias: &str, new: &Column) -> Expression {
        // SAFETY: what ALTER TABLE does with its USING, on a copy of the tree.
        unsafe {
            let state = pg_sys::make_parsestate(null_mut());
            let alias = pg_sys::makeAlias(text::to_server(alias), null_mut());
            let item = pg_sys::addRangeTableEntryForRelation(
                state,
                old.raw(),
                Lock::Read as c_int,
                alias,
                false,
                true,
            );
            pg_sys::addNSItemToQuery(state, item, false, true, true);
            let value = match self.using.is_null() {
                true => pg_sys::colNameToVar(state, text::to_server(&self.column), false, -1),
                false => pg_sys::transformExpr(
                    state,
                    pg_sys::copyObjectImpl(self.using.cast()).cast(),
                    pg_sys::ParseExprKind::EXPR_KIND_ALTER_COL_TRANSFORM,
                ),
            };
            let (context, form) = (
                pg_sys::CoercionContext::COERCION_ASSIGNMENT,
                pg_sys::CoercionForm::COERCE_IMPLICIT_CAST,
            );
            let value = pg_sys::coerce_to_target_type(
                state,
                value,
                pg_sys::exprType(value),
                new.declared_type,
                new.modifier,
                context,
                form,
                -1,
            );
            assert!(!value.is_null(), "the cast that ALTER TABLE found");
            pg_sys::assign_expr_collations(state, value);
            Expression::new(value)
        }
    }
}

/// An expression over one row. It lives in the memory context that it was made in.
pub struct Expression {
    state: *mut pg_sys::ExprState,
    context: *mut pg_sys::ExprContext,
    inputs: *const pg_sys::Bitmapset,
}

impl Expression {
    unsafe fn new(expression: *mut Node) -> Self {
        // SAFETY: the caller passes a transformed expression.
        unsafe {
            let (executor, mut inputs) = (pg_sys::CreateExecutorState(), null_mut());
            pg_sys::pull_varattnos(expression, 1, &mut inputs);
            Self {
                inputs,
                state: pg_sys::ExecPrepareExpr(expression.cast(), executor),
                context: pg_sys::CreateStandaloneExprContext(),
            }
        }
    }

    /// Its default, identity or generation expression.
    pub fn default_of(table: Rel, column: &Column) -> Option<Self> {
        // SAFETY: the column is the table's.
        unsafe {
            let default = pg_sys::build_column_default(table.raw(), column.position as c_int + 1);
            (!default.is_null()).then(|| Self::new(default))
        }
    }

    pub fn reads(&self, column: &Column) -> bool {
        // SAFETY: the set lives as long as the expression. Its 0 is the whole row.
        unsafe { list::attribute_numbers(self.inputs) }
            .any(|number| number == 0 || number == column.position as i16 + 1)
    }

    /// The result is in the current memory context.
    pub fn evaluate(&self, row: Slot) -> Value {
        let mut null = false;
        // SAFETY: Postgres checks that the slot has the columns that the expression reads.
        unsafe {
            (*self.context).ecxt_scantuple = row.raw();
            let datum = pg_sys::ExecEvalExpr(self.state, self.context, &mut null);
            (!null).then_some(datum)
        }
    }
}
