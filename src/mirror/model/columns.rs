//! Columns as properties.

use super::catalog::{Catalog, Source};
use super::names;
use serde::Serialize;

/// The Postgres types that the mirror reads itself. Any other goes through its output function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Scalar {
    Boolean,
    Int2,
    Int4,
    Int8,
    Numeric,
    Float4,
    Float8,
    Date,
    Timestamp,
    Bytea,
    Text,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Form {
    /// In ArcadeDB's type for the scalar.
    Native,
    /// An array of the scalar.
    List,
    Vector,
    /// The text of the value.
    Text,
    /// The text of a value that this other property could not hold.
    Overflow(usize),
    /// The rest are texts that are equal exactly where a foreign key takes the values for equal.
    Lowercase,
    Unpadded,
    Number,
    Instant,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Property {
    pub name: String,
    /// The position among the table's columns.
    pub column: usize,
    pub sql_type: u32,
    pub scalar: Scalar,
    pub form: Form,
}

impl Scalar {
    fn of(catalog: &Catalog, sql_type: u32) -> Self {
        let base = &catalog.types[&catalog.base_of(sql_type)];
        match base.known_name() {
            "bool" => Self::Boolean,
            "int2" => Self::Int2,
            "int4" => Self::Int4,
            "int8" => Self::Int8,
            "numeric" => Self::Numeric,
            "float4" => Self::Float4,
            "float8" => Self::Float8,
            "date" => Self::Date,
            "timestamp" | "timestamptz" => Self::Timestamp,
            "bytea" => Self::Bytea,
            "text" | "varchar" | "bpchar" | "json" => Self::Text,
            _ => Self::Other,
        }
    }
}

impl Property {
    pub fn data_type(&self) -> &'static str {
        match (self.form, self.scalar) {
            (Form::Native, Scalar::Boolean) => "BOOLEAN",
            (Form::Native, Scalar::Int2 | Scalar::Int4 | Scalar::Int8) => "LONG",
            (Form::Native, Scalar::Numeric) => "DECIMAL",
            (Form::Native, Scalar::Float4) => "FLOAT",
            (Form::Native, Scalar::Float8) => "DOUBLE",
            (Form::Native, Scalar::Date) => "DATE",
            (Form::Native, Scalar::Timestamp) => "DATETIME_MICROS",
            (Form::Native, Scalar::Bytea) => "BINARY",
            (Form::List, _) => "LIST",
            (Form::Vector, _) => "ARRAY_OF_FLOATS",
            _ => "STRING",
        }
    }

    fn can_overflow(&self) -> bool {
        ["DECIMAL", "DATE", "DATETIME_MICROS", "LIST"].contains(&self.data_type())
    }
}

/// One side of a foreign key: a column, in the form in which it is compared.
pub type Side = (usize, Form);

/// The property of a column, before it has a name.
fn plain(catalog: &Catalog, table: &Source, column: usize) -> Property {
    let sql_type = table.columns[column].sql_type;
    let base = &catalog.types[&catalog.base_of(sql_type)];
    let scalar = Scalar::of(catalog, base.element.unwrap_or(sql_type));
    // Bytes and lists never match in an index.
    let in_key = table.key_columns().contains(&table.columns[column].name);
    let (scalar, form) = match scalar {
        _ if base.element.is_some() && in_key => (Scalar::Other, Form::Text),
        _ if base.element.is_some() => (scalar, Form::List),
        Scalar::Other if ["vector", "halfvec"].contains(&base.known_name()) && !in_key => {
            (scalar, Form::Vector)
        }
        Scalar::Bytea if in_key => (scalar, Form::Text),
        Scalar::Text | Scalar::Other => (scalar, Form::Text),
        _ => (scalar, Form::Native),
    };
    Property { name: String::new(), column, sql_type, scalar, form }
}

/// The forms in which a referencing and a referenced column are equal in the graph as they are in Postgres.
pub fn comparable(catalog: &Catalog, child: (&Source, &str), parent: (&Source, &str)) -> [Side; 2] {
    let describe = |(table, name): (&Source, &str)| {
        let position = table.position_of(name).expect("a column of the foreign key");
        let column = &table.columns[position];
        let base = &catalog.types[&catalog.base_of(column.sql_type)];
        let width = column.modifier.max(catalog.types[&column.sql_type].modifier);
        (plain(catalog, table, position), base.known_name(), width, column.is_loose)
    };
    let (from, from_type, from_width, _) = describe(child);
    let (to, to_type, to_width, loose) = describe(parent);
    let alike = from.data_type() == to.data_type();
    // A key never overflows, so a child that does has no parent.
    let in_key = parent.0.key_columns().iter().any(|column| column == parent.1);
    let forms = match to.data_type() {
        "STRING" if to_type == "citext" || loose => [Form::Lowercase; 2],
        "STRING" if (from_type, from_width) == (to_type, to_width) && to_width > 0 => {
            [Form::Text; 2]
        }
        "STRING" if to_type == "bpchar" => [Form::Unpadded; 2],
        "STRING" if from_type == "bpchar" => [Form::Unpadded, Form::Text],
        "LONG" | "BOOLEAN" if alike => [Form::Native; 2],
        "DECIMAL" | "DATE" | "DATETIME_MICROS" if alike && in_key => [Form::Native; 2],
        "LONG" | "DECIMAL" | "FLOAT" | "DOUBLE" => [Form::Number; 2],
        "DATE" | "DATETIME_MICROS" => [Form::Instant; 2],
        _ => [Form::Text; 2],
    };
    [(from.column, forms[0]), (to.column, forms[1])]
}

/// The properties of a table whose columns are compared as in `sides`.
pub fn properties(catalog: &Catalog, table: &Source, sides: &[Side]) -> Vec<Property> {
    let key: Vec<usize> =
        table.key_columns().iter().filter_map(|name| table.position_of(name)).collect();
    let rest = (0..table.columns.len()).filter(|column| !key.contains(column));
    let rest: Vec<usize> =
        rest.filter(|&column| table.mirrors(&table.columns[column].name)).collect();
    let mut names = names::Properties::of(table);
    let mut properties: Vec<Property> = Vec::new();
    for (group, is_key) in [(&key, true), (&rest, false)] {
        let first = properties.len();
        for &column in group {
            properties.push(Property {
                name: names.column(&table.columns[column].name),
                ..plain(catalog, table, column)
            });
        }
        for &(column, form) in sides.iter().filter(|(column, _)| group.contains(column)) {
            if find(&properties, (column, form)).is_none() {
                let name = names.derived(format!("{}__match", table.columns[column].name));
                let plain = plain(catalog, table, column);
                let scalar = if plain.form == Form::List { Scalar::Other } else { plain.scalar };
                properties.push(Property { name, form, scalar, ..plain });
            }
        }
        for index in (first..first + group.len()).filter(|_| !is_key) {
            if properties[index].can_overflow() {
                let name = names.derived(format!("{}__text", properties[index].name));
                let form = Form::Overflow(index);
                properties.push(Property {
                    name,
                    form,
                    scalar: Scalar::Other,
                    ..properties[index].clone()
                });
            }
        }
    }
    properties
}

pub fn find(properties: &[Property], side: Side) -> Option<usize> {
    properties.iter().position(|property| (property.column, property.form) == side)
}
