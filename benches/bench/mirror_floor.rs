//! The mirror's reference: ArcadeDB, syncing to disk, fed ready-made bodies over one bare connection.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::report::milliseconds;
use crate::support::{ArcadeEndpoint, Graph};

const BATCH: usize = 5_000;
const COLUMNS: [(&str, &str); 6] = [
    ("id", "LONG"),
    ("name", "STRING"),
    ("email", "STRING"),
    ("pid", "LONG"),
    ("price", "DECIMAL"),
    ("at", "DATETIME_MICROS"),
];
const FENCE: &str =
    "MATCH (c:Mark) SET c.nonce = $new WITH c WHERE c.lsn = $old SET c.lsn = $new WITH c";
pub const UPSERT: &str = "MERGE (n:t {id: r[0]}) SET n.name = r[1], n.email = r[2], n.pid = r[3], n.price = r[4], n.at = r[5]";
pub const DELETE: &str = "MATCH (n:t {id: r[0]}) DETACH DELETE n";
pub const EDGE: &str = "WITH n, r MATCH (p:p {id: r[3]}) MERGE (n)-[:PID]->(p)";

/// The same rows in Postgres: `i` is the key, `v` the version and `parents` their number.
pub const TABLE: &str =
    "(id bigint PRIMARY KEY, name text, email text, pid bigint, price numeric, at timestamp)";
pub const ROW: &str = "i, 'customer name ' || i || ' v' || v, 'user' || i || '@example.com', i::int8 * 7919 % parents,
    i % 9999 + 0.25, '2026-03-10 02:00'::timestamp + (i % 999999) * interval '1 us'";

pub fn row(key: u64, version: u64, parents: u64) -> Value {
    let (name, at) = (
        format!("customer name {key} v{version}"),
        format!("2026-03-10T02:00:00.{:06}", key % 999_999),
    );
    json!([
        key,
        name,
        format!("user{key}@example.com"),
        key * 7919 % parents,
        format!("{}.25", key % 9999),
        at
    ])
}

pub struct Connection {
    stream: BufReader<TcpStream>,
    head: String,
    database: String,
    session: String,
}

impl Connection {
    pub fn to(graph: &Graph) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", graph.endpoint.port)).unwrap();
        stream.set_nodelay(true).unwrap();
        let credentials = BASE64_STANDARD.encode(format!("root:{}", graph.endpoint.password));
        let head = format!("Host: localhost\r\nAuthorization: Basic {credentials}\r\n");
        Self {
            stream: BufReader::new(stream),
            head,
            database: graph.name.clone(),
            session: String::new(),
        }
    }

    pub fn request(&self, endpoint: &str, body: &str) -> Vec<u8> {
        let Self { head, database, session, .. } = self;
        format!("POST /api/v1/{endpoint}/{database} HTTP/1.1\r\n{head}{session}Content-Length: {}\r\n\r\n{body}", body.len()).into()
    }

    pub fn send(&mut self, request: &[u8]) -> String {
        self.stream.get_mut().write_all(request).unwrap();
        let (mut status, mut length) = (String::new(), 0);
        self.stream.read_line(&mut status).unwrap();
        for line in
            self.stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty())
        {
            match line.split_once(": ").unwrap() {
                ("Content-Length", digits) => length = digits.parse().unwrap(),
                ("arcadedb-session-id", _) => self.session = line + "\r\n",
                _ => {}
            }
        }
        let mut reply = vec![0; length];
        self.stream.read_exact(&mut reply).unwrap();
        let reply = String::from_utf8(reply).unwrap();
        assert!(status.starts_with("HTTP/1.1 2"), "{status}{reply}");
        reply
    }
}

pub fn body(language: &str, statement: &str, parameters: Value) -> String {
    json!({"language": language, "command": statement, "params": parameters}).to_string()
}

/// A database with the types `t` and `p`, dropped with this value.
pub struct Floor {
    pub graph: Graph,
    pub connection: Connection,
    lsn: u64,
}

impl Floor {
    pub fn new() -> Self {
        let graph = Graph::at(&ArcadeEndpoint::shared(), &format!("floor_{}", fastrand::u32(..)));
        graph.create();
        let mut script = "ALTER DATABASE `arcadedb.txWalFlush` 1; CREATE EDGE TYPE PID; CREATE VERTEX TYPE Mark;".to_owned();
        for name in ["t", "p"] {
            script += &format!("CREATE VERTEX TYPE {name};");
            script.extend(COLUMNS.map(|(column, data_type)| {
                format!("CREATE PROPERTY {name}.{column} {data_type};")
            }));
            script += &format!("CREATE INDEX ON {name} (id) UNIQUE;");
        }
        graph.sql(&(script + "INSERT INTO Mark SET lsn = 0"));
        Self { connection: Connection::to(&graph), graph, lsn: 0 }
    }

    /// One fenced request that runs `statement` for each row `r`.
    pub fn fenced(&mut self, statement: &str, rows: &[Value]) -> Vec<u8> {
        self.lsn += 1;
        let statement = format!("{FENCE} CALL {{ UNWIND $rows AS r {statement} }} RETURN c.lsn");
        self.connection.request(
            "command",
            &body(
                "cypher",
                &statement,
                json!({"old": self.lsn - 1, "new": self.lsn, "rows": rows}),
            ),
        )
    }

    /// Rows a second.
    pub fn apply(&mut self, statement: &str, rows: impl Iterator<Item = Value>) -> f64 {
        let rows: Vec<Value> = rows.collect();
        let requests: Vec<_> =
            rows.chunks(BATCH).map(|batch| self.fenced(statement, batch)).collect();
        self.rate(rows.len(), &requests)
    }

    /// The same by SQL's plain insert, the fastest that is atomic.
    pub fn insert(&mut self, rows: impl Iterator<Item = Value>) -> f64 {
        let record = |row: Value| {
            COLUMNS.iter().map(|column| column.0).zip(row.as_array().unwrap().clone()).collect()
        };
        let records: Vec<Value> = rows.map(record).collect();
        let script =
            "UPDATE Mark SET nonce = :new; LET c = UPDATE Mark SET lsn = :new WHERE lsn = :old;
            IF ($c[0].count <> 1) { RETURN []; } INSERT INTO t CONTENT :rows; RETURN :new";
        let request = |batch| {
            self.lsn += 1;
            self.connection.request(
                "command",
                &body(
                    "sqlscript",
                    script,
                    json!({"old": self.lsn - 1, "new": self.lsn, "rows": batch}),
                ),
            )
        };
        let requests: Vec<_> = records.chunks(BATCH).map(request).collect();
        self.rate(records.len(), &requests)
    }

    /// The same with a session for each transaction of `size` rows, and a request for each row.
    pub fn row_by_row(&mut self, size: usize, rows: impl Iterator<Item = Value>) -> f64 {
        let bodies: Vec<_> = rows
            .map(|row| body("cypher", &format!("WITH $r AS r {UPSERT}"), json!({"r": row})))
            .collect();
        let [read, write] = ["MATCH (c:Mark) RETURN c", "MATCH (c:Mark) SET c.nonce = rand()"]
            .map(|text| body("cypher", text, json!({})));
        let connection = &mut self.connection;
        let time = milliseconds(|| {
            for transaction in bodies.chunks(size) {
                connection.send(&connection.request("begin", ""));
                for body in [&read].into_iter().chain(transaction).chain([&write]) {
                    connection.send(&connection.request("command", body));
                }
                connection.send(&connection.request("commit", ""));
                connection.session.clear();
            }
        });
        bodies.len() as f64 / time * 1e3
    }

    fn rate(&mut self, rows: usize, requests: &[Vec<u8>]) -> f64 {
        // ArcadeDB closes a connection that has been idle.
        self.connection = Connection::to(&self.graph);
        let time =
            milliseconds(|| requests.iter().for_each(|request| _ = self.connection.send(request)));
        assert_eq!(self.graph.value("MATCH (c:Mark) RETURN c.lsn"), self.lsn);
        rows as f64 / time * 1e3
    }
}

impl Drop for Floor {
    fn drop(&mut self) {
        self.graph.endpoint.drop_database(&self.graph.name);
    }
}
