//! A graph as a direct reader sees it, through ArcadeDB's HTTP API and none of ramal's code.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{ArcadeEndpoint, Database};

#[derive(Clone)]
pub struct Graph {
    pub endpoint: ArcadeEndpoint,
    pub name: String,
    agent: ureq::Agent,
}

impl Graph {
    /// The database's graph in the shared ArcadeDB.
    pub fn of(database: &Database) -> Self {
        Self::at(&ArcadeEndpoint::shared(), &database.name)
    }

    pub fn at(endpoint: &ArcadeEndpoint, name: &str) -> Self {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let config = config.timeout_per_read(Some(std::time::Duration::from_secs(120)));
        Self { endpoint: endpoint.clone(), name: name.into(), agent: config.build().into() }
    }

    /// Posts to `/api/v1/PATH` as root, and returns the reply's text.
    pub fn try_post(&self, path: &str, body: &[u8]) -> Result<String, String> {
        let credentials = BASE64_STANDARD.encode(format!("root:{}", self.endpoint.password));
        let request = self.agent.post(format!("{}/api/v1/{path}", self.endpoint.url));
        let reply = request.header("authorization", format!("Basic {credentials}")).send(body);
        let (head, content) = reply.map_err(|error| error.to_string())?.into_parts();
        let text = content
            .into_with_config()
            .limit(u64::MAX)
            .read_to_string()
            .map_err(|error| error.to_string())?;
        if head.status.is_success() { Ok(text) } else { Err(format!("{}: {text}", head.status)) }
    }

    /// The whole reply as text, in which no number has been rounded.
    pub fn try_text(&self, language: &str, statement: &str) -> Result<String, String> {
        let body = json!({"language": language, "command": statement, "limit": -1}).to_string();
        self.try_post(&format!("command/{}", self.name), body.as_bytes())
    }

    pub fn try_cypher(&self, statement: &str) -> Result<Vec<Value>, String> {
        self.try_text("cypher", statement).map(|text| rows(&text))
    }

    /// It may write.
    #[track_caller]
    pub fn cypher(&self, statement: &str) -> Vec<Value> {
        self.try_cypher(statement).unwrap_or_else(|error| panic!("{statement}\n{error}"))
    }

    /// One statement of ArcadeDB's SQL, or several.
    #[track_caller]
    pub fn sql(&self, script: &str) -> Vec<Value> {
        rows(
            &self.try_text("sqlscript", script).unwrap_or_else(|error| panic!("{script}\n{error}")),
        )
    }

    /// The one column of each row.
    #[track_caller]
    pub fn column(&self, query: &str) -> Value {
        let only = |row: Value| match row {
            Value::Object(columns) if columns.len() == 1 => columns.into_values().next().unwrap(),
            row => panic!("{query}\nreturned {row}"),
        };
        self.cypher(query).into_iter().map(only).collect()
    }

    /// The one column of the one row.
    #[track_caller]
    pub fn value(&self, query: &str) -> Value {
        let column = self.column(query);
        assert_eq!(column.as_array().unwrap().len(), 1, "{query}\nreturned {column}");
        column[0].clone()
    }

    /// How often a pattern matches: `(:album)-[:ARTIST]->()`.
    #[track_caller]
    pub fn count(&self, pattern: &str) -> u64 {
        self.value(&format!("MATCH {pattern} RETURN count(*)")).as_u64().unwrap()
    }

    #[track_caller]
    pub fn checkpoint(&self) -> Value {
        self.value("MATCH (c:RamalCheckpoint) RETURN properties(c)")
    }

    /// A command to the server, such as `create database x`.
    #[track_caller]
    pub fn server(&self, command: &str) {
        self.try_post("server", json!({"command": command}).to_string().as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn create(&self) {
        self.server(&format!("create database {}", self.name));
    }
}

fn rows(reply: &str) -> Vec<Value> {
    let mut reply: Value = serde_json::from_str(reply).unwrap();
    assert_ne!(reply["truncated"], true);
    serde_json::from_value(reply["result"].take()).unwrap()
}
