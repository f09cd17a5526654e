//! Commands that concern a database's background worker, and renames that concern its mappings.

use super::access_hook::{self, Access};
use super::backend::Local;
use super::function::Call;
use super::utility_hook::{self, Invocation};
use super::{Oid, boundary, compat, identity, list, text};
use pgrx::pg_sys::{self, Node, NodeTag, ObjectAccessType, ObjectType};
use std::cell::Cell;
use std::ffi::CStr;

/// Each comes once the caller is known to have the right, and before Postgres looks for other connections.
pub enum Event {
    DroppingDatabase(Oid),
    /// It is about to be renamed, moved or used as a template.
    NeedsDatabaseAlone(Oid),
    DroppingExtension(Oid),
    /// `ALTER DATABASE … SET`, or `ALTER ROLE … SET` for the workers' role. An invalid OID means every database.
    SettingsAltered(Oid),
}

/// `pg_db_role_setting`, which pg_sys does not name.
const DB_ROLE_SETTING: Oid = Oid::from_u32(2964);

static LISTENER: Local<Cell<fn(Event)>> = Local::cell(drop);

/// Call once, while the library is being preloaded.
pub fn listen(listener: fn(Event)) {
    LISTENER.set(listener);
    access_hook::watch(on_access);
    utility_hook::watch(on_utility);
}

fn tell(event: Event) {
    boundary(|| LISTENER.get()(event));
}

fn on_access(access: &Access) {
    let object = access.object;
    match (access.kind, access.class) {
        (ObjectAccessType::OAT_DROP, pg_sys::DatabaseRelationId) => {
            tell(Event::DroppingDatabase(object))
        }
        (ObjectAccessType::OAT_DROP, pg_sys::ExtensionRelationId) => {
            tell(Event::DroppingExtension(object))
        }
        (_, DB_ROLE_SETTING)
            if matches!(access.second_id(), Some(Oid::INVALID | identity::OWNER)) =>
        {
            tell(Event::SettingsAltered(object))
        }
        _ => {}
    }
}

unsafe fn on_utility(mut invocation: Invocation) {
    let plan = invocation.plan;
    // SAFETY: the plan holds a utility statement, and so does its sealed copy.
    unsafe {
        if let Some(database) = boundary(|| database_needed_alone((*plan).utilityStmt)) {
            tell(Event::NeedsDatabaseAlone(database));
        }
        invocation.plan = boundary(|| super::secret::with_secret_sealed(plan));
        invocation.proceed();
    }
}

unsafe fn database_needed_alone(statement: *mut Node) -> Option<Oid> {
    // SAFETY: each node's tag is checked before it is read as that node.
    unsafe {
        let option = |options, name: &CStr| {
            list::pointers::<pg_sys::DefElem>(options).find(|&option| {
                CStr::from_ptr((*option).defname) == name && !(*option).arg.is_null()
            })
        };
        let name = match (*statement).type_ {
            NodeTag::T_CreatedbStmt => pg_sys::defGetString(option(
                (*statement.cast::<pg_sys::CreatedbStmt>()).options,
                c"template",
            )?),
            NodeTag::T_AlterDatabaseStmt => {
                let alter = &*statement.cast::<pg_sys::AlterDatabaseStmt>();
                option(alter.options, c"tablespace").map(|_| alter.dbname)?
            }
            NodeTag::T_RenameStmt => {
                let rename = &*statement.cast::<pg_sys::RenameStmt>();
                (rename.renameType == ObjectType::OBJECT_DATABASE).then_some(rename.subname)?
            }
            _ => return None,
        };
        let database =
            Some(pg_sys::get_database_oid(name, true)).filter(|&found| found != Oid::INVALID)?;
        compat::owns_database(identity::current_user(), database).then_some(database)
    }
}

pub enum Renamed {
    Column { from: String, to: String },
    Constraint { from: String, to: String },
    EnumLabel,
}

/// What the command that fired an event trigger renamed.
pub fn renamed(call: &Call) -> Option<Renamed> {
    // SAFETY: each node's tag is checked before it is read as that node.
    unsafe {
        let context = (*call.raw())
            .context
            .as_ref()
            .filter(|node| node.type_ == NodeTag::T_EventTriggerData)?;
        let command = (*(&raw const *context).cast::<pg_sys::EventTriggerData>()).parsetree;
        match (*command).type_ {
            NodeTag::T_AlterEnumStmt
                if !(*command.cast::<pg_sys::AlterEnumStmt>()).oldVal.is_null() =>
            {
                Some(Renamed::EnumLabel)
            }
            NodeTag::T_RenameStmt => {
                let rename = &*command.cast::<pg_sys::RenameStmt>();
                let names =
                    || (text::from_server(rename.subname), text::from_server(rename.newname));
                match rename.renameType {
                    ObjectType::OBJECT_COLUMN | ObjectType::OBJECT_ATTRIBUTE => {
                        Some(names()).map(|(from, to)| Renamed::Column { from, to })
                    }
                    ObjectType::OBJECT_TABCONSTRAINT => {
                        Some(names()).map(|(from, to)| Renamed::Constraint { from, to })
                    }
                    _ => None,
                }
            }
            _ => None,
        }
    }
}
