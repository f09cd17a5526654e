//! The mirror's functions. The two halves meet here: a graph query in a branch sees the branch.

use crate::branch;
use crate::mirror::mapping::{self, Options};
use crate::mirror::{query, status, verify, wait};
use crate::pg::function::{sql_functions, void};
use crate::pg::memory::Scratch;
use crate::pg::value::{Jsonb, Name, ToSql};
use crate::pg::{Code, Error, Oid, events};
use std::time::Duration;

fn require_main(function: &str) {
    if branch::in_branch() {
        Error::new(Code::UNSUPPORTED, format!("unsupported: {function}() cannot run in a branch"))
            .hint("Leave the branch with ramal_checkout('main').")
            .raise();
    }
}

fn names(list: Option<Vec<Option<Name>>>) -> Option<Vec<String>> {
    let name = |name: Option<Name>| match name {
        Some(name) => name.0,
        None => Error::new(Code::BAD_ARGUMENT, "bad_argument: a column's name is NULL")
            .hint("Leave it out of the list.")
            .raise(),
    };
    list.map(|list| list.into_iter().map(name).collect())
}

sql_functions! {
    fn ramal_mirror(call) {
        require_main("ramal_mirror");
        let options = Options {
            label: call.argument(1),
            tenant_column: call.argument::<Option<Name>>(2).map(|name| name.0),
            skip: names(call.argument(3)),
            columns: names(call.argument(4)),
            on_truncate: call.argument(5),
            as_edge: call.argument(6),
        };
        mapping::mirror(call.argument(0), options);
        void()
    }

    fn ramal_mirror_schema(call) {
        require_main("ramal_mirror_schema");
        let outcomes = mapping::mirror_schema(call.argument(0));
        call.rows(|row| {
            for table in outcomes {
                row(&[table.relation.to_sql(), table.label.to_sql(), table.kind.to_sql(), table.note.to_sql()]);
            }
        })
    }

    fn ramal_mirror_edge(call) {
        require_main("ramal_mirror_edge");
        let (foreign_key, label): (Name, Option<String>) = (call.argument(1), call.argument(2));
        mapping::mirror_edge(call.argument(0), &foreign_key.0, label.as_deref());
        void()
    }

    fn ramal_unmirror(call) {
        require_main("ramal_unmirror");
        mapping::unmirror(call.argument(0));
        void()
    }

    fn ramal_resume(_) {
        require_main("ramal_resume");
        mapping::resume();
        void()
    }

    fn ramal_resync(call) {
        require_main("ramal_resync");
        mapping::resync(call.argument(0), call.argument(1));
        void()
    }

    fn ramal_wait(call) {
        wait::for_checkpoint(call.argument::<Duration>(0)).to_sql()
    }

    fn ramal_cypher(call) {
        let (text, parameters): (String, Option<Jsonb>) = (call.argument(0), call.argument(1));
        let changes = branch::in_branch().then_some(&branch::session_changes as query::Changes);
        let results = query::run(&text, parameters.as_ref().map_or("{}", |json| &json.0), changes);
        let scratch = Scratch::new();
        call.rows(|row| {
            for result in &results {
                row(&[scratch.fresh(|| Jsonb(result.get().into()).to_sql())]);
            }
        })
    }

    fn ramal_verify(call) {
        require_main("ramal_verify");
        let relation: Option<Oid> = call.argument(0);
        relation.into_iter().for_each(mapping::require_mapped);
        let findings = verify::run(relation);
        call.rows(|row| {
            for finding in findings {
                row(&[Oid::from(finding.relation).to_sql(), Jsonb(finding.key).to_sql(), finding.problem.to_sql()]);
            }
        })
    }

    fn ramal_mirror_summary(_) {
        Jsonb(status::summary().to_string()).to_sql()
    }

    fn ramal_mirror_table_states(_) {
        Jsonb(serde_json::Value::from(status::tables()).to_string()).to_sql()
    }

    fn ramal_mirror_follow_insert(_) {
        mapping::follow_insert();
        // A trigger that returns no row returns a null pointer, not an SQL NULL.
        void()
    }

    fn ramal_mirror_follow_drop(_) {
        mapping::follow_drop();
        void()
    }

    fn ramal_mirror_follow_rename(call) {
        events::renamed(call).into_iter().for_each(mapping::follow_rename);
        void()
    }
}
