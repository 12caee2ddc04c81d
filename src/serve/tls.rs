//! A server's TLS: for its own socket, and for the connections that it makes to brokers and outputs.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio_rustls::TlsAcceptor;

use crate::base::document::read_text;
use crate::base::tls::provider;
use crate::config::remote::TlsFiles;

pub fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor, String> {
    let config = ServerConfig::builder_with_provider(Arc::new(provider()))
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_no_client_auth()
        .with_single_cert(read_certificates(chain)?, read_key(key)?)
        .map_err(|error| unusable(chain, error))?;
    Ok(Arc::new(config).into())
}

/// Reads the files now, so that each connection has the latest certificates. This blocks.
pub fn client_config(files: &TlsFiles) -> Result<ClientConfig, String> {
    let builder = ClientConfig::builder_with_provider(Arc::new(provider()))
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?;
    let builder = match &files.ca {
        Some(ca) => {
            let mut roots = RootCertStore::empty();
            for certificate in read_certificates(&ca.0)? {
                roots
                    .add(certificate)
                    .map_err(|error| unusable(&ca.0, error))?;
            }
            builder.with_root_certificates(roots)
        }
        None => builder.with_platform_verifier().map_err(|error| {
            format!(
                "cannot use the system's certificates: {error}; install ca-certificates, or set ca"
            )
        })?,
    };
    let Some(identity) = &files.identity else {
        return Ok(builder.with_no_client_auth());
    };
    let chain = read_certificates(&identity.chain.0)?;
    builder
        .with_client_auth_cert(chain, read_key(&identity.key.0)?)
        .map_err(|error| unusable(&identity.key.0, error))
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let pem = read_pem(path)?;
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    match all.map_err(|error| unusable(path, error))? {
        all if all.is_empty() => Err(unusable(path, "it has no certificate in PEM")),
        all => Ok(all),
    }
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    PrivateKeyDer::from_pem_slice(read_pem(path)?.as_bytes()).map_err(|_| {
        unusable(
            path,
            "it has no private key in PEM, or only an encrypted one",
        )
    })
}

fn read_pem(path: &Path) -> Result<String, String> {
    read_text(path).map_err(|reason| unusable(path, reason))
}

fn unusable(path: &Path, reason: impl Display) -> String {
    format!("cannot use {} for TLS: {reason}", path.display())
}
