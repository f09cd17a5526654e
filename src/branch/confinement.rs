//! Roles that can write only in branches.

use super::errors::{bad_argument, denied};
use super::schema::{self, Cache};
use crate::pg::tuple::View;
use crate::pg::value::ToSql;
use crate::pg::{Code, Error, Oid, backend, identity, spi};

static CONFINED: Cache<Oid, bool> = Cache::new();

pub fn forget(relation: Option<Oid>) {
    if schema::concerns(relation, |schema| schema.confined_role.oid) {
        CONFINED.clear();
    }
}

/// A definer function changes neither of the two roles that count.
pub fn applies() -> bool {
    let Some(schema) = schema::find() else { return false };
    let is_listed = |role: &Oid| {
        schema
            .confined_role
            .try_read()
            .is_some_and(|listed| listed.has(View::now(), &[role.to_sql()]))
    };
    [identity::session_user(), identity::outer_user()]
        .into_iter()
        .any(|role| CONFINED.get(role, is_listed))
}

/// `what` completes "a confined role cannot …".
pub fn refuse(what: &str) {
    if applies() {
        let hint =
            "Work in a branch: ramal_begin starts one, and ramal_propose hands it to a reviewer.";
        denied(&format!("a confined role cannot {what}"), hint).raise();
    }
}

pub fn set(role: Oid, confined: bool) {
    refuse("change who is confined");
    let name = identity::role_name(role);
    if confined {
        let name = name.unwrap_or_else(|| {
            bad_argument("there is no such role", "Pass the role's name.").raise()
        });
        if let Some(way_out) =
            spi::catalog(include_str!("ways_out.sql")).bind(role).first(|row| row.get::<String>(0))
        {
            let hint = "Take that right away from the role, and from PUBLIC where it has it, or confine another role.";
            bad_argument(&format!("role \"{name}\" cannot be confined: it {way_out}"), hint)
                .raise();
        }
        if !spi::catalog("SELECT rolcanlogin FROM pg_roles WHERE oid = $1")
            .bind(role)
            .value::<bool>()
        {
            Error::new(
                Code::WARNING,
                format!("role \"{name}\" is confined only in sessions that SET ROLE to it"),
            )
            .hint("Its members are not confined. Confine each role that logs in.")
            .warn();
        }
        spi::catalog("INSERT INTO ramal.confined_role VALUES ($1) ON CONFLICT DO NOTHING")
            .bind(role)
            .run();
    } else {
        spi::catalog("DELETE FROM ramal.confined_role WHERE role = $1").bind(role).run();
    }
    backend::announce_change(schema::get().confined_role.oid);
}
