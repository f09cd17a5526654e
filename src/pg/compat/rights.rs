//! What a role may do.

use crate::pg::Oid;
use pgrx::pg_sys;

pub fn may_set_role(member: Oid, role: Oid) -> bool {
    // SAFETY: a catalog lookup.
    unsafe {
        #[cfg(feature = "pg15")]
        return pg_sys::is_member_of_role(member, role);
        #[cfg(not(feature = "pg15"))]
        return pg_sys::member_can_set_role(member, role);
    }
}

pub fn schema_usage(schema: Oid, role: Oid) -> pg_sys::AclResult::Type {
    // SAFETY: a catalog lookup.
    unsafe {
        #[cfg(feature = "pg15")]
        return pg_sys::pg_namespace_aclcheck(schema, role, pg_sys::ACL_USAGE);
        #[cfg(not(feature = "pg15"))]
        return pg_sys::object_aclcheck(
            pg_sys::NamespaceRelationId,
            schema,
            role,
            pg_sys::ACL_USAGE.into(),
        );
    }
}

pub fn owns_database(role: Oid, database: Oid) -> bool {
    // SAFETY: a catalog lookup.
    unsafe {
        #[cfg(feature = "pg15")]
        return pg_sys::pg_database_ownercheck(database, role);
        #[cfg(not(feature = "pg15"))]
        return pg_sys::object_ownercheck(pg_sys::DatabaseRelationId, database, role);
    }
}
