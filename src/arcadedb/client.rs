//! The connection: commands, queries and sessions.

use super::{Body, Error, Outstanding};
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use ureq::http::{HeaderMap, Method, Request, Uri};
use ureq::tls::{PemItem, RootCerts, TlsConfig, TlsProvider};

const SESSION: &str = "arcadedb-session-id";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// The largest reply that is read; Postgres cannot hold a larger value either.
const MAX_REPLY_BYTES: u64 = 1 << 30;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub url: String,
    pub database: String,
    /// Certificates in PEM to trust instead of the system's.
    pub ca_file: Option<String>,
}

/// Deliberately not `Debug`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Credentials {
    Password { user: String, password: String },
    Token(String),
}

/// Clones share a pool of connections.
#[derive(Clone)]
pub struct Client {
    agent: ureq::Agent,
    api: String,
    pub(super) database: String,
    authorization: String,
    /// How long the server may stay silent.
    pub patience: Duration,
    /// Once this is set, it sends nothing but a rollback.
    pub is_dismissed: Arc<AtomicBool>,
    outstanding: Outstanding,
}

/// An open transaction on the server, which ends it after five idle seconds.
pub struct Session {
    id: String,
    bytes_sent: Cell<usize>,
}

pub(super) struct Reply {
    headers: HeaderMap,
    body: Vec<u8>,
}

impl Reply {
    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_slice(&self.body).map_err(|_| Error::Garbled)
    }

    fn rows<T: DeserializeOwned>(&self) -> Result<Vec<T>, Error> {
        #[derive(Deserialize)]
        struct Rows<T> {
            result: Vec<T>,
            #[serde(default)]
            truncated: bool,
        }
        let rows: Rows<T> = self.parse()?;
        if rows.truncated { Err(Error::of_reply(413, b"")) } else { Ok(rows.result) }
    }
}

impl Client {
    pub fn new(
        address: &Address,
        credentials: &Credentials,
        patience: Duration,
    ) -> Result<Self, Error> {
        let roots = address
            .ca_file
            .as_deref()
            .map_or(Ok(RootCerts::PlatformVerifier), read_certificates)?;
        let config = ureq::Agent::config_builder()
            .tls_config(
                TlsConfig::builder().provider(TlsProvider::NativeTls).root_certs(roots).build(),
            )
            .http_status_as_error(false)
            // Rows and secrets go to the configured address and nowhere else.
            .proxy(None)
            .max_redirects(0)
            .user_agent(concat!("ramal/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(CONNECT_TIMEOUT));
        let authorization = match credentials {
            Credentials::Token(token) => format!("Bearer {token}"),
            Credentials::Password { user, password } => {
                format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
            }
        };
        let (agent, api) = (config.build().into(), api_root(&address.url)?);
        let (database, (is_dismissed, outstanding)) =
            (address.database.clone(), Default::default());
        Ok(Self { agent, api, database, authorization, patience, is_dismissed, outstanding })
    }

    pub fn outstanding(&self) -> Outstanding {
        self.outstanding.clone()
    }

    /// Runs a statement that may write. Outside a session the server commits it.
    pub fn command<T: DeserializeOwned>(
        &self,
        body: &Body,
        session: Option<&Session>,
    ) -> Result<Vec<T>, Error> {
        self.post("command", body.bytes(), session)?.rows()
    }

    /// The same, for a statement whose result does not matter.
    pub fn run(&self, body: &Body, session: Option<&Session>) -> Result<(), Error> {
        self.command::<IgnoredAny>(body, session).map(drop)
    }

    /// Runs a statement that the server refuses if it writes.
    pub fn query<T: DeserializeOwned>(
        &self,
        body: &Body,
        session: Option<&Session>,
    ) -> Result<Vec<T>, Error> {
        let reply = self.post("query", body.bytes(), session)?;
        // On an expired session a query does not fail: it answers from outside the transaction.
        if session.is_some() && !reply.headers.contains_key(SESSION) {
            return Err(Error::SessionExpired);
        }
        reply.rows()
    }

    /// The plan that a query with `EXPLAIN` has in place of rows.
    pub fn plan(&self, body: &Body) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Explained {
            explain: String,
        }
        Ok(self.post("query", body.bytes(), None)?.parse::<Explained>()?.explain)
    }

    pub fn begin(&self) -> Result<Session, Error> {
        let reply = self.post("begin", b"", None)?;
        let id =
            reply.headers.get(SESSION).and_then(|id| id.to_str().ok()).ok_or(Error::Garbled)?;
        Ok(Session { id: id.into(), bytes_sent: Cell::new(0) })
    }

    pub fn commit(&self, session: Session) -> Result<(), Error> {
        // Committing an expired session succeeds too, and writes nothing.
        let headers = self.post("commit", b"", Some(&session))?.headers;
        let committed = headers.contains_key("arcadedb-session-closed")
            && !headers.contains_key("arcadedb-session-expired");
        if committed { Ok(()) } else { Err(Error::SessionExpired) }
    }

    /// If this fails, the server rolls back when the session expires.
    pub fn roll_back(&self, session: Session) {
        _ = Self { is_dismissed: Arc::default(), ..self.clone() }.post(
            "rollback",
            b"",
            Some(&session),
        );
    }

    fn post(&self, endpoint: &str, body: &[u8], session: Option<&Session>) -> Result<Reply, Error> {
        self.send(Method::POST, &self.path_in_database(endpoint), body, session)
    }

    pub(super) fn path_in_database(&self, endpoint: &str) -> String {
        format!("{endpoint}/{}", utf8_percent_encode(&self.database, NON_ALPHANUMERIC))
    }

    pub(super) fn send(
        &self,
        method: Method,
        path: &str,
        body: &[u8],
        session: Option<&Session>,
    ) -> Result<Reply, Error> {
        if self.is_dismissed.load(SeqCst) {
            return Err(Error::Unreachable);
        }
        let bytes = match session {
            Some(session) if body.is_empty() => session.bytes_sent.get(),
            _ => body.len(),
        };
        session.inspect(|session| session.bytes_sent.update(|sent| sent + body.len()));
        self.outstanding.during(bytes, || self.exchange(method, path, body, session))
    }

    fn exchange(
        &self,
        method: Method,
        path: &str,
        body: &[u8],
        session: Option<&Session>,
    ) -> Result<Reply, Error> {
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}/{path}", self.api))
            .header("authorization", &self.authorization)
            .header("content-type", "application/json");
        if let Some(session) = session {
            request = request.header(SESSION, &session.id);
        }
        let request = self
            .agent
            .configure_request(request.body(body).map_err(|_| Error::BadUrl)?)
            .timeout_per_write(Some(self.patience))
            .timeout_per_read(Some(self.patience))
            .build();
        let (head, content) = self.agent.run(request)?.into_parts();
        let body = match content.into_with_config().limit(MAX_REPLY_BYTES).read_to_vec() {
            Err(ureq::Error::BodyExceedsLimit(_)) => {
                return Err(Error::of_reply(413, b""));
            }
            body => body?,
        };
        if !head.status.is_success() {
            return Err(Error::of_reply(head.status.as_u16(), &body));
        }
        Ok(Reply { headers: head.headers, body })
    }
}

impl Address {
    pub fn is_valid_url(url: &str) -> bool {
        api_root(url).is_ok()
    }
}

/// Accepts a trailing slash, a path prefix, and the API's own path. A password belongs in its setting.
fn api_root(url: &str) -> Result<String, Error> {
    let uri: Uri = url.trim().parse().map_err(|_| Error::BadUrl)?;
    let scheme = uri.scheme_str().filter(|scheme| ["http", "https"].contains(scheme));
    let host =
        uri.authority().filter(|host| !host.host().is_empty() && !host.as_str().contains('@'));
    let (Some(scheme), Some(host), None) = (scheme, host, uri.query()) else {
        return Err(Error::BadUrl);
    };
    Ok(format!(
        "{scheme}://{host}{}/api/v1",
        uri.path().trim_end_matches('/').trim_end_matches("/api/v1")
    ))
}

fn read_certificates(file: &str) -> Result<RootCerts, Error> {
    let pem = std::fs::read(file).map_err(|_| Error::BadCaFile)?;
    let certificates: Vec<_> = ureq::tls::parse_pem(&pem)
        .filter_map(|item| {
            if let Ok(PemItem::Certificate(certificate)) = item { Some(certificate) } else { None }
        })
        .collect();
    if certificates.is_empty() { Err(Error::BadCaFile) } else { Ok(certificates.into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_as_people_type_them() {
        for url in ["http://h:1", "http://h:1/", " HTTP://h:1\n", "http://h:1/api/v1/"] {
            assert_eq!(api_root(url).as_deref(), Ok("http://h:1/api/v1"), "{url}");
        }
        assert_eq!(api_root("https://h/graph/").as_deref(), Ok("https://h/graph/api/v1"));
        for url in ["", "h:2480", "ftp://h", "http://root:secret@h", "http://h/?a=1", "http://"] {
            assert_eq!(api_root(url), Err(Error::BadUrl), "{url}");
        }
    }
}
