//! What a utility statement is about to do, read from its parse tree.

use super::relation::Lock;
use super::{Oid, catalog, list, text};
use pgrx::pg_sys::{self, Node, NodeTag, ObjectType, RangeVar};
use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

pub enum Kind {
    /// Changes nothing itself; any query that it runs passes through the executor.
    Harmless,
    /// Touches only temporary objects.
    Temporary,
    /// Changes what the session will do later: a prepared statement, a held cursor.
    LeavesStateBehind,
    Notify,
    /// ANALYZE alone, of lasting tables.
    Analyze,
    /// Of a table, which is now locked.
    Copy {
        relation: Oid,
        columns: Vec<String>,
        is_from: bool,
    },
    /// Schemas, empty if not given, and names in turn.
    SetConstraints {
        names: Vec<String>,
        deferred: bool,
    },
    /// Anything else.
    Lasting,
}

#[derive(Clone, Copy)]
pub struct Utility(*mut Node);

impl Utility {
    /// # Safety
    /// The statement outlives the result.
    pub unsafe fn from_raw(statement: *mut Node) -> Self {
        Self(statement)
    }

    pub fn raw(self) -> *mut Node {
        self.0
    }

    fn node_tag(self) -> NodeTag {
        // SAFETY: the statement is live.
        unsafe { (*self.0).type_ }
    }

    /// # Safety
    /// `T` is the type that the tag stands for.
    unsafe fn get<'a, T>(self) -> &'a T {
        // SAFETY: the caller's promise.
        unsafe { &*self.0.cast() }
    }

    pub fn controls_transactions(self) -> bool {
        self.node_tag() == NodeTag::T_TransactionStmt
    }

    pub fn is_ddl(self) -> bool {
        // SAFETY: the statement is live.
        self.node_tag() == NodeTag::T_TruncateStmt
            || unsafe { pg_sys::GetCommandLogLevel(self.0) } == pg_sys::LogStmtLevel::LOGSTMT_DDL
    }

    pub fn sets_constraints(self) -> bool {
        self.node_tag() == NodeTag::T_ConstraintsSetStmt
    }

    pub fn is_copy(self) -> bool {
        self.node_tag() == NodeTag::T_CopyStmt
    }

    pub fn tag(self) -> String {
        // SAFETY: the statement is live, and a tag's name is a constant.
        unsafe { text::from_server(pg_sys::GetCommandTagName(pg_sys::CreateCommandTag(self.0))) }
    }

    pub fn drops_extension(self, name: &CStr) -> bool {
        // SAFETY: the cast follows the tag; extensions are named by plain strings.
        self.node_tag() == NodeTag::T_DropStmt
            && unsafe {
                let drop = self.get::<pg_sys::DropStmt>();
                drop.removeType == ObjectType::OBJECT_EXTENSION
                    && list::pointers::<pg_sys::String>(drop.objects)
                        .any(|named| CStr::from_ptr((*named).sval) == name)
            }
    }

    /// The columns that stop being generated.
    pub fn ungenerated_columns(self) -> Vec<String> {
        // SAFETY: the cast follows the tag, and this command names a column.
        unsafe {
            let commands = if self.node_tag() == NodeTag::T_AlterTableStmt {
                self.get::<pg_sys::AlterTableStmt>().cmds
            } else {
                null_mut()
            };
            let commands = list::pointers::<pg_sys::AlterTableCmd>(commands)
                .filter(|&command| (*command).subtype == pg_sys::AlterTableType::AT_DropExpression);
            commands.map(|command| text::from_server((*command).name)).collect()
        }
    }

    /// The old name and the new.
    pub fn renamed_column(self) -> Option<(String, String)> {
        // SAFETY: the cast follows the tag, and renaming a column takes both names.
        unsafe {
            let rename = (self.node_tag() == NodeTag::T_RenameStmt)
                .then(|| self.get::<pg_sys::RenameStmt>())?;
            [ObjectType::OBJECT_COLUMN, ObjectType::OBJECT_ATTRIBUTE]
                .contains(&rename.renameType)
                .then(|| (text::from_server(rename.subname), text::from_server(rename.newname)))
        }
    }

    pub fn kind(self) -> Kind {
        use NodeTag::*;
        let temporary_if =
            |is_temporary| if is_temporary { Kind::Temporary } else { Kind::Lasting };
        // SAFETY: each cast follows its tag.
        unsafe {
            match self.node_tag() {
                T_VariableSetStmt | T_VariableShowStmt | T_ExecuteStmt | T_FetchStmt
                | T_ClosePortalStmt | T_CallStmt | T_DoStmt | T_CheckPointStmt => Kind::Harmless,
                T_PrepareStmt | T_DeallocateStmt | T_DiscardStmt | T_ListenStmt
                | T_UnlistenStmt => Kind::LeavesStateBehind,
                T_DeclareCursorStmt
                    if self.get::<pg_sys::DeclareCursorStmt>().options
                        & pg_sys::CURSOR_OPT_HOLD as c_int
                        != 0 =>
                {
                    Kind::LeavesStateBehind
                }
                T_DeclareCursorStmt => Kind::Harmless,
                T_NotifyStmt => Kind::Notify,
                T_ExplainStmt => explained(self.get::<pg_sys::ExplainStmt>().query)
                    .map_or(Kind::Harmless, Self::kind),
                T_CopyStmt => copy(self.get()),
                T_ConstraintsSetStmt => {
                    let set = self.get::<pg_sys::ConstraintsSetStmt>();
                    let parts = list::pointers::<RangeVar>(set.constraints)
                        .flat_map(|name| [(*name).schemaname, (*name).relname]);
                    Kind::SetConstraints {
                        names: parts
                            .map(|part| {
                                part.as_ref().map_or(String::new(), |part| text::from_server(part))
                            })
                            .collect(),
                        deferred: set.deferred,
                    }
                }
                T_LockStmt if self.get::<pg_sys::LockStmt>().mode <= Lock::Write as c_int => {
                    Kind::Harmless
                }
                T_LockStmt => temporary_if(
                    list::pointers(self.get::<pg_sys::LockStmt>().relations).all(is_temporary),
                ),
                T_CreateStmt => {
                    let create = self.get::<pg_sys::CreateStmt>();
                    temporary_if(
                        will_be_temporary(create.relation)
                            && list::pointers(create.inhRelations).all(is_temporary),
                    )
                }
                T_CreateTableAsStmt => temporary_if(will_be_temporary(
                    (*self.get::<pg_sys::CreateTableAsStmt>().into).rel,
                )),
                T_ViewStmt => temporary_if(will_be_temporary(self.get::<pg_sys::ViewStmt>().view)),
                T_CreateSeqStmt => {
                    temporary_if(will_be_temporary(self.get::<pg_sys::CreateSeqStmt>().sequence))
                }
                T_CreateFunctionStmt => temporary_if(is_in_temporary_schema(
                    self.get::<pg_sys::CreateFunctionStmt>().funcname,
                )),
                T_AlterSeqStmt => {
                    temporary_if(is_temporary(self.get::<pg_sys::AlterSeqStmt>().sequence))
                }
                T_IndexStmt => temporary_if(is_temporary(self.get::<pg_sys::IndexStmt>().relation)),
                T_CreateTrigStmt => {
                    temporary_if(is_temporary(self.get::<pg_sys::CreateTrigStmt>().relation))
                }
                T_RenameStmt => {
                    temporary_if(is_temporary(self.get::<pg_sys::RenameStmt>().relation))
                }
                T_AlterTableStmt => {
                    let alter = self.get::<pg_sys::AlterTableStmt>();
                    let inherits = |command: *mut pg_sys::AlterTableCmd| {
                        (*command).subtype == pg_sys::AlterTableType::AT_AddInherit
                            && !is_temporary((*command).def.cast())
                    };
                    temporary_if(
                        is_temporary(alter.relation) && !list::pointers(alter.cmds).any(inherits),
                    )
                }
                T_TruncateStmt => temporary_if(
                    list::pointers(self.get::<pg_sys::TruncateStmt>().relations).all(is_temporary),
                ),
                T_VacuumStmt => {
                    let vacuum = self.get::<pg_sys::VacuumStmt>();
                    let tables = list::pointers::<pg_sys::VacuumRelation>(vacuum.rels);
                    match tables.len() > 0
                        && tables.into_iter().all(|table| is_temporary((*table).relation))
                    {
                        false if !vacuum.is_vacuumcmd => Kind::Analyze,
                        is_temporary => temporary_if(is_temporary),
                    }
                }
                T_DropStmt => temporary_if(drops_only_temporary(self.get())),
                _ => Kind::Lasting,
            }
        }
    }
}

/// EXPLAIN ANALYZE runs a CREATE TABLE AS without passing through the utility hook.
unsafe fn explained(query: *mut Node) -> Option<Utility> {
    // SAFETY: an analyzed EXPLAIN holds a query.
    unsafe {
        ((*query).type_ == NodeTag::T_Query)
            .then(|| (*query.cast::<pg_sys::Query>()).utilityStmt)
            .filter(|inner| !inner.is_null())
            .map(Utility)
    }
}

unsafe fn copy(copy: &pg_sys::CopyStmt) -> Kind {
    if copy.relation.is_null() {
        return Kind::Harmless;
    }
    let lock = if copy.is_from { Lock::Write } else { Lock::Read };
    // SAFETY: takes the lock that COPY is about to; columns are named by plain strings.
    unsafe {
        let relation =
            pg_sys::RangeVarGetRelidExtended(copy.relation, lock as c_int, 0, None, null_mut());
        Kind::Copy {
            relation,
            columns: list::pointers::<pg_sys::String>(copy.attlist)
                .map(|name| text::from_server((*name).sval))
                .collect(),
            is_from: copy.is_from,
        }
    }
}

/// Also true for a name that means nothing, so that Postgres says so itself. Should it come to mean a table in
/// between, the object access hook stops the statement.
fn is_temporary(name: *mut RangeVar) -> bool {
    super::backend::accept_changes();
    // SAFETY: the name is null or from a live statement. No one else can make or drop this session's temporary tables.
    let found = (!name.is_null()).then(|| unsafe {
        pg_sys::RangeVarGetRelidExtended(
            name,
            0,
            pg_sys::RVROption::RVR_MISSING_OK,
            None,
            null_mut(),
        )
    });
    found.is_some_and(|relation| catalog::class(relation).is_none_or(|class| class.temporary))
}

unsafe fn will_be_temporary(name: *mut RangeVar) -> bool {
    // SAFETY: the name is from a live statement.
    unsafe {
        (*name).relpersistence as u8 == pg_sys::RELPERSISTENCE_TEMP
            || (*name)
                .schemaname
                .as_ref()
                .is_some_and(|schema| CStr::from_ptr(schema) == c"pg_temp")
    }
}

unsafe fn is_in_temporary_schema(name: *mut pg_sys::List) -> bool {
    // SAFETY: a qualified name is a list of strings.
    unsafe {
        list::pointers::<pg_sys::String>(name)
            .rev()
            .nth(1)
            .is_some_and(|schema| CStr::from_ptr((*schema).sval) == c"pg_temp")
    }
}

unsafe fn drops_only_temporary(drop: &pg_sys::DropStmt) -> bool {
    use ObjectType::*;
    // SAFETY: each kind of object is named as the cast says.
    unsafe {
        list::pointers::<pg_sys::List>(drop.objects).all(|name| match drop.removeType {
            OBJECT_TABLE | OBJECT_VIEW | OBJECT_INDEX | OBJECT_SEQUENCE => {
                is_temporary(pg_sys::makeRangeVarFromNameList(name))
            }
            OBJECT_TRIGGER => is_temporary(pg_sys::makeRangeVarFromNameList(
                pg_sys::list_truncate(pg_sys::list_copy(name), (*name).length - 1),
            )),
            OBJECT_FUNCTION | OBJECT_PROCEDURE => {
                is_in_temporary_schema((*name.cast::<pg_sys::ObjectWithArgs>()).objname)
            }
            _ => false,
        })
    }
}
