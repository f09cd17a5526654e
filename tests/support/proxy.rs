//! An HTTP proxy on loopback, in front of a real ArcadeDB, that breaks requests and replies on demand.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{ArcadeEndpoint, eventually};

#[derive(Clone, Debug, PartialEq)]
pub enum ProxyFault {
    /// The request is carried out, and the connection closed.
    LoseReply,
    /// The request is carried out late, and answered.
    Delay(Duration),
    /// The connection is closed at once, and the request carried out late.
    DeliverLate(Duration),
    /// The connection is closed, and the request kept for `deliver_first_kept`.
    Keep,
    /// The connection is closed, and the request dropped.
    Reset,
    CutReply,
    GarbleReply,
    /// Answered here, with spaces for as long as the client reads.
    EndlessReply,
    /// Answered here, as a load balancer would.
    Status(u16),
    /// Answered here, as ArcadeDB would: with the request's values and credentials in the error.
    Echo(u16),
    /// Answered here, as ArcadeDB would if another transaction had changed one of its pages.
    Conflict,
    /// No answer while the fault is in force; then the connection is closed.
    Hang,
    /// The request is dropped, and the connection stays open and silent for as long as the client waits.
    Swallow,
    /// This text in the reply's body becomes that.
    Rewrite(&'static str, &'static str),
}

type Hook = Arc<dyn Fn(&str) + Send + Sync>;

#[derive(Default)]
struct Plan {
    always: Option<(String, ProxyFault)>,
    once: Option<(String, ProxyFault)>,
    injected: usize,
    /// The first line of each request.
    requests: Vec<String>,
    kept: Option<Vec<u8>>,
    before_reply: Option<Hook>,
    is_closed: bool,
}

/// Derefs to an endpoint that leads through it.
pub struct Proxy {
    endpoint: ArcadeEndpoint,
    upstream_port: u16,
    plan: Arc<Mutex<Plan>>,
}

/// What `once` waits for: a request that moves the checkpoint by itself, or a session's commit.
const WRITE: &str = "";

impl Proxy {
    pub fn to(upstream: &ArcadeEndpoint) -> Self {
        Self::start(upstream, None)
    }

    /// It speaks https to its clients, as `localhost`.
    pub fn with_tls(upstream: &ArcadeEndpoint, certificate: &[u8], key: &[u8]) -> Self {
        let identity = native_tls::Identity::from_pkcs8(certificate, key).unwrap();
        Self::start(upstream, Some(native_tls::TlsAcceptor::new(identity).unwrap()))
    }

    fn start(upstream: &ArcadeEndpoint, tls: Option<native_tls::TlsAcceptor>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let url = if tls.is_some() {
            format!("https://localhost:{port}")
        } else {
            format!("http://127.0.0.1:{port}")
        };
        let (plan, upstream_port) = (Arc::<Mutex<Plan>>::default(), upstream.port);
        let shared = plan.clone();
        std::thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !shared.lock().unwrap().is_closed)
            {
                let (plan, tls) = (shared.clone(), tls.clone());
                client.set_nodelay(true).unwrap();
                std::thread::spawn(move || match tls {
                    Some(tls) => tls
                        .accept(client)
                        .map_or(Ok(()), |client| serve(client, upstream_port, &plan)),
                    None => serve(client, upstream_port, &plan),
                });
            }
        });
        let endpoint = ArcadeEndpoint { url, port, password: upstream.password.clone() };
        Self { endpoint, upstream_port, plan }
    }

    /// Breaks the next request that commits.
    pub fn once(&self, fault: ProxyFault) {
        self.once_on(WRITE, fault);
    }

    /// Breaks the next request that holds `text`, in its head or its body.
    pub fn once_on(&self, text: &str, fault: ProxyFault) {
        self.plan.lock().unwrap().once = Some((text.into(), fault));
    }

    /// Breaks every request, until `clear`.
    pub fn always(&self, fault: ProxyFault) {
        self.always_on("HTTP/1.1", fault);
    }

    pub fn always_on(&self, text: &str, fault: ProxyFault) {
        self.plan.lock().unwrap().always = Some((text.into(), fault));
    }

    /// Calls `hook` with the body of each request that has been carried out, before its client hears of it.
    pub fn before_reply(&self, hook: impl Fn(&str) + Send + Sync + 'static) {
        self.plan.lock().unwrap().before_reply = Some(Arc::new(hook));
    }

    pub fn clear(&self) {
        let mut plan = self.plan.lock().unwrap();
        (plan.always, plan.once) = (None, None);
    }

    /// Sends ArcadeDB the first request that was kept, and returns the reply's status.
    pub fn deliver_first_kept(&self) -> u16 {
        let request = self.plan.lock().unwrap().kept.take().expect("a kept request");
        let mut upstream = TcpStream::connect(("127.0.0.1", self.upstream_port)).unwrap();
        upstream.write_all(&request).unwrap();
        let reply = Message::read(&mut BufReader::new(upstream)).unwrap();
        reply.head.split(' ').nth(1).unwrap().parse().unwrap()
    }

    /// How many requests have been broken.
    pub fn injected(&self) -> usize {
        self.plan.lock().unwrap().injected
    }

    /// Waits until more than `count` have been.
    #[track_caller]
    pub fn wait_past(&self, count: usize) {
        eventually("the proxy to break a request", || self.injected() > count);
    }

    /// How many requests have had `text` in their first line.
    pub fn requests(&self, text: &str) -> usize {
        self.plan.lock().unwrap().requests.iter().filter(|line| line.contains(text)).count()
    }
}

impl std::ops::Deref for Proxy {
    type Target = ArcadeEndpoint;

    fn deref(&self) -> &ArcadeEndpoint {
        &self.endpoint
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.clear();
        self.plan.lock().unwrap().is_closed = true;
        let _ = TcpStream::connect(("127.0.0.1", self.endpoint.port));
    }
}

impl Plan {
    fn fault_for(&mut self, request: &Message) -> Option<ProxyFault> {
        self.requests.push(request.head.lines().next().unwrap_or_default().into());
        let holds = |text: &str| {
            request.head.contains(text) || String::from_utf8_lossy(&request.body).contains(text)
        };
        let commits = || {
            holds("/api/v1/commit/")
                || holds("SET c.nonce") && !request.head.contains("arcadedb-session-id")
        };
        let applies = |(text, _): &mut (String, ProxyFault)| {
            if text == WRITE { commits() } else { holds(text) }
        };
        let fault = self.once.take_if(applies).or_else(|| self.always.clone().take_if(applies));
        self.injected += usize::from(fault.is_some());
        if matches!(fault, Some((_, ProxyFault::Keep))) {
            self.kept.get_or_insert_with(|| request.bytes());
        }
        fault.map(|(_, fault)| fault)
    }
}

struct Message {
    /// Without its length, and without the empty line.
    head: String,
    body: Vec<u8>,
}

impl Message {
    fn read(from: &mut impl BufRead) -> io::Result<Self> {
        let (mut head, mut length) = (String::new(), 0);
        loop {
            let mut line = String::new();
            if from.read_line(&mut line)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            match line.to_lowercase().strip_prefix("content-length:") {
                Some(digits) => length = digits.trim().parse().unwrap(),
                None if line == "\r\n" => break,
                None => head += &line,
            }
        }
        let mut body = vec![0; length];
        from.read_exact(&mut body).map(|()| Self { head, body })
    }

    fn bytes(&self) -> Vec<u8> {
        [format!("{}content-length: {}\r\n\r\n", self.head, self.body.len()).as_bytes(), &self.body]
            .concat()
    }

    fn reply(status: u16, body: String) -> Self {
        Self { head: format!("HTTP/1.1 {status} Injected\r\n"), body: body.into() }
    }
}

fn serve(client: impl Read + Write, upstream_port: u16, plan: &Mutex<Plan>) -> io::Result<()> {
    let (mut client, mut upstream) = (BufReader::new(client), None);
    let mut forward = |request: &Message| {
        if upstream.is_none() {
            let stream = TcpStream::connect(("127.0.0.1", upstream_port))?;
            stream.set_nodelay(true)?;
            upstream = Some(BufReader::new(stream));
        }
        let upstream = upstream.as_mut().unwrap();
        upstream.get_mut().write_all(&request.bytes())?;
        Message::read(upstream)
    };
    loop {
        let request = Message::read(&mut client)?;
        let fault = plan.lock().unwrap().fault_for(&request);
        let reply = match fault {
            None => forward(&request)?,
            Some(ProxyFault::Reset | ProxyFault::Keep) => return Ok(()),
            Some(ProxyFault::LoseReply) => return forward(&request).map(drop),
            Some(ProxyFault::Delay(time)) => {
                std::thread::sleep(time);
                forward(&request)?
            }
            Some(ProxyFault::DeliverLate(time)) => {
                drop(client);
                std::thread::sleep(time);
                return forward(&request).map(drop);
            }
            Some(ProxyFault::CutReply) => {
                let reply = forward(&request)?.bytes();
                return client.get_mut().write_all(&reply[..reply.len() - 5]);
            }
            Some(ProxyFault::GarbleReply) => {
                let mut reply = forward(&request)?;
                reply.body.reverse();
                reply
            }
            Some(ProxyFault::EndlessReply) => {
                client.get_mut().write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")?;
                return io::copy(&mut io::repeat(b' '), client.get_mut()).map(drop);
            }
            Some(ProxyFault::Rewrite(from, to)) => {
                let reply = forward(&request)?;
                Message {
                    body: String::from_utf8_lossy(&reply.body).replace(from, to).into(),
                    ..reply
                }
            }
            Some(ProxyFault::Status(status)) => {
                Message::reply(status, "<html>injected</html>".into())
            }
            Some(ProxyFault::Conflict) => {
                let class = "com.arcadedb.exception.ConcurrentModificationException";
                Message::reply(503, serde_json::json!({"exception": class}).to_string())
            }
            Some(ProxyFault::Echo(status)) => {
                let echo = format!("{}{}", request.head, String::from_utf8_lossy(&request.body));
                let class = "com.arcadedb.exception.CommandExecutionException";
                let error = serde_json::json!({"error": echo, "detail": echo, "exceptionArgs": echo, "exception": class});
                Message::reply(status, error.to_string())
            }
            Some(ProxyFault::Swallow) => return io::copy(&mut client, &mut io::sink()).map(drop),
            Some(ProxyFault::Hang) => {
                while matches!(plan.lock().unwrap().always, Some((_, ProxyFault::Hang))) {
                    std::thread::sleep(Duration::from_millis(10));
                }
                return Ok(());
            }
        };
        let hook = plan.lock().unwrap().before_reply.clone();
        hook.inspect(|hook| hook(&String::from_utf8_lossy(&request.body)));
        client.get_mut().write_all(&reply.bytes())?;
    }
}
