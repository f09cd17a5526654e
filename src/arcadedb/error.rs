//! What can go wrong with a request. ArcadeDB's own messages echo row values, so none is kept.

use arrayvec::ArrayString;
use serde::{Deserialize, Serialize};
use std::num::NonZeroU16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the URL is not usable")]
    BadUrl,
    #[error("the CA file holds no certificate")]
    BadCaFile,
    #[error("the connection failed")]
    Unreachable,
    #[error("the TLS handshake failed")]
    Untrusted,
    #[error("the request timed out")]
    Timeout,
    #[error("the reply is not ArcadeDB's")]
    Garbled,
    #[error("the session expired")]
    SessionExpired,
    /// For a while after wrong passwords, whoever sent them. It says nothing of this one.
    #[error("the account is locked")]
    LockedOut,
    #[error("{0}")]
    Refused(Refusal),
}

/// The parts of an error reply that cannot hold a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub status: u16,
    /// The exception's class without its package. Empty if something other than ArcadeDB answered.
    pub exception: ArrayString<40>,
    pub request: ArrayString<36>,
    /// The line and column of a syntax error. The niche keeps the mirror's fault small enough to return by value.
    pub position: Option<(u16, NonZeroU16)>,
    /// A server in production mode gives no reason, so a lockout looks like a wrong password.
    #[serde(skip)]
    pub may_be_lockout: bool,
}

impl Refusal {
    fn read(status: u16, reply: &serde_json::Value) -> Self {
        let field = |name: &str| reply[name].as_str().unwrap_or_default();
        let class = field("exception").rsplit_once('.').map(|(_, class)| class).filter(|class| {
            (class.ends_with("Exception") || class.ends_with("Error"))
                && class.bytes().all(|c| c.is_ascii_alphabetic())
        });
        let request = Some(field("requestId"))
            .filter(|id| id.bytes().all(|c| c.is_ascii_hexdigit() || c == b'-'));
        Self {
            status,
            exception: class.and_then(|class| class.parse().ok()).unwrap_or_default(),
            request: request.and_then(|id| id.parse().ok()).unwrap_or_default(),
            position: syntax_position(field("detail"))
                .filter(|_| class == Some("CommandParsingException")),
            may_be_lockout: class == Some("ServerSecurityException") && field("detail").is_empty(),
        }
    }
}

fn syntax_position(detail: &str) -> Option<(u16, NonZeroU16)> {
    let (line, column) = detail
        .split_once(" at line ")
        .filter(|(start, _)| start.len() < 80)?
        .1
        .split(' ')
        .next()?
        .split_once(':')?;
    Some((line.parse().ok()?, NonZeroU16::MIN.saturating_add(column.parse().ok()?)))
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "HTTP {}", self.status)?;
        if !self.exception.is_empty() {
            write!(formatter, ", {}", self.exception)?;
        }
        if let Some((line, column)) = self.position {
            write!(formatter, " at line {line}, column {column}")?;
        }
        if !self.request.is_empty() {
            write!(formatter, ", request {}", self.request)?;
        }
        Ok(())
    }
}

impl Error {
    pub(super) fn of_reply(status: u16, body: &[u8]) -> Self {
        let reply: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
        let refusal = Refusal::read(status, &reply);
        let detail = reply["detail"].as_str().unwrap_or_default();
        let is_lockout = &refusal.exception == "ServerSecurityException"
            && detail.starts_with("Too many failed authentication attempts");
        if is_lockout { Self::LockedOut } else { Self::Refused(refusal) }
    }

    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Refused(refusal) => Some(refusal.status),
            _ => None,
        }
    }

    /// Whether the same request may succeed later with nothing changed by anyone.
    pub fn is_passing(&self) -> bool {
        match self {
            Self::BadUrl | Self::BadCaFile | Self::Untrusted => false,
            Self::Unreachable
            | Self::Timeout
            | Self::Garbled
            | Self::SessionExpired
            | Self::LockedOut => true,
            Self::Refused(Refusal { status: 401 | 403 | 413, .. }) => false,
            // 404 is an expired session or a dropped database.
            Self::Refused(Refusal { status: 404 | 408 | 429 | 502..=504, .. }) => true,
            Self::Refused(refusal) => refusal.exception.is_empty(),
        }
    }
}

impl From<ureq::Error> for Error {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::Timeout(_) => Self::Timeout,
            ureq::Error::BadUri(_) | ureq::Error::Http(_) => Self::BadUrl,
            ureq::Error::Tls(_) | ureq::Error::NativeTls(_) => Self::Untrusted,
            ureq::Error::Protocol(_) => Self::Garbled,
            _ => Self::Unreachable,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_keeps_the_class_and_the_request_only() {
        let body = br#"{"error": "secret", "detail": "secret", "exceptionArgs": "secret", "requestId": "ab-1",
            "exception": "com.arcadedb.exception.DuplicatedKeyException"}"#;
        assert_eq!(
            Error::of_reply(409, body).to_string(),
            "HTTP 409, DuplicatedKeyException, request ab-1"
        );
    }

    #[test]
    fn fields_that_hold_something_else_are_dropped() {
        let body = br#"{"exception": "key a.secret Exception", "requestId": "secret"}"#;
        assert_eq!(Error::of_reply(500, body).to_string(), "HTTP 500");
        assert_eq!(Error::of_reply(502, b"<html>secret").to_string(), "HTTP 502");
    }
}
