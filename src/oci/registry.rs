//! A reference, the registry that it names, and the credentials that Docker or Podman has for that.

use std::time::Duration;

use docker_credential::{CredentialRetrievalError as LookupError, DockerCredential};
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as Error, OciErrorCode};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};

use crate::base::text;
use crate::result::{Code, Failure};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a response may take to begin. For an upload, that includes the time to send it.
const READ_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Registry {
    pub(super) reference: Reference,
    pub(super) client: Client,
    pub(super) auth: RegistryAuth,
    /// The scheme that the reference was written with, or "".
    scheme: &'static str,
}

impl Registry {
    /// Unless the reference begins with a scheme, the client uses HTTPS, or plain HTTP for this machine.
    pub fn new(written: &str) -> Result<Self, Failure> {
        let invalid = |why: String| Code::INVALID_CONFIG.because(why);
        let scheme = ["http://", "https://", "oci://"]
            .into_iter()
            .find(|scheme| written.starts_with(scheme))
            .unwrap_or_default();
        let reference: Reference = written[scheme.len()..].parse().map_err(|error| {
            invalid(format!(
                "that is not a reference, such as registry.example.com/team/weather:1.3.0: {error}"
            ))
        })?;
        // Otherwise a typo could send a skill to Docker Hub.
        if !written[scheme.len()..].starts_with(&format!("{}/", reference.registry())) {
            return Err(invalid(format!(
                "a reference must begin with its registry, as in {}",
                reference.whole()
            )));
        }
        let host = reference
            .registry()
            .rsplit_once(':')
            .map_or(reference.registry(), |(host, _)| host);
        let is_http = scheme == "http://"
            || (scheme != "https://" && ["localhost", "127.0.0.1"].contains(&host));
        let config = ClientConfig {
            protocol: if is_http {
                ClientProtocol::Http
            } else {
                ClientProtocol::Https
            },
            use_monolithic_push: true,
            connect_timeout: Some(CONNECT_TIMEOUT),
            read_timeout: Some(READ_TIMEOUT),
            ..ClientConfig::default()
        };
        let _ = crate::base::tls::provider().install_default();
        let client = Client::try_from(config).map_err(|error| invalid(text::root_cause(&error)))?;
        Ok(Self {
            auth: credentials(reference.resolve_registry()).map_err(invalid)?,
            client,
            reference,
            scheme,
        })
    }

    /// The last segment of the repository's name.
    pub fn name(&self) -> &str {
        self.reference
            .repository()
            .rsplit('/')
            .next()
            .unwrap_or_default()
    }

    /// Gives a reference that was written without a tag the tag `version`. A tag cannot hold semver's `+`, so that
    /// becomes `_`.
    pub fn tagged(mut self, written: &str, version: &semver::Version) -> Result<Self, Failure> {
        if self.reference.digest().is_some() {
            return Err(Code::INVALID_CONFIG.because("push takes a tag; it prints the digest"));
        } else if written.ends_with(self.reference.repository()) {
            self.reference = Reference::with_tag(
                self.reference.registry().into(),
                self.reference.repository().into(),
                version.to_string().replace('+', "_"),
            );
        }
        Ok(self)
    }

    pub(super) fn pinned(&self, digest: &str) -> String {
        let tag = self
            .reference
            .tag()
            .map_or(String::new(), |tag| format!(":{tag}"));
        format!(
            "{}{}/{}{tag}@{digest}",
            self.scheme,
            self.reference.registry(),
            self.reference.repository()
        )
    }
}

/// The saved login for `registry`. No error quotes a credential helper, which may have printed the secret.
fn credentials(registry: &str) -> Result<RegistryAuth, String> {
    let name = if registry == "index.docker.io" {
        "https://index.docker.io/v1/"
    } else {
        registry
    };
    let found = [
        docker_credential::get_credential,
        docker_credential::get_podman_credential,
    ]
    .into_iter()
    .map(|lookup| lookup(name));
    for found in found {
        match found {
            Ok(DockerCredential::UsernamePassword(user, password)) => {
                return Ok(RegistryAuth::Basic(user, password));
            }
            Ok(DockerCredential::IdentityToken(_)) => {
                return Err(format!(
                    "the login for {registry} is an identity token; log in with a password or an access token"
                ));
            }
            Err(LookupError::CredentialDecodingError) => {
                return Err(format!("the saved login for {registry} cannot be read"));
            }
            Err(_) => {}
        }
    }
    Ok(RegistryAuth::Anonymous)
}

/// Picks the error code for an error of the OCI client.
pub fn to_failure(error: &(dyn std::error::Error + 'static), message: String) -> Failure {
    let has = |wanted: &[OciErrorCode]| matches!(error.downcast_ref(), Some(Error::RegistryError { envelope, .. }) if envelope.errors.iter().any(|error| wanted.contains(&error.code)));
    let is_refused = matches!(
        error.downcast_ref(),
        Some(
            Error::UnauthorizedError { .. }
                | Error::AuthenticationFailure(_)
                | Error::ServerError {
                    code: 401 | 403,
                    ..
                }
        )
    );
    if is_refused || has(&[OciErrorCode::Unauthorized, OciErrorCode::Denied]) {
        Code::UNAUTHENTICATED
            .because(message)
            .suggest("Log in with docker, podman or oras.")
    } else if has(&[
        OciErrorCode::ManifestUnknown,
        OciErrorCode::NameUnknown,
        OciErrorCode::NotFound,
    ]) {
        Code::SKILL_NOT_FOUND.because(message)
    } else {
        Code::STORE_UNAVAILABLE.because(message)
    }
}
