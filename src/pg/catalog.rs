//! Lookups in the system catalogs, by OID or by name.

use super::relation::Lock;
use super::{Oid, list, text};
use pgrx::pg_sys::{self, ffi::pg_guard_ffi_boundary};
use std::ffi::{CStr, c_int};

unsafe extern "C-unwind" {
    fn find_all_inheritors(
        parent: Oid,
        lock: c_int,
        parents: *mut *mut pg_sys::List,
    ) -> *mut pg_sys::List;
    fn get_partition_ancestors(partition: Oid) -> *mut pg_sys::List;
}

fn valid(oid: Oid) -> Option<Oid> {
    (oid != Oid::INVALID).then_some(oid)
}

pub fn is_builtin(oid: Oid) -> bool {
    oid.to_u32() < pg_sys::FirstNormalObjectId
}

pub fn schema_named(name: &CStr) -> Option<Oid> {
    // SAFETY: a catalog lookup.
    valid(unsafe { pg_sys::get_namespace_oid(name.as_ptr(), true) })
}

pub fn extension_named(name: &CStr) -> Option<Oid> {
    // SAFETY: a catalog lookup.
    valid(unsafe { pg_sys::get_extension_oid(name.as_ptr(), true) })
}

pub fn relation_named(schema: Oid, name: &str) -> Option<Oid> {
    // SAFETY: a catalog lookup.
    valid(unsafe { pg_sys::get_relname_relid(text::to_server(name), schema) })
}

pub fn schema_name(schema: Oid) -> String {
    // SAFETY: the caller's schema holds a locked relation, so it exists.
    unsafe { text::from_server(pg_sys::get_namespace_name(schema)) }
}

/// What a relation is, without opening it.
#[derive(Clone, Copy)]
pub struct Class {
    pub kind: u8,
    pub schema: Oid,
    pub temporary: bool,
    pub is_partition: bool,
}

pub fn class(relation: Oid) -> Option<Class> {
    // SAFETY: the row is read before it is released.
    unsafe {
        let tuple =
            pg_sys::SearchSysCache1(pg_sys::SysCacheIdentifier::RELOID as c_int, relation.into());
        if tuple.is_null() {
            return None;
        }
        let row = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_class>(tuple);
        let temporary = row.relpersistence as u8 == pg_sys::RELPERSISTENCE_TEMP;
        let class = Class {
            kind: row.relkind as u8,
            schema: row.relnamespace,
            temporary,
            is_partition: row.relispartition,
        };
        pg_sys::ReleaseSysCache(tuple);
        Some(class)
    }
}

/// As `regclass` prints it: with its schema unless that is on the search path.
pub fn display_name(relation: Oid) -> String {
    // SAFETY: an output function returns a C string.
    unsafe {
        text::from_server(pg_sys::OidOutputFunctionCall(
            pg_sys::F_REGCLASSOUT.into(),
            relation.into(),
        ))
    }
}

pub fn qualified_name(relation: Oid) -> String {
    // SAFETY: the caller has the relation locked, so it exists.
    let (schema, name) = unsafe { (pg_sys::get_rel_namespace(relation), relation_name(relation)) };
    format!("{}.{}", text::quote_identifier(&schema_name(schema)), text::quote_identifier(&name))
}

/// The relation and all that inherit from it, partitions included.
pub fn with_descendants(relation: Oid, lock: Lock) -> Vec<Oid> {
    if super::relation::Open::new(relation, lock).is_none_or(|root| !root.has_descendants()) {
        return vec![relation];
    }
    // SAFETY: returns a list of OIDs.
    unsafe {
        list::oids(pg_guard_ffi_boundary(|| {
            find_all_inheritors(relation, lock as c_int, std::ptr::null_mut())
        }))
        .collect()
    }
}

/// As [`with_ancestors`], for plain inheritance too, where it follows each table's first parent.
pub fn with_all_ancestors(relation: Oid) -> Vec<Oid> {
    // SAFETY: returns a list of OIDs.
    let mut line: Vec<Oid> =
        unsafe { list::oids(pg_guard_ffi_boundary(|| get_partition_ancestors(relation))) }
            .collect();
    line.reverse();
    line.push(relation);
    line
}

/// The root of a partition's tree first, the relation itself last.
pub fn with_ancestors(relation: Oid) -> Vec<Oid> {
    if class(relation).is_some_and(|class| class.is_partition) {
        with_all_ancestors(relation)
    } else {
        vec![relation]
    }
}

/// Whether the role may name the relation at all.
pub fn may_use_schema_of(role: Oid, relation: Oid) -> bool {
    class(relation).is_some_and(|class| super::compat::schema_usage(class.schema, role) == GRANTED)
}

#[derive(Clone, Copy)]
pub enum Privilege {
    Insert = pg_sys::ACL_INSERT as isize,
    Select = pg_sys::ACL_SELECT as isize,
    Update = pg_sys::ACL_UPDATE as isize,
    Delete = pg_sys::ACL_DELETE as isize,
}

const GRANTED: pg_sys::AclResult::Type = pg_sys::AclResult::ACLCHECK_OK;

pub fn has_table_privilege(role: Oid, relation: Oid, privilege: Privilege) -> bool {
    // SAFETY: a catalog lookup.
    unsafe { pg_sys::pg_class_aclcheck(relation, role, privilege as _) == GRANTED }
}

pub fn has_any_column_privilege(role: Oid, relation: Oid, privilege: Privilege) -> bool {
    let any = pg_sys::AclMaskHow::ACLMASK_ANY;
    // SAFETY: a catalog lookup.
    has_table_privilege(role, relation, privilege)
        || unsafe {
            pg_sys::pg_attribute_aclcheck_all(relation, role, privilege as _, any) == GRANTED
        }
}

pub fn may_select_column(role: Oid, relation: Oid, position: usize) -> bool {
    // SAFETY: a catalog lookup.
    has_table_privilege(role, relation, Privilege::Select)
        || unsafe {
            pg_sys::pg_attribute_aclcheck(
                relation,
                position as i16 + 1,
                role,
                pg_sys::ACL_SELECT as _,
            ) == GRANTED
        }
}

pub fn function_name(function: Oid) -> Option<String> {
    // SAFETY: returns null or a C string.
    unsafe { pg_sys::get_func_name(function).as_ref().map(|name| text::from_server(name)) }
}

/// A publication that sends the tables of one of these schemas, if there is one.
pub fn publication_of(schemas: &[Oid]) -> Option<String> {
    // SAFETY: catalog lookups that return lists of OIDs.
    unsafe {
        let of_schemas =
            schemas.iter().flat_map(|&schema| list::oids(pg_sys::GetSchemaPublications(schema)));
        let publication =
            list::oids(pg_sys::GetAllTablesPublications()).chain(of_schemas).next()?;
        Some(text::from_server(pg_sys::get_publication_name(publication, false)))
    }
}

fn address(relation: Oid) -> pg_sys::ObjectAddress {
    pg_sys::ObjectAddress {
        classId: pg_sys::RelationRelationId,
        objectId: relation,
        objectSubId: 0,
    }
}

/// Has `dependent` dropped along with `relation`. A dump does not keep this.
pub fn drop_together(dependent: Oid, relation: Oid) {
    // SAFETY: both relations exist.
    unsafe {
        pg_sys::recordDependencyOn(
            &address(dependent),
            &address(relation),
            pg_sys::DependencyType::DEPENDENCY_AUTO,
        )
    }
}

/// Drops a table or an index if it exists, without a check of privileges and unseen by event triggers.
pub fn drop_relation(relation: Oid) {
    if class(relation).is_some() {
        let flags = (pg_sys::PERFORM_DELETION_INTERNAL | pg_sys::PERFORM_DELETION_QUIETLY) as c_int;
        // SAFETY: takes the locks that it needs.
        unsafe {
            pg_sys::performDeletion(&address(relation), pg_sys::DropBehavior::DROP_CASCADE, flags)
        }
    }
}

/// The position and the type of a relation's column.
pub fn column_named(relation: Oid, name: &str) -> Option<(usize, Oid)> {
    // SAFETY: catalog lookups.
    unsafe {
        let number = pg_sys::get_attnum(relation, text::to_server(name));
        (number > 0).then(|| (number as usize - 1, pg_sys::get_atttype(relation, number)))
    }
}

pub fn column_name(relation: Oid, number: i16) -> String {
    // SAFETY: raises if there is no such column.
    unsafe { text::from_server(pg_sys::get_attname(relation, number, false)) }
}

/// A function in one of ramal's schemas.
pub fn function_named(schema: Oid, name: &CStr, arguments: &[Oid]) -> Option<Oid> {
    // SAFETY: a catalog lookup, by a vector with this many types.
    valid(unsafe {
        let types = pg_sys::buildoidvector(arguments.as_ptr(), arguments.len() as c_int);
        let (cache, column) =
            (pg_sys::SysCacheIdentifier::PROCNAMEARGSNSP as c_int, pg_sys::Anum_pg_proc_oid as i16);
        pg_sys::GetSysCacheOid(
            cache,
            column,
            name.as_ptr().into(),
            types.into(),
            schema.into(),
            0.into(),
        )
    })
}

pub fn relation_name(relation: Oid) -> String {
    // SAFETY: the caller has the relation locked, so it exists.
    unsafe { text::from_server(pg_sys::get_rel_name(relation)) }
}

pub fn owns_extension(name: &CStr) -> bool {
    let sql = "SELECT extowner FROM pg_extension WHERE oid = $1";
    let owner = super::spi::catalog(sql).bind(extension_named(name)).first(|row| row.get(0));
    owner.is_some_and(|owner| {
        super::identity::has_privileges_of(super::identity::current_user(), owner)
    })
}
