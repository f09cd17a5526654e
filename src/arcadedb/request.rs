//! Request bodies, and the one place where names are quoted.

use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    Cypher,
    Sql,
    SqlScript,
}

pub fn cypher_name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub fn sql_name(name: &str) -> String {
    format!("`{}`", name.replace('\\', "\\\\").replace('`', "\\`"))
}

/// A statement with its parameters, as JSON.
pub struct Body(Vec<u8>);

impl Body {
    pub fn new(language: Language, statement: &str) -> Self {
        Self::with_parameters(language, statement, b"{}")
    }

    /// `parameters` is a JSON object.
    pub fn with_parameters(language: Language, statement: &str, parameters: &[u8]) -> Self {
        // Without a limit of its own a result stops at 20,000 rows; with this one it is whole or an error.
        let head = serde_json::json!({"language": language, "command": statement, "limit": -1})
            .to_string();
        Self([&head.as_bytes()[..head.len() - 1], br#","params":"#, parameters, b"}"].concat())
    }

    /// Adds a parameter whose value is the JSON text `json`.
    pub fn bind_json(mut self, name: &str, json: &[u8]) -> Self {
        self.0.truncate(self.0.len() - b"}}".len());
        let separator = if self.0.ends_with(b"{") { "" } else { "," };
        self.0.reserve(name.len() + json.len() + 8);
        self.0.extend_from_slice(format!("{separator}\"{name}\":").as_bytes());
        self.0.extend_from_slice(json);
        self.0.extend_from_slice(b"}}");
        self
    }

    pub fn bind(self, name: &str, value: impl Serialize) -> Self {
        self.bind_json(name, &serde_json::to_vec(&value).expect("a value that JSON can hold"))
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_join_the_body() {
        let body = Body::new(Language::SqlScript, "a \"b\"").bind("x", "{").bind_json("y", b"[{}]");
        let expected = serde_json::json!({
            "language": "sqlscript", "command": "a \"b\"", "limit": -1, "params": {"x": "{", "y": [{}]}
        });
        assert_eq!(serde_json::from_slice::<serde_json::Value>(body.bytes()).unwrap(), expected);
    }
}
