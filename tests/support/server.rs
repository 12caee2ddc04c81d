//! A small HTTP server on loopback, which remembers what it was asked.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

#[derive(Clone)]
pub struct Server {
    pub port: u16,
    /// The certificate of its authority, in PEM, if it speaks TLS.
    pub authority: String,
    connections: Arc<AtomicUsize>,
    requests: Arc<Mutex<Vec<String>>>,
}

type Answer = dyn Fn(&str) -> String + Send + Sync;

impl Server {
    /// `answer` gets a whole request. If it gives nothing, the connection is closed.
    pub fn new(answer: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        Self::start(Arc::new(answer), None, String::new())
    }

    pub fn hello() -> Self {
        Self::new(|_| response("200 OK", "hello"))
    }

    /// As `localhost`.
    pub fn secure() -> Self {
        let authority = authority();
        let (own, key) = certificate(&authority);
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![own.into()], key)
            .unwrap();
        Self::start(
            Arc::new(|_| response("200 OK", "hello")),
            Some(Arc::new(config)),
            authority.pem(),
        )
    }

    fn start(answer: Arc<Answer>, tls: Option<Arc<ServerConfig>>, authority: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self {
            port: listener.local_addr().unwrap().port(),
            authority,
            connections: Arc::default(),
            requests: Arc::default(),
        };
        let own = server.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                own.connections.fetch_add(1, Ordering::SeqCst);
                let own = own.clone();
                let answer = answer.clone();
                let tls = tls.clone();
                thread::spawn(move || match tls {
                    Some(tls) => own.serve(
                        StreamOwned::new(ServerConnection::new(tls).unwrap(), stream),
                        &*answer,
                    ),
                    None => own.serve(stream, &*answer),
                });
            }
        });
        server
    }

    fn serve(&self, stream: impl Read + Write, answer: &Answer) -> Option<()> {
        let mut stream = BufReader::new(stream);
        loop {
            let mut request = String::new();
            while !request.ends_with("\r\n\r\n") {
                stream
                    .read_line(&mut request)
                    .ok()
                    .filter(|read| *read > 0)?;
            }
            let length = request
                .to_lowercase()
                .lines()
                .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            stream
                .by_ref()
                .take(length.unwrap_or(0))
                .read_to_string(&mut request)
                .ok()?;
            self.requests.lock().unwrap().push(request.clone());
            let answer = Some(answer(&request)).filter(|answer| !answer.is_empty())?;
            stream.get_mut().write_all(answer.as_bytes()).ok()?;
        }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }

    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    #[expect(deprecated, reason = "the one that the product is built with")]
    Arc::new(rustls::crypto::ring::default_provider())
}

/// `head` is the status, and any headers after it.
pub fn response(head: &str, body: &str) -> String {
    format!(
        "HTTP/1.1 {head}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

/// `line` is the method and the target.
pub fn request(line: &str, headers: &[&str]) -> String {
    let headers: String = headers
        .iter()
        .map(|header| format!("{header}\r\n"))
        .collect();
    format!("{line} HTTP/1.1\r\n{headers}\r\n")
}

pub type Authority = rcgen::CertifiedIssuer<'static, rcgen::KeyPair>;

pub fn authority() -> Authority {
    let mut params = rcgen::CertificateParams::default();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    params
        .distinguished_name
        .push(rcgen::DnType::CommonName, "Test authority");
    Authority::self_signed(params, rcgen::KeyPair::generate().unwrap()).unwrap()
}

/// A certificate for `localhost`, and its key.
pub fn certificate(authority: &Authority) -> (rcgen::Certificate, rcgen::KeyPair) {
    let key = rcgen::KeyPair::generate().unwrap();
    let params = rcgen::CertificateParams::new(["localhost".into()]).unwrap();
    (params.signed_by(&key, authority).unwrap(), key)
}
