//! A `postgres://` URL, and how its server is authenticated.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::{Client, Config, NoTls};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::base::tls;

type Error = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone)]
pub struct Address {
    config: Config,
    /// A file of certificate authorities to trust in place of the system's.
    roots: Option<String>,
}

impl Address {
    /// Reads `url` as libpq does, except that TLS is always verified, and by default is required unless the server is
    /// on this machine. No error quotes the password.
    pub fn parse(url: &str) -> Result<Self, String> {
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err("it must begin with postgres://".into());
        }
        // Part of the password would be taken for the host, and shown.
        let login = url
            .split_once("://")
            .and_then(|(_, rest)| rest.rsplit_once('@'));
        if login.is_some_and(|(login, _)| login.contains(['@', '/', '?'])) {
            return Err("write @, / and ? in a name or password as %40, %2F and %3F".into());
        }
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        let mut mode = None;
        let mut roots = None;
        let mut rest = Vec::new();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=').unwrap_or_default() {
                ("sslmode", "disable") => mode = Some(SslMode::Disable),
                ("sslmode", "allow" | "prefer") => {}
                ("sslmode", "require" | "verify-ca" | "verify-full") => {
                    mode = Some(SslMode::Require)
                }
                ("sslrootcert", path) => {
                    roots = Some(percent_decode_str(path).decode_utf8_lossy().into_owned())
                }
                _ => rest.push(pair),
            }
        }
        let mut config: Config = format!("{base}?{}", rest.join("&"))
            .parse()
            .map_err(|error| crate::base::text::root_cause(&error))?;
        let is_local = |host: &Host| match host {
            Host::Tcp(name) => {
                name == "localhost"
                    || name
                        .parse()
                        .is_ok_and(|address: IpAddr| address.is_loopback())
            }
            Host::Unix(_) => true,
        };
        let is_local = roots.is_none()
            && config.get_hosts().iter().all(is_local)
            && config.get_hostaddrs().iter().all(IpAddr::is_loopback);
        config.ssl_mode(mode.unwrap_or(if is_local {
            SslMode::Disable
        } else {
            SslMode::Require
        }));
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        config
            .application_name("sandbox")
            .keepalives_idle(Duration::from_secs(5));
        Ok(Self {
            config,
            roots: roots.filter(|roots| roots != "system"),
        })
    }

    /// Connects, and spawns the connection's task on the current runtime.
    pub async fn connect(self) -> Result<Client, Error> {
        if self.config.get_ssl_mode() == SslMode::Disable {
            let (client, connection) = self.config.connect(NoTls).await?;
            tokio::spawn(connection);
            return Ok(client);
        }
        let builder = ClientConfig::builder_with_provider(Arc::new(tls::provider()))
            .with_safe_default_protocol_versions()?;
        let builder = match &self.roots {
            None => builder.with_platform_verifier()?,
            Some(path) => {
                let mut roots = RootCertStore::empty();
                let unreadable = |error| format!("cannot read sslrootcert: {error}");
                for certificate in CertificateDer::pem_file_iter(path).map_err(unreadable)? {
                    roots.add(certificate.map_err(unreadable)?)?;
                }
                builder.with_root_certificates(roots)
            }
        };
        let (client, connection) = self
            .config
            .connect(MakeRustlsConnect::new(builder.with_no_client_auth()))
            .await?;
        tokio::spawn(connection);
        Ok(client)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let host = match self.config.get_hosts().first() {
            Some(Host::Tcp(name)) => name.clone(),
            Some(Host::Unix(folder)) => folder.display().to_string(),
            None => "no host".into(),
        };
        write!(
            formatter,
            "PostgreSQL at {host}:{}",
            self.config.get_ports().first().unwrap_or(&5432)
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tls_is_required_of_a_server_elsewhere_unless_it_is_turned_off() {
        let needs_tls = |rest: &str| {
            Address::parse(&format!("postgres://u:p%3F@{rest}"))
                .unwrap()
                .config
                .get_ssl_mode()
                == SslMode::Require
        };
        let rests = [
            "db.test/a",
            "db.test/a?sslmode=prefer",
            "localhost,db.test/a",
            "localhost/a?sslrootcert=/ca",
            "db.test/a?sslmode=disable",
            "127.0.0.1/a",
            "/a?host=/run",
        ];
        assert_eq!(
            rests.map(needs_tls),
            [true, true, true, true, false, false, false]
        );
    }

    #[test]
    fn a_url_that_cannot_be_read_is_refused_without_its_password() {
        for (rest, words) in [
            ("u:hunter2@h/a?sslmode=never", "sslmode"),
            ("u:a@hunter2@h/a", "%40"),
            ("u:a/hunter2@h/a", "%2F"),
            ("h/a?password=a@hunter2", "%40"),
        ] {
            let error = Address::parse(&format!("postgres://{rest}")).err().unwrap();
            assert!(
                error.contains(words) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
