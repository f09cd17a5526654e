//! Things that happen in a backend which a background worker must hear of.

use super::function::Call;
use super::wal::Lsn;
use super::{Oid, boundary, text};
use pgrx::pg_sys::{self, NodeTag, ObjectAccessType, ObjectType, XactEvent};
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

pub enum Event {
    Committing,
    /// Where the commit record ends, if there is one. The listener must not raise an error.
    Committed(Option<Lsn>),
    /// Rolled back or prepared. The listener must not raise an error.
    Ended,
    /// The caller has the right to, and Postgres has not yet looked for other users.
    DroppingDatabase(Oid),
    DroppingExtension(Oid),
    /// `ALTER DATABASE … SET`, or `ALTER ROLE … SET` for workers' role. An invalid OID means every database.
    SettingsAltered(Oid),
}

static LISTENER: OnceLock<(fn(Event), pg_sys::object_access_hook_type)> = OnceLock::new();

thread_local! {
    static LAST_COMMIT: Cell<u64> = const { Cell::new(0) };
}

/// Call once, while the library is being preloaded.
pub fn listen(listener: fn(Event)) {
    // SAFETY: the postmaster has one thread, and the hook calls the one that it replaces.
    LISTENER.get_or_init(|| unsafe {
        pg_sys::RegisterXactCallback(Some(on_transaction), std::ptr::null_mut());
        (listener, (&raw mut pg_sys::object_access_hook).replace(Some(on_object_access)))
    });
}

fn tell(event: Event) {
    if let Some((listener, _)) = LISTENER.get() {
        boundary(|| listener(event));
    }
}

unsafe extern "C-unwind" fn on_transaction(event: XactEvent::Type, _: *mut c_void) {
    match event {
        XactEvent::XACT_EVENT_PRE_COMMIT => tell(Event::Committing),
        XactEvent::XACT_EVENT_COMMIT => {
            // SAFETY: reads the process's state.
            let end = unsafe { pg_sys::XactLastCommitEnd };
            tell(Event::Committed((LAST_COMMIT.replace(end) != end).then_some(Lsn(end))));
        }
        XactEvent::XACT_EVENT_ABORT | XactEvent::XACT_EVENT_PREPARE => tell(Event::Ended),
        _ => {}
    }
}

unsafe extern "C-unwind" fn on_object_access(
    access: ObjectAccessType::Type,
    class: Oid,
    object: Oid,
    part: c_int,
    argument: *mut c_void,
) {
    if let Some((_, Some(previous))) = LISTENER.get() {
        // SAFETY: passes the call on as it came.
        unsafe { previous(access, class, object, part, argument) }
    }
    match (access, class) {
        (ObjectAccessType::OAT_DROP, pg_sys::DatabaseRelationId) => {
            tell(Event::DroppingDatabase(object))
        }
        (ObjectAccessType::OAT_DROP, pg_sys::ExtensionRelationId) => {
            tell(Event::DroppingExtension(object))
        }
        (ObjectAccessType::OAT_POST_ALTER, DB_ROLE_SETTING) => {
            // SAFETY: this is the argument of a post-alter event; here it names the role.
            let role = unsafe { (*argument.cast::<pg_sys::ObjectAccessPostAlter>()).auxiliary_id };
            if [Oid::INVALID, super::identity::OWNER].contains(&role) {
                tell(Event::SettingsAltered(object));
            }
        }
        _ => {}
    }
}

/// `pg_db_role_setting`, which pg_sys does not name.
const DB_ROLE_SETTING: Oid = Oid::from_u32(2964);

/// The extension's OID in this database. Call in a transaction.
pub fn installed_extension() -> Option<Oid> {
    // SAFETY: a catalog lookup.
    Some(unsafe { pg_sys::get_extension_oid(c"ramal".as_ptr(), true) })
        .filter(|&found| found != Oid::INVALID)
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
