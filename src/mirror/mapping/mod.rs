//! Which tables are mirrored, and how. A change takes effect when its transaction commits.
//!
//! Each change is written first and then judged by the model that results, as the worker will derive it.

mod follow;
mod recover;

pub use follow::{follow_drop, follow_insert, follow_rename};
pub use recover::{resume, resync};

use super::fault::Reason;
use super::model::{Flaw, Model};
use super::{catalog, control, lifecycle, settings, status, wait};
use crate::arcadedb::is_valid_type_name;
use crate::pg::{Code, Error, Oid, identity, spi, wal};

/// An argument that is `None` keeps what is stored.
pub struct Options {
    pub label: Option<String>,
    pub tenant_column: Option<String>,
    pub skip: Option<Vec<String>>,
    pub columns: Option<Vec<String>>,
    pub on_truncate: Option<String>,
    pub as_edge: Option<bool>,
}

/// A row of the result of `ramal_mirror_schema`.
pub struct Outcome {
    pub relation: Oid,
    pub label: Option<String>,
    pub kind: &'static str,
    pub note: Option<String>,
}

fn bad_argument(message: String, hint: &str) -> ! {
    Error::new(Code::BAD_ARGUMENT, format!("bad_argument: {message}")).hint(hint).raise()
}

fn name(relation: Oid) -> String {
    status::relation_name(relation.to_u32())
}

/// Makes changes take turns, so that each is judged with the others in view.
fn begin_change(restart: bool) {
    spi::catalog("SELECT pg_advisory_xact_lock('ramal.mirror_mappings'::regclass::oid::int4, 0)")
        .run();
    lifecycle::call_worker_at_commit(restart);
}

fn check_prerequisites() {
    // A session learns of ALTER DATABASE … SET only when it connects again; the worker does at once.
    let has_url = settings::has_url()
        || spi::catalog(
            "SELECT EXISTS (SELECT FROM pg_db_role_setting, unnest(setconfig) setting
                 WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
                     AND setting LIKE 'ramal.arcadedb\\_url=_%')",
        )
        .value();
    let missing = [(wal::is_logical(), Reason::WalLevelTooLow), (has_url, Reason::UrlMissing)];
    if let Some((_, reason)) = missing.into_iter().find(|(is_met, _)| !is_met) {
        status::explain(&reason.into()).raise();
    }
    wait::summon();
}

/// Why the caller cannot map this relation at all, and a hint.
fn obstacle(relation: Oid) -> Option<(Code, String, String)> {
    let query = spi::catalog(
        "SELECT c.relkind IN ('r', 'p'), c.relowner, n.nspname::text, c.relpersistence = 't',
             CASE WHEN c.relispartition THEN pg_partition_root(c.oid)::text END
         FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = $1",
    );
    type Facts = (bool, Oid, String, bool, Option<String>);
    let facts: Option<Facts> =
        query.bind(relation).first(|r| (r.get(0), r.get(1), r.get(2), r.get(3), r.get(4)));
    let refuse = |why: &str, hint: &str| Some((Code::BAD_ARGUMENT, why.into(), hint.into()));
    match facts {
        None | Some((false, ..)) => {
            refuse("it is not a table", "Mirror the tables that it is made from.")
        }
        Some((_, owner, ..)) if !identity::has_privileges_of(identity::current_user(), owner) => {
            Some((
                Code::DENIED,
                "it belongs to another role".into(),
                "Ask its owner or a superuser.".into(),
            ))
        }
        Some((_, _, _, true, _)) => {
            refuse("it is temporary", "Only lasting tables write their changes to the WAL.")
        }
        Some((_, _, schema, ..))
            if ["ramal", "ramal_store", "pg_catalog", "information_schema"].contains(&&*schema) =>
        {
            refuse("it belongs to ramal or to Postgres", "Mirror your own tables.")
        }
        Some((.., Some(root))) => {
            refuse("it is a partition", &format!("Mirror {root}, which covers all its partitions."))
        }
        Some(_) => None,
    }
}

fn is_mapped(relation: Oid) -> bool {
    spi::catalog("SELECT EXISTS (SELECT FROM ramal.mirror_mappings WHERE relation = $1)")
        .bind(relation)
        .value()
}

pub fn require_mapped(relation: Oid) {
    if !is_mapped(relation) {
        bad_argument(
            format!("{} is not mirrored", name(relation)),
            "ramal.mirror_tables lists the tables that are.",
        );
    }
}

fn require_owned(relation: Oid) {
    require_mapped(relation);
    if let Some((Code::DENIED, why, hint)) = obstacle(relation) {
        Error::new(
            Code::DENIED,
            format!("denied: cannot change how {} is mirrored: {why}", name(relation)),
        )
        .hint(hint)
        .raise();
    }
}

fn refuse(relation: Oid, code: Code, why: &str, hint: &str) -> ! {
    let reason = match code {
        Code::DENIED => "denied",
        Code::NAME_IN_USE => "name_in_use",
        _ => "bad_argument",
    };
    Error::new(code, format!("{reason}: cannot mirror {}: {why}", name(relation)))
        .hint(hint)
        .raise()
}

/// What keeps a table from being mapped. A replica identity that is lost later only matters once a row changes.
fn flaw_of(model: &Model, relation: Oid) -> Option<Flaw> {
    let flaw = model
        .flawed
        .iter()
        .find(|(flawed, _)| *flawed == relation.to_u32())
        .map(|(_, flaw)| flaw.clone());
    flaw.or_else(|| {
        model
            .table(relation.to_u32())
            .filter(|table| !table.identifiable)
            .map(|_| Flaw::UnusableIdentity)
    })
}

/// Refuses a change that has left a table unusable which was not so `before`.
fn refuse_side_effects(before: &Model, after: &Model) {
    let is_new =
        |(relation, _): &&(u32, Flaw)| before.flawed.iter().all(|(known, _)| known != relation);
    if let Some((relation, flaw)) = after.flawed.iter().find(is_new) {
        let message = format!("{} could then not be mirrored: {flaw}", name((*relation).into()));
        bad_argument(
            message,
            "Change that table's mapping first, or call ramal_unmirror() for it.",
        );
    }
}

pub fn mirror(relation: Oid, options: Options) {
    if let Some((code, why, hint)) = obstacle(relation) {
        refuse(relation, code, &why, &hint);
    }
    let policy = options.on_truncate.map(|policy| policy.trim().to_lowercase());
    if policy.as_ref().is_some_and(|policy| !["halt", "mirror"].contains(&policy.as_str())) {
        bad_argument("on_truncate is neither 'halt' nor 'mirror'".into(), "Pass one of the two.");
    }
    let named = options
        .skip
        .iter()
        .chain(&options.columns)
        .flatten()
        .chain(options.tenant_column.iter().filter(|c| !c.is_empty()));
    let unknown = spi::catalog(
        "SELECT wanted FROM unnest($2) wanted WHERE NOT EXISTS (
             SELECT FROM pg_attribute WHERE attrelid = $1 AND attname = wanted AND attnum > 0 AND NOT attisdropped)",
    );
    if let Some(column) = unknown
        .bind(relation)
        .bind(named.cloned().collect::<Vec<_>>())
        .first(|row| row.get::<String>(0))
    {
        refuse(
            relation,
            Code::BAD_ARGUMENT,
            &format!("it has no column \"{column}\""),
            "Names of columns are case-sensitive.",
        );
    }
    check_prerequisites();
    begin_change(false);
    let before = Model::derive(&catalog::latest());
    spi::catalog("INSERT INTO ramal.mirror_mappings (relation) VALUES ($1) ON CONFLICT DO NOTHING")
        .bind(relation)
        .run();
    // Of two tables that want one label, the one that asks last is refused.
    spi::catalog(
        "UPDATE ramal.mirror_mappings SET label = nullif(coalesce($2, label), ''),
             tenant_column = nullif(coalesce($3, tenant_column), ''), skip = coalesce($4::name[], skip),
             columns = coalesce($5::name[], columns), on_truncate = coalesce($6, on_truncate),
             as_edge = coalesce($7, as_edge), mapped_at = clock_timestamp()
         WHERE relation = $1",
    )
    .bind(relation)
    .bind(options.label)
    .bind(options.tenant_column)
    .bind(options.skip)
    .bind(options.columns)
    .bind(policy)
    .bind(options.as_edge)
    .run();
    let model = Model::derive(&catalog::latest());
    if let Some(note) = model.table(relation.to_u32()).and_then(|table| table.note()) {
        Error::new(Code::WARNING, format!("inherited: of {}, {note}", name(relation))).warn();
    }
    if let Some(flaw) = flaw_of(&model, relation) {
        let code = if matches!(flaw, Flaw::LabelTaken(_)) {
            Code::NAME_IN_USE
        } else {
            Code::BAD_ARGUMENT
        };
        refuse(relation, code, &flaw.to_string(), flaw.hint());
    }
    refuse_side_effects(&before, &model);
}

pub fn mirror_schema(schema: Oid) -> Vec<Outcome> {
    let exists = spi::catalog("SELECT EXISTS (SELECT FROM pg_namespace WHERE oid = $1)");
    if !exists.bind(schema).value::<bool>() {
        let message = format!("there is no schema with OID {}", schema.to_u32());
        bad_argument(message, "Pass the schema's name, such as 'public'.");
    }
    check_prerequisites();
    begin_change(false);
    // Tables that an extension made are its own affair.
    let relations: Vec<Oid> = spi::catalog(
        "SELECT oid FROM pg_class c WHERE relnamespace = $1 AND relkind IN ('r', 'p', 'f', 'm') AND NOT relispartition
             AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')
         ORDER BY relname",
    )
    .bind(schema)
    .rows(|row| row.get(0));
    let mut outcomes: Vec<Outcome> = (relations.into_iter())
        .map(|relation| match obstacle(relation) {
            _ if is_mapped(relation) => Outcome {
                relation,
                label: None,
                kind: "kept",
                note: Some("already mirrored".into()),
            },
            Some((_, why, hint)) => Outcome {
                relation,
                label: None,
                kind: "skipped",
                note: Some(format!("{why}. {hint}")),
            },
            None => Outcome { relation, label: None, kind: "new", note: None },
        })
        .collect();
    let new: Vec<Oid> = outcomes
        .iter()
        .filter(|outcome| outcome.kind == "new")
        .map(|outcome| outcome.relation)
        .collect();
    spi::catalog("INSERT INTO ramal.mirror_mappings (relation) SELECT unnest($1)").bind(&new).run();

    // Leaving a table out can turn a join table back into a vertex, under another label.
    let model = loop {
        let (model, mut refused) = (Model::derive(&catalog::latest()), Vec::new());
        for outcome in outcomes.iter_mut().filter(|outcome| outcome.kind == "new") {
            if let Some(flaw) = flaw_of(&model, outcome.relation) {
                (outcome.kind, outcome.note) = ("skipped", Some(status::note(&flaw)));
                refused.push(outcome.relation);
            }
        }
        if refused.is_empty() {
            break model;
        }
        delete(refused);
    };
    for outcome in &mut outcomes {
        let table = model.table(outcome.relation.to_u32());
        outcome.note = outcome.note.take().or_else(|| Some(table?.note()?.into()));
        (outcome.label, outcome.kind) =
            (table.map(|table| table.label.clone()), table.map_or("skipped", |table| table.kind()));
    }
    outcomes
}

pub fn mirror_edge(relation: Oid, foreign_key: &str, label: Option<&str>) {
    require_owned(relation);
    begin_change(false);
    let Some(constraint) = catalog::latest().deciding_key(relation.to_u32(), foreign_key) else {
        bad_argument(
            format!("{} has no foreign key \"{foreign_key}\"", name(relation)),
            "Pass the name of the constraint.",
        );
    };
    if label.is_some_and(|label| !is_valid_type_name(label)) {
        let flaw = Flaw::BadLabel(label.unwrap_or_default().into());
        bad_argument(flaw.to_string(), flaw.hint());
    }
    spi::catalog("UPDATE ramal.mirror_mappings SET edges = edges || jsonb_build_object($2, $3) WHERE relation = $1")
        .bind(relation)
        .bind(&constraint)
        .bind(label)
        .run();
    let (catalog, id) = (catalog::latest(), relation.to_u32());
    let model = Model::derive(&catalog);
    if model.table(id).is_some_and(|table| table.ends.is_some()) {
        bad_argument(
            format!("{} is itself an edge", name(relation)),
            "Pass label or as_edge to ramal_mirror().",
        );
    }
    let chosen = catalog
        .tables
        .iter()
        .filter(|table| table.relation == id)
        .flat_map(|table| table.mapping.edges.values());
    let is_shared = chosen.filter(|other| other.as_deref() == label).count() > 1;
    if let Some(label) = label.filter(|label| is_shared || model.reserves(label)) {
        Error::new(
            Code::NAME_IN_USE,
            format!("name_in_use: \"{label}\" is a table's type, or another edge of this table"),
        )
        .hint("Pass another label.")
        .raise();
    }
}

pub fn unmirror(relation: Oid) {
    require_owned(relation);
    let before = Model::derive(&catalog::latest());
    forget(vec![relation]);
    refuse_side_effects(&before, &Model::derive(&catalog::latest()));
}

fn delete(relations: Vec<Oid>) {
    spi::catalog("DELETE FROM ramal.mirror_mappings WHERE relation = ANY ($1)")
        .bind(relations)
        .run();
}

/// A halt ends with the table that caused it, and any halt with the last table.
fn forget(relations: Vec<Oid>) {
    begin_change(false);
    delete(relations.clone());
    let is_last = !control::has_mappings();
    lifecycle::call_worker_at_commit(is_last);
    let Some(halt) = control::read().halt else { return };
    if is_last && halt.reason.doubts_ownership() {
        control::forget_lineage();
    }
    if is_last || halt.relation.is_some_and(|relation| relations.contains(&relation.into())) {
        control::resume();
    }
}

fn raise_generation(relations: Option<Vec<Oid>>) {
    let raise = "UPDATE ramal.mirror_mappings SET generation = generation + 1 WHERE $1 IS NULL OR relation = ANY ($1)";
    spi::catalog(raise).bind(relations).run();
}
