//! Small pieces of Cypher. A row is always `r`, and the record that it is about `n`.

use crate::arcadedb::cypher_name as name;
use crate::mirror::model::Table;

pub fn join(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    parts.into_iter().collect::<Vec<_>>().join(separator)
}

/// `{name: value, …}`
pub fn map(names: &[String], values: impl IntoIterator<Item = String>) -> String {
    format!(
        "{{{}}}",
        join(names.iter().zip(values).map(|(key, value)| format!("{}: {value}", name(key))), ", ")
    )
}

/// `(variable:label {name: value, …})`
pub fn node(
    variable: &str,
    label: &str,
    names: &[String],
    values: impl IntoIterator<Item = String>,
) -> String {
    format!("({variable}:{} {})", name(label), map(names, values))
}

pub fn cells(indexes: impl IntoIterator<Item = usize>) -> impl Iterator<Item = String> {
    indexes.into_iter().map(|index| format!("r[{index}]"))
}

pub fn fields(variable: &str, names: &[String]) -> Vec<String> {
    names.iter().map(|field| format!("{variable}.{}", name(field))).collect()
}

/// `SET variable.name = value, …`, or nothing.
pub fn set(variable: &str, names: &[String], values: impl IntoIterator<Item = String>) -> String {
    let assignments = fields(variable, names)
        .into_iter()
        .zip(values)
        .map(|(field, value)| format!("{field} = {value}"));
    if names.is_empty() { String::new() } else { format!("SET {}", join(assignments, ", ")) }
}

/// Sets these properties of `n` from the row.
pub fn set_from_row(table: &Table, properties: &[usize]) -> String {
    set("n", &table.names(properties), cells(properties.iter().copied()))
}

/// The first `count` properties of the row.
pub fn row_map(table: &Table, count: usize) -> String {
    map(&leading(table, count), cells(0..))
}

pub fn leading(table: &Table, count: usize) -> Vec<String> {
    table.properties[..count].iter().map(|property| property.name.clone()).collect()
}

/// The vertex `n` of type `label` with the row's key.
pub fn keyed(table: &Table, label: &str) -> String {
    node("n", label, &leading(table, table.key), cells(0..))
}

/// Names the fields `k0`, `k1`… and drops the rows where one is null: a lookup by null scans the type.
pub fn with_values(keep: &str, fields: Vec<String>) -> (String, Vec<String>) {
    let variables: Vec<String> = (0..fields.len()).map(|index| format!("k{index}")).collect();
    let named = join(
        fields.iter().zip(&variables).map(|(field, variable)| format!("{field} AS {variable}")),
        ", ",
    );
    let present = join(variables.iter().map(|variable| format!("{variable} IS NOT NULL")), " AND ");
    (format!("WITH {keep}, {named} WHERE {present}"), variables)
}

pub fn only_if(condition: &str, update: &str) -> String {
    format!("FOREACH (_ IN CASE WHEN {condition} THEN [1] ELSE [] END | {update})")
}

/// Runs `update`, then keeps the rows in which it changed one of the `watched` properties of `n`.
pub fn where_changed(watched: &[String], update: &str) -> String {
    let fields = fields("n", watched);
    let before = join(fields.iter().enumerate().map(|(i, field)| format!("{field} AS w{i}")), ", ");
    let differs =
        |(i, field)| format!("coalesce(w{i} <> {field}, w{i} IS NOT NULL OR {field} IS NOT NULL)");
    let variables = join((0..fields.len()).map(|i| format!("w{i}")), ", ");
    let changed = join(fields.iter().enumerate().map(differs), " OR ");
    format!("WITH n, r, {before} {update} WITH n, {variables} WHERE {changed}")
}

/// Runs each step on every `n`, whatever rows the steps before it dropped. A subquery costs, so the last has none.
pub fn steps(mut steps: Vec<String>) -> String {
    // ArcadeDB refuses 1,000 clauses in a row, and a parent may have any number of keys to it.
    const IN_A_ROW: usize = 32;
    while steps.len() > IN_A_ROW {
        steps = steps.chunks(IN_A_ROW).map(|group| self::steps(group.to_vec())).collect();
    }
    let Some(last) = steps.pop() else { return String::new() };
    join(steps.iter().map(|step| format!("WITH n CALL {{ WITH n {step} }}")).chain([last]), " ")
}

/// The vertex `n` whose id is the row's one cell.
pub const BY_RID: &str = "WITH r[0] AS rid MATCH (n) WHERE elementId(n) = rid";
