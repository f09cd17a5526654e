//! One connection to Postgres. Statements go by the simple protocol, and values come back as text.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use postgres::{Client, Config, NoTls, SimpleQueryMessage};

use super::eventually;

pub struct Session {
    /// For prepared statements, COPY and typed values.
    pub client: Client,
    /// The backend's process id.
    pub pid: i32,
    config: Config,
    notices: Arc<Mutex<Vec<String>>>,
}

/// What a string of statements gave: the rows of all of them, and the row count of the last.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    pub rows: Vec<Vec<Option<String>>>,
    pub count: u64,
}

/// Fields that the server left out are empty. A lost connection has the code `08006`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SqlError {
    pub code: String,
    pub message: String,
    pub detail: String,
    pub hint: String,
    pub context: String,
}

/// A statement that is running while the test goes on.
pub struct Background {
    pub pid: i32,
    config: Config,
    thread: JoinHandle<(Session, Result<Outcome, SqlError>)>,
}

impl Session {
    pub(super) fn connect(mut config: Config) -> Result<Self, SqlError> {
        let notices = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&notices);
        let mut client = config
            .clone()
            .notice_callback(move |notice| sink.lock().unwrap().push(notice.to_string()))
            .connect(NoTls)?;
        config.options("");
        let pid = Outcome::from(client.simple_query("SELECT pg_backend_pid()")?).lines()[0]
            .parse()
            .unwrap();
        Ok(Self { client, pid, config, notices })
    }

    pub fn try_run(&mut self, sql: &str) -> Result<Outcome, SqlError> {
        Ok(self.client.simple_query(sql)?.into())
    }

    /// Runs statements that must succeed, and returns the row count of the last.
    /// As in any client, several in one string are one transaction unless they say otherwise.
    #[track_caller]
    pub fn run(&mut self, sql: &str) -> u64 {
        self.outcome(sql).count
    }

    #[track_caller]
    pub fn outcome(&mut self, sql: &str) -> Outcome {
        match self.try_run(sql) {
            Ok(outcome) => outcome,
            Err(error) => panic!("{sql}\n{error}"),
        }
    }

    /// Each row as `a|b|NULL`.
    #[track_caller]
    pub fn rows(&mut self, sql: &str) -> Vec<String> {
        self.outcome(sql).lines()
    }

    /// The only row, as `a|b|NULL`.
    #[track_caller]
    pub fn value(&mut self, sql: &str) -> String {
        let mut rows = self.rows(sql);
        assert_eq!(rows.len(), 1, "{sql}\nshould give one row: {rows:?}");
        rows.remove(0)
    }

    #[track_caller]
    pub fn number(&mut self, sql: &str) -> i64 {
        let value = self.value(sql);
        value.parse().unwrap_or_else(|_| panic!("{sql}\nshould give a number: {value}"))
    }

    #[track_caller]
    pub fn json(&mut self, sql: &str) -> serde_json::Value {
        serde_json::from_str(&self.value(sql)).unwrap()
    }

    /// The error of a statement that must fail.
    #[track_caller]
    pub fn error(&mut self, sql: &str) -> SqlError {
        match self.try_run(sql) {
            Ok(outcome) => panic!("{sql}\nshould fail, but gave {outcome:?}"),
            Err(error) => error,
        }
    }

    /// The error of a statement that must fail with this SQLSTATE.
    #[track_caller]
    pub fn fails(&mut self, code: &str, sql: &str) -> SqlError {
        let error = self.error(sql);
        assert!(error.code == code, "{sql}\nshould fail with {code}, but gave\n{error}");
        error
    }

    /// Repeats a query until its only row is `expected`.
    #[track_caller]
    pub fn wait_for(&mut self, sql: &str, expected: &str) {
        let mut last = Vec::new();
        let seen = super::within(super::wait::PATIENCE, || {
            last = self.rows(sql);
            last == [expected]
        });
        assert!(seen, "{sql}\nshould come to give {expected}, but gives {last:?}");
    }

    /// The notices and warnings since the last call, each as `WARNING: text`.
    pub fn notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notices.lock().unwrap())
    }

    /// Starts a statement and returns at once.
    pub fn spawn(mut self, sql: &str) -> Background {
        let (pid, config, sql) = (self.pid, self.config.clone(), sql.to_owned());
        let thread = std::thread::spawn(move || {
            let result = self.try_run(&sql);
            (self, result)
        });
        Background { pid, config, thread }
    }

    /// Starts a statement and returns once it waits for a lock.
    #[track_caller]
    pub fn spawn_blocked(self, sql: &str) -> Background {
        let background = self.spawn(sql);
        assert!(
            background.blocks(),
            "{sql}\nshould wait for a lock, but gave {:?}",
            background.join().1
        );
        background
    }
}

impl Background {
    /// Waits until the statement waits for a lock (true) or ends (false).
    #[track_caller]
    pub fn blocks(&self) -> bool {
        let mut observer = Session::connect(self.config.clone()).unwrap();
        let blocked = format!("SELECT pg_blocking_pids({}) <> '{{}}'", self.pid);
        eventually("a statement to block or end", || {
            self.is_finished() || observer.value(&blocked) == "t"
        });
        !self.is_finished()
    }

    pub fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }

    #[track_caller]
    pub fn join(self) -> (Session, Result<Outcome, SqlError>) {
        eventually("a background statement to end", || self.is_finished());
        self.thread.join().unwrap()
    }

    #[track_caller]
    pub fn succeeds(self) -> (Session, Outcome) {
        let (session, result) = self.join();
        (session, result.unwrap())
    }

    #[track_caller]
    pub fn fails(self, code: &str) -> (Session, SqlError) {
        let (session, result) = self.join();
        let error = result.unwrap_err();
        assert!(error.code == code, "should fail with {code}, but gave\n{error}");
        (session, error)
    }
}

impl Outcome {
    /// Each row as `a|b|NULL`.
    pub fn lines(&self) -> Vec<String> {
        let line = |row: &Vec<Option<String>>| {
            let values: Vec<_> =
                row.iter().map(|value| value.as_deref().unwrap_or("NULL")).collect();
            values.join("|")
        };
        self.rows.iter().map(line).collect()
    }
}

impl From<Vec<SimpleQueryMessage>> for Outcome {
    fn from(messages: Vec<SimpleQueryMessage>) -> Self {
        let mut outcome = Self::default();
        for message in messages {
            match message {
                SimpleQueryMessage::Row(row) => {
                    outcome.rows.push(
                        (0..row.len())
                            .map(|i| row.try_get(i).unwrap_or(Some("not UTF-8")).map(String::from))
                            .collect(),
                    );
                }
                SimpleQueryMessage::CommandComplete(count) => outcome.count = count,
                _ => {}
            }
        }
        outcome
    }
}

impl SqlError {
    #[track_caller]
    pub fn detail_json(&self) -> serde_json::Value {
        serde_json::from_str(&self.detail)
            .unwrap_or_else(|_| panic!("DETAIL should be JSON\n{self}"))
    }
}

impl From<postgres::Error> for SqlError {
    fn from(error: postgres::Error) -> Self {
        let Some(error) = error.as_db_error() else {
            return Self { code: "08006".into(), message: format!("{error:?}"), ..Self::default() };
        };
        Self {
            code: error.code().code().into(),
            message: error.message().into(),
            detail: error.detail().unwrap_or_default().into(),
            hint: error.hint().unwrap_or_default().into(),
            context: error.where_().unwrap_or_default().into(),
        }
    }
}

impl fmt::Display for SqlError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "ERROR {}: {}", self.code, self.message)?;
        for (label, text) in
            [("DETAIL", &self.detail), ("HINT", &self.hint), ("CONTEXT", &self.context)]
        {
            if !text.is_empty() {
                write!(formatter, "\n{label}: {text}")?;
            }
        }
        Ok(())
    }
}
