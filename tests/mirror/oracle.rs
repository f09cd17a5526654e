//! Compares a graph with its tables, and shares nothing with ramal but the labels in `ramal.mirror_tables`.
//!
//! Postgres casts each record back to its table's types and says which edges there should be, by a join.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::support::{Database, Graph, Session};

const FUNCTIONS: &str = r#"
    SET TimeZone = UTC; SET DateStyle = ISO; SET IntervalStyle = postgres; SET bytea_output = hex;
    SET extra_float_digits = 1; SET client_encoding = UTF8; SET jit = off;
    CREATE FUNCTION pg_temp.literal(value json, type oid) RETURNS text LANGUAGE plpgsql AS $$
    DECLARE t pg_type = (SELECT p FROM pg_type p WHERE oid = type);
    BEGIN
        RETURN CASE
            WHEN value IS NULL THEN NULL
            WHEN t.typtype = 'd' THEN pg_temp.literal(value, t.typbasetype)
            WHEN json_typeof(value) <> 'array' AND t.typname LIKE 'float_'
                THEN replace(replace(value #>> '{}', 'Pos', ''), 'Neg', '-')
            WHEN json_typeof(value) <> 'array' OR t.typname = 'vector' THEN value #>> '{}'
            WHEN t.typname = 'bytea' THEN '\x' || coalesce((
                SELECT string_agg(lpad(to_hex(byte::int & 255), 2, '0'), '') FROM json_array_elements_text(value) byte), '')
            ELSE '{' || coalesce((
                SELECT string_agg(CASE
                    WHEN json_typeof(item) = 'array' AND t.typname <> '_bytea' THEN pg_temp.literal(item, type)
                    ELSE coalesce('"' || regexp_replace(pg_temp.literal(item, t.typelem), '(["\\])', '\\\1', 'g') || '"', 'NULL')
                END, ',') FROM json_array_elements(value) item), '') || '}'
        END;
    END $$"#;

/// For each mirrored table: its name, what to select from, its label, whether it is an edge, its key and its
/// mirrored columns as `t.a, t.b`, the same two made from the record `r`, and the names of those columns.
const TABLES: &str = "
    SELECT m.relation::text, CASE c.relkind WHEN 'r' THEN 'ONLY ' ELSE '' END || m.relation::text, m.label, m.kind = 'edge',
        string_agg(format('t.%I', attname), ', ' ORDER BY attnum) FILTER (WHERE attnum = ANY (k.indkey)),
        string_agg(format('t.%I', attname), ', ' ORDER BY attnum),
        string_agg(format('%s AS %I', read_back, attname), ', ' ORDER BY attnum),
        array_agg(attname::text)
    FROM ramal.mirror_tables m JOIN pg_class c ON c.oid = m.relation
    JOIN pg_attribute a ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v'
        AND attname <> ALL (m.skip) AND (m.columns IS NULL OR attname = ANY (m.columns)),
    LATERAL (SELECT indkey FROM pg_index WHERE indrelid = c.oid AND (indisprimary OR indisreplident)
        ORDER BY indisprimary DESC LIMIT 1) k,
    format('coalesce(pg_temp.literal(r -> %L, %s), r ->> %L)::%s', attname, atttypid, attname || '__text',
        format_type(atttypid, atttypmod)) read_back
    GROUP BY 1, 2, 3, 4";

/// For each foreign key that should be an edge: child, parent, label, the join's condition from `t` to `p`, and
/// whether it holds the first column of the child's key.
const FOREIGN_KEYS: &str = "
    SELECT child.relation::text, parent.relation::text, max(child.edges ->> f.conname), columns.condition,
        bool_or(columns.names @> ARRAY[(SELECT attname FROM pg_attribute, pg_index
            WHERE attrelid = child.relation AND indrelid = attrelid AND indisprimary AND attnum = indkey[0])])
    FROM pg_constraint f
    JOIN ramal.mirror_tables child ON child.relation = coalesce(pg_partition_root(conrelid), conrelid)
    JOIN ramal.mirror_tables parent ON parent.relation = coalesce(pg_partition_root(confrelid), confrelid)
    JOIN ramal.mirror_mappings mapping ON mapping.relation = child.relation,
    LATERAL (
        SELECT array_agg(a.attname) AS names, array_agg(b.attname) AS referenced,
            string_agg(format('p.%I = t.%I::%s', b.attname, a.attname, format_type(b.atttypid, -1)), ' AND ') AS condition
        FROM unnest(conkey, confkey) k (own, other)
        JOIN pg_attribute a ON (a.attrelid, a.attnum) = (conrelid, own)
        JOIN pg_attribute b ON (b.attrelid, b.attnum) = (confrelid, other)) columns
    WHERE contype = 'f' AND conparentid = 0 AND mapping.edges -> f.conname::text IS DISTINCT FROM 'null'
        AND NOT names && child.skip AND NOT referenced && parent.skip
        AND coalesce(names <@ child.columns, true) AND coalesce(referenced <@ parent.columns, true)
    GROUP BY 1, 2, 4 ORDER BY 5 DESC";

struct Table {
    source: String,
    label: String,
    is_edge: bool,
    key: String,
    row: String,
    read_back: String,
    columns: Vec<String>,
}

impl Table {
    fn key_of(&self, alias: &str) -> String {
        format!(
            "'{}' || ROW({})::text",
            self.label.replace('\'', "''"),
            self.key.replace("t.", &format!("{alias}."))
        )
    }
}

/// Empty if every row, value and edge is there, and nothing else.
pub fn differences(db: &Database, graph: &Graph) -> Vec<String> {
    let mut pg = db.session();
    pg.run(FUNCTIONS);
    let rows = pg.client.query(TABLES, &[]).unwrap();
    let table = |r: &postgres::Row| Table {
        source: r.get(1),
        label: r.get(2),
        is_edge: r.get(3),
        key: r.get(4),
        row: r.get(5),
        read_back: r.get(6),
        columns: r.get(7),
    };
    let tables: BTreeMap<String, Table> = rows.iter().map(|row| (row.get(0), table(row))).collect();
    assert!(!tables.is_empty(), "nothing is mirrored, so there is nothing to compare");
    assert_eq!(graph.checkpoint()["complete"], true);

    let mut balance: BTreeMap<String, i64> = BTreeMap::new();
    expected(&mut pg, &tables).into_iter().for_each(|fact| *balance.entry(fact).or_default() += 1);
    found(&mut pg, graph, &tables)
        .into_iter()
        .for_each(|fact| *balance.entry(fact).or_default() -= 1);
    let unbalanced = balance.into_iter().filter(|(_, count)| *count != 0);
    let line = |(fact, count): (String, i64)| {
        format!("{} {fact:.600}", if count > 0 { "missing" } else { "extra" })
    };
    unbalanced.map(line).take(40).collect()
}

fn texts(pg: &mut Session, query: &str) -> Vec<String> {
    pg.client
        .query(query, &[])
        .unwrap_or_else(|error| panic!("{query}\n{error:?}"))
        .iter()
        .map(|row| row.get(0))
        .collect()
}

fn expected(pg: &mut Session, tables: &BTreeMap<String, Table>) -> Vec<String> {
    let (mut facts, foreign_keys) = (Vec::new(), pg.client.query(FOREIGN_KEYS, &[]).unwrap());
    for (name, table) in tables {
        let (source, row, key) = (&table.source, &table.row, table.key_of("t"));
        facts.extend(texts(pg, &format!("SELECT {key} || ROW({row})::text FROM {source} t")));
        let keys: Vec<_> =
            foreign_keys.iter().filter(|found| found.get::<_, &str>(0) == name).collect();
        let join = |found: &postgres::Row, alias: &str| {
            let (parent, condition) = (&tables[found.get::<_, &str>(1)], found.get::<_, &str>(3));
            (
                parent.key_of(alias),
                format!(
                    "JOIN {} {alias} ON {}",
                    parent.source,
                    condition.replace("p.", &format!("{alias}."))
                ),
            )
        };
        if table.is_edge {
            let [(from, a), (to, b)] = [join(keys[0], "a"), join(keys[1], "b")];
            facts.extend(texts(
                pg,
                &format!("SELECT {from} || ' -' || {key} || '-> ' || {to} FROM {source} t {a} {b}"),
            ));
            continue;
        }
        for found in keys {
            let (label, (to, parent)) =
                (found.get::<_, Option<&str>>(2).unwrap_or("no label"), join(found, "p"));
            let edge = format!("' -{}-> '", label.replace('\'', "''"));
            facts.extend(texts(
                pg,
                &format!("SELECT {key} || {edge} || {to} FROM {source} t {parent}"),
            ));
        }
    }
    facts
}

fn found(pg: &mut Session, graph: &Graph, tables: &BTreeMap<String, Table>) -> Vec<String> {
    let (mut facts, mut keys, mut types) =
        (Vec::new(), HashMap::<String, String>::new(), BTreeSet::new());
    for table in tables.values() {
        let orphans = table.is_edge.then(|| format!("{}__orphan", table.label));
        for label in [table.label.clone()].into_iter().chain(orphans) {
            let quoted = label.replace('\\', "\\\\").replace('`', "\\`");
            let records = graph.try_text("sql", &format!("SELECT FROM `{quoted}`")).unwrap();
            let query = format!(
                "SELECT r ->> '@rid', {}, ROW({})::text, ARRAY(SELECT json_object_keys(r))
                 FROM json_array_elements($1::text::json -> 'result') r, LATERAL (SELECT {}) t",
                table.key_of("t"),
                table.row,
                table.read_back
            );
            for record in pg
                .client
                .query(&query, &[&records])
                .unwrap_or_else(|error| panic!("{query}\n{error:?}"))
            {
                let key: String = record.get(1);
                facts.push(format!("{key}{}", record.get::<_, &str>(2)));
                let is_known = |name: &String| {
                    let column = ["__text", "__match", "__missing"]
                        .iter()
                        .filter_map(|end| name.split_once(end))
                        .map(|(a, _)| a);
                    name.starts_with('@')
                        || column
                            .chain([name.as_str()])
                            .any(|name| table.columns.iter().any(|c| c == name))
                };
                let names: Vec<String> = record.get(3);
                facts.extend(
                    names
                        .iter()
                        .filter(|name| !is_known(name))
                        .map(|name| format!("{key} property {name}")),
                );
                keys.insert(record.get(0), key);
            }
            types.insert(label);
        }
    }
    let edges = |arrow: &str| {
        let query = format!(
            "MATCH {arrow} RETURN [elementId(a), elementId(e), type(e), elementId(b)] AS edge"
        );
        let mut edges: Vec<[String; 4]> = serde_json::from_value(graph.column(&query)).unwrap();
        edges.sort();
        edges
    };
    let outgoing = edges("(a) WITH a MATCH (a)-[e]->(b)");
    assert!(
        outgoing == edges("(b) WITH b MATCH (b)<-[e]-(a)"),
        "an edge is known to one of its ends only"
    );
    for [from, edge, label, to] in &outgoing {
        let [from, edge, to] =
            [(from, from), (edge, label), (to, to)].map(|(rid, or)| keys.get(rid).unwrap_or(or));
        facts.push(format!("{from} -{edge}-> {to}"));
    }
    for other in graph.sql("SELECT name, type, records FROM schema:types") {
        let (name, records) = (other["name"].as_str().unwrap(), other["records"].as_u64().unwrap());
        let reachable = outgoing.iter().filter(|[_, _, label, _]| label == name).count() as u64;
        if !types.contains(name) && !name.starts_with("Ramal") && records != reachable {
            facts.push(format!("{records} records of {name}"));
        }
    }
    facts
}
