//! Administration: the server's version, the database, its settings, and tokens.

use super::{Body, Client, Error, Language, sql_name};
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::Method;

#[derive(Deserialize)]
struct Answer<T> {
    result: T,
}

/// What a token may do to the records of one database. None may change the schema or read files.
#[derive(Clone, Copy)]
pub enum Rights {
    Read,
    Write,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Token {
    #[serde(default, rename = "token")]
    pub secret: String,
    name: String,
    token_hash: String,
}

impl Client {
    /// The year, month and patch of the release.
    pub fn version(&self) -> Result<[u32; 3], Error> {
        let server: Value = self.send(Method::GET, "server?mode=basic", b"", None)?.parse()?;
        let parts = server["version"].as_str().unwrap_or_default().split(['.', ' ', '-']);
        let numbers: Vec<u32> = parts.take(3).map_while(|part| part.parse().ok()).collect();
        numbers.try_into().map_err(|_| Error::Garbled)
    }

    pub fn database_exists(&self) -> Result<bool, Error> {
        Ok(self
            .send(Method::GET, &self.path_in_database("exists"), b"", None)?
            .parse::<Answer<bool>>()?
            .result)
    }

    pub fn create_database(&self) -> Result<(), Error> {
        let command = json!({"command": format!("create database {}", self.database)}).to_string();
        self.send(Method::POST, "server", command.as_bytes(), None).map(drop)
    }

    /// The database's settings, as an object.
    pub fn settings(&self) -> Result<Value, Error> {
        let rows: Vec<Value> =
            self.query(&Body::new(Language::Sql, "SELECT settings FROM schema:database"), None)?;
        let settings =
            rows.first().and_then(|row| row["settings"].as_array()).ok_or(Error::Garbled)?;
        Ok(settings
            .iter()
            .filter_map(|item| Some((item["key"].as_str()?, item["value"].clone())))
            .collect())
    }

    /// How often a record has been created, updated or deleted since the database was opened, in transactions that
    /// are still running too. `None` if there is no such database.
    pub fn records_written(&self) -> Result<Option<u64>, Error> {
        let query = "SELECT createRecord + updateRecord + deleteRecord AS writes FROM schema:stats";
        match self.query::<Value>(&Body::new(Language::Sql, query), None) {
            Ok(rows) => {
                rows.first().and_then(|row| row["writes"].as_u64()).map(Some).ok_or(Error::Garbled)
            }
            Err(Error::Refused(_)) if !self.database_exists()? => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Changes a setting of the database, for good.
    pub fn set(&self, name: &str, value: &Value) -> Result<(), Error> {
        self.run(
            &Body::new(Language::Sql, &format!("ALTER DATABASE {} {value}", sql_name(name))),
            None,
        )
    }

    /// Returns `known` if the server still has it, or else a new token in place of ramal's older one.
    /// Only root may do this.
    pub fn token(&self, rights: Rights, known: Option<Token>) -> Result<Token, Error> {
        const PATH: &str = "server/api-tokens";
        let (purpose, access) = match rights {
            Rights::Read => ("read", &["readRecord"][..]),
            Rights::Write => {
                ("draft", &["readRecord", "createRecord", "updateRecord", "deleteRecord"][..])
            }
        };
        let name = format!("ramal-{purpose}-{}", self.database);
        let listed: Answer<Vec<Token>> = self.send(Method::GET, PATH, b"", None)?.parse()?;
        if let Some(older) = listed.result.iter().find(|token| token.name == name) {
            if let Some(known) = known.filter(|known| known.token_hash == older.token_hash) {
                return Ok(known);
            }
            self.send(Method::DELETE, &format!("{PATH}?token={}", older.token_hash), b"", None)?;
        }
        let permissions = json!({"types": {"*": {"access": access}}, "database": []});
        let request = json!({"name": name, "database": self.database, "permissions": permissions})
            .to_string();
        Ok(self
            .send(Method::POST, PATH, request.as_bytes(), None)?
            .parse::<Answer<Token>>()?
            .result)
    }
}
