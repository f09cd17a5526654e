//! The shape of a random table, and random values for it.

use crate::support::Rng;

/// Keys are drawn from so few that statements often meet the same row.
pub const KEYS: u32 = 40;

#[derive(Clone, Copy, PartialEq)]
pub enum Key {
    Integer,
    Identity,
    Text,
    Uuid,
    Composite,
}

pub struct Table {
    pub name: String,
    pub key: Key,
    /// The name and key of the table that this one references, which may be itself.
    /// One foreign key a table keeps cascades from depending on the order of rows.
    pub parent: Option<(String, Key)>,
    pub partitioned: bool,
}

/// A column and its text, as COPY would take it.
pub type Field = (String, Option<String>);

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn one_in(rng: &mut Rng, times: u32) -> bool {
    rng.u32(..times) == 0
}

pub fn literal(value: &Option<String>) -> String {
    value.as_ref().map_or("NULL".into(), |text| format!("'{}'", text.replace('\'', "''")))
}

pub fn names(fields: &[Field]) -> String {
    join(fields.iter().map(|(name, _)| name.clone()), ", ")
}

pub fn literals(fields: &[Field]) -> String {
    join(fields.iter().map(|(_, value)| literal(value)), ", ")
}

/// `a = '1'` for each field, for SET or for WHERE.
pub fn equalities(fields: &[Field], separator: &str) -> String {
    join(fields.iter().map(|(name, value)| format!("{name} = {}", literal(value))), separator)
}

pub fn join(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    parts.into_iter().collect::<Vec<_>>().join(separator)
}

impl Key {
    pub fn types(self) -> &'static [&'static str] {
        match self {
            Self::Integer => &["int"],
            Self::Identity => &["bigint"],
            Self::Text => &["text"],
            Self::Uuid => &["uuid"],
            Self::Composite => &["int", "text"],
        }
    }

    /// `stem`, then `stem2`.
    pub fn columns(self, stem: &str) -> Vec<String> {
        let mut columns = vec![stem.to_owned(), format!("{stem}2")];
        columns.truncate(self.types().len());
        columns
    }

    pub fn list(self, stem: &str) -> String {
        self.columns(stem).join(", ")
    }

    /// The key with this number.
    pub fn fields(self, stem: &str, number: u32) -> Vec<Field> {
        let values = match self {
            Self::Integer | Self::Identity => vec![number.to_string()],
            Self::Text => vec![format!("k'{number:02}")],
            Self::Uuid => vec![format!("{number:032}")],
            Self::Composite => vec![(number / 4).to_string(), format!("p{}", number % 4)],
        };
        self.columns(stem).into_iter().zip(values.into_iter().map(Some)).collect()
    }
}

impl Table {
    pub fn random_key(&self, rng: &mut Rng) -> Vec<Field> {
        // Now and then, one that the identity column drew.
        let drawn = self.key == Key::Identity && one_in(rng, 4);
        self.key.fields("id", if drawn { rng.u32(1000..1006) } else { rng.u32(..KEYS) })
    }

    /// Mostly an even key, as those exist at the start.
    pub fn random_reference(&self, rng: &mut Rng) -> Vec<Field> {
        let Some((_, key)) = &self.parent else { return Vec::new() };
        let number = if one_in(rng, 10) { rng.u32(..KEYS) } else { rng.u32(..KEYS / 4) * 2 };
        let null = one_in(rng, 5);
        let fields = key.fields("ref", number).into_iter();
        fields.map(|(name, value)| (name, value.filter(|_| !null))).collect()
    }

    /// All columns but the key, of which `code` and `span` may be constrained to be unique.
    pub fn random_fields(&self, rng: &mut Rng) -> Vec<Field> {
        let start = rng.u32(..300);
        let values = [
            ("n", Some(rng.i32(-2..100).to_string())),
            ("code", rng.bool().then(|| rng.u32(..80).to_string())),
            ("span", rng.bool().then(|| format!("[{start},{})", start + 3))),
            ("note", Some(pick(rng, &["a", "B", "it's", "", "ñandú", "%_"]).to_owned())),
            ("tags", Some(format!("{{{},{}}}", rng.u32(..6), rng.u32(..6)))),
            ("doc", rng.bool().then(|| pick(rng, &["null", "1.10", r#"{"a": [1]}"#]).to_owned())),
        ];
        let mut fields = self.random_reference(rng);
        fields.extend(values.map(|(name, value)| (name.to_owned(), value)));
        fields
    }

    pub fn row(&self, rng: &mut Rng, key: Vec<Field>) -> Vec<Field> {
        [key, self.random_fields(rng)].concat()
    }
}
