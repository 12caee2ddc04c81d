//! JSON Web Tokens, checked against the operator's keys.

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use jsonwebtoken::crypto::{CryptoProvider, JwtVerifier, KeyUtils};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{
    Algorithm, AlgorithmFamily, DecodingKey, DecodingKeyKind, Validation, signature,
};
use ring::signature::{self as ring_signature, RsaPublicKeyComponents, UnparsedPublicKey};
use serde_json::{Value, json};

use crate::base::clock;
use crate::base::document::{MAX_FILE, read_small};
use crate::base::http::{client_builder, read_body};
use crate::base::json::{self, Json};
use crate::base::sync::{lock, offload};
use crate::config::serve::{Jwks, Jwt};
use crate::result::{Code, Failure};

/// Keys from a URL are fetched again when they are this old. A file is read for each token.
const REFRESH_AFTER: Duration = Duration::from_secs(300);
/// A token with an unknown key id causes a fetch too, but no more often than this.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(10);
/// While fetches fail, the cached keys are used until they are this old.
const MAX_KEY_AGE: Duration = Duration::from_secs(3600);
/// How far the issuer's clock may be from ours.
const LEEWAY_SECONDS: f64 = 60.0;
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);

/// Verifies signatures with `ring`, which TLS needs anyway. It cannot sign.
static RING: CryptoProvider = CryptoProvider {
    signer_factory: |_, _| Err(ErrorKind::InvalidAlgorithm.into()),
    verifier_factory: |algorithm, key| {
        Ok(Box::new(Verifier {
            algorithm: *algorithm,
            key: key.clone(),
        }))
    },
    key_utils: KeyUtils::new_unimplemented(),
};

#[derive(Default)]
pub struct KeyCache {
    state: Mutex<CacheState>,
    /// Held during a fetch, so that there is one at a time.
    fetch_lock: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct CacheState {
    /// From the last fetch that succeeded.
    key_set: Option<KeySet>,
    last_fetch_began: Option<Instant>,
    last_error: Option<String>,
}

struct KeySet {
    keys: Vec<Jwk>,
    source: Jwks,
    fetched: Instant,
}

impl KeyCache {
    /// Returns the token's subject, and the permissions that it claims.
    pub async fn verify(
        &self,
        token: &str,
        settings: &Jwt,
    ) -> Result<(String, BTreeSet<String>), Failure> {
        let refuse =
            |why: &str| Code::UNAUTHENTICATED.because(format!("the JWT is not accepted: {why}"));
        let _ = RING.install_default();
        let header =
            jsonwebtoken::decode_header(token).map_err(|_| refuse("its header cannot be read"))?;
        let mut validation = Validation::new(header.alg);
        validation.set_required_spec_claims(&["iss", "aud", "sub"]);
        validation.set_issuer(&[&settings.issuer]);
        validation.set_audience(&[&settings.audience]);
        // `exp` and `nbf` may have fractions, so `read_claims` checks them.
        validation.validate_exp = false;

        let mut refusal = refuse("none of the operator's keys is its key");
        for key in self.find(&settings.jwks, header.kid.as_deref()).await? {
            let allows_algorithm = key
                .common
                .key_algorithm
                .is_none_or(|only| json!(only) == json!(header.alg));
            // A key that is published must never be taken for a shared secret.
            let is_public = |key: &DecodingKey| {
                key.family() == header.alg.family() && key.family() != AlgorithmFamily::Hmac
            };
            let Ok(key) = DecodingKey::from_jwk(&key) else {
                continue;
            };
            if !allows_algorithm || !is_public(&key) {
                continue;
            }
            refusal = match jsonwebtoken::decode::<Json>(token, &key, &validation)
                .map_err(|error| error.into_kind())
            {
                Ok(token) => {
                    return read_claims(&token.claims, &settings.claim).map_err(|why| refuse(&why));
                }
                Err(ErrorKind::InvalidSignature) => refuse("its signature is wrong"),
                Err(ErrorKind::InvalidIssuer | ErrorKind::InvalidAudience) => {
                    refuse("it has another issuer or audience")
                }
                Err(ErrorKind::MissingRequiredClaim(claim)) => {
                    refuse(&format!("it has no {claim}"))
                }
                Err(_) => refuse("its claims cannot be read"),
            };
        }
        Err(refusal)
    }

    /// The keys with this `id`, or all if the token names none. A request that finds a fresh key waits for no fetch,
    /// and a failed fetch keeps the cache. So a forged token can neither delay other callers nor cost them their keys.
    async fn find(&self, source: &Jwks, id: Option<&str>) -> Result<Vec<Jwk>, Failure> {
        let (refresh_after, min_interval) = match source {
            Jwks::Web(_) => (REFRESH_AFTER, MIN_FETCH_INTERVAL),
            Jwks::File(_) => (Duration::ZERO, Duration::ZERO),
        };
        if let Some(keys) = self.cached(source, id, refresh_after)
            && !keys.is_empty()
        {
            return Ok(keys);
        }
        let _fetching = self.fetch_lock.lock().await;
        let last_fetch_began = lock(&self.state).last_fetch_began;
        if last_fetch_began.is_none_or(|began| began.elapsed() >= min_interval) {
            self.refresh(source).await;
        }
        self.cached(source, id, MAX_KEY_AGE).ok_or_else(|| {
            let state = lock(&self.state);
            let why = state
                .last_error
                .as_deref()
                .unwrap_or("they have not come yet");
            Code::INTERNAL.because(format!("cannot read the keys for JWTs: {why}"))
        })
    }

    /// `None` if the cache has no key set from `source` that is younger than `max_age`.
    fn cached(&self, source: &Jwks, id: Option<&str>, max_age: Duration) -> Option<Vec<Jwk>> {
        let state = lock(&self.state);
        let set = state
            .key_set
            .as_ref()
            .filter(|set| set.source == *source && set.fetched.elapsed() < max_age)?;
        let has_id = |key: &&Jwk| id.is_none_or(|id| key.common.key_id.as_deref() == Some(id));
        Some(set.keys.iter().filter(has_id).cloned().collect())
    }

    async fn refresh(&self, source: &Jwks) {
        lock(&self.state).last_fetch_began = Some(Instant::now());
        let fetched = fetch(source).await;
        let mut state = lock(&self.state);
        match fetched {
            Ok(keys) => {
                state.key_set = Some(KeySet {
                    keys,
                    source: source.clone(),
                    fetched: Instant::now(),
                });
                state.last_error = None;
            }
            Err(error) => state.last_error = Some(error),
        }
    }
}

/// Checks the token's times. Returns its subject, and the permissions under `claim`.
fn read_claims(claims: &Value, claim: &str) -> Result<(String, BTreeSet<String>), String> {
    let now = clock::now() as f64 / 1000.0;
    let subject = claims["sub"].as_str().unwrap_or_default();
    if claims["exp"].as_f64().ok_or("it has no exp")? + LEEWAY_SECONDS < now {
        return Err("it has expired".into());
    } else if claims.get("nbf").is_some_and(|start| {
        start
            .as_f64()
            .is_none_or(|start| start - LEEWAY_SECONDS > now)
    }) {
        return Err("it is not valid yet".into());
    }
    crate::policy::access::check_name("its subject", subject)?;
    let permissions = match &claims[claim] {
        Value::String(list) => list.split_whitespace().map(String::from).collect(),
        list => list
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .map(String::from)
            .collect(),
    };
    Ok((subject.into(), permissions))
}

/// The signing keys at `source`. A key of an unknown kind is skipped.
async fn fetch(source: &Jwks) -> Result<Vec<Jwk>, String> {
    let bytes = match source {
        Jwks::File(path) => {
            let path = path.clone();
            let read = offload(move || File::open(path).and_then(read_small)).await;
            read.map_err(|error| error.to_string())?
        }
        Jwks::Web(url) => download(url.clone()).await?,
    };
    let set =
        Json::parse(&bytes, json::MAX_VALUES).map_err(|reason| format!("the JWKS {reason}"))?;
    let keys = set["keys"]
        .as_array()
        .ok_or("the JWKS has no \"keys\"")?
        .iter()
        .filter_map(|key| serde_json::from_value::<Jwk>(key.clone()).ok());
    Ok(keys
        .filter(|key| {
            key.common
                .public_key_use
                .as_ref()
                .is_none_or(|purpose| *purpose == PublicKeyUse::Signature)
        })
        .collect())
}

/// No error quotes the URL, which may hold a credential.
async fn download(url: url::Url) -> Result<Vec<u8>, String> {
    let describe = |error: reqwest::Error| error.without_url().to_string();
    // Building a client reads the system's certificates.
    let client = offload(|| client_builder().timeout(FETCH_TIMEOUT).build()).await;
    let response = client.map_err(describe)?.get(url).send().await;
    let response = response
        .and_then(reqwest::Response::error_for_status)
        .map_err(describe)?;
    match read_body(response, MAX_FILE as usize).await {
        Ok(body) => Ok(body.into()),
        Err(error) => Err(match error.downcast::<reqwest::Error>() {
            Ok(error) => describe(*error),
            Err(error) => error.to_string(),
        }),
    }
}

struct Verifier {
    algorithm: Algorithm,
    key: DecodingKey,
}

impl signature::Verifier<Vec<u8>> for Verifier {
    fn verify(&self, message: &[u8], signed: &Vec<u8>) -> Result<(), signature::Error> {
        let verified = match self.key.kind() {
            DecodingKeyKind::RsaModulusExponent { n, e } => RsaPublicKeyComponents { n, e }.verify(
                match self.algorithm {
                    Algorithm::RS256 => &ring_signature::RSA_PKCS1_2048_8192_SHA256,
                    Algorithm::RS384 => &ring_signature::RSA_PKCS1_2048_8192_SHA384,
                    Algorithm::RS512 => &ring_signature::RSA_PKCS1_2048_8192_SHA512,
                    Algorithm::PS256 => &ring_signature::RSA_PSS_2048_8192_SHA256,
                    Algorithm::PS384 => &ring_signature::RSA_PSS_2048_8192_SHA384,
                    Algorithm::PS512 => &ring_signature::RSA_PSS_2048_8192_SHA512,
                    _ => return Err(signature::Error::new()),
                },
                message,
                signed,
            ),
            DecodingKeyKind::SecretOrDer(key) => {
                let algorithm: &dyn ring_signature::VerificationAlgorithm = match self.algorithm {
                    Algorithm::ES256 => &ring_signature::ECDSA_P256_SHA256_FIXED,
                    Algorithm::ES384 => &ring_signature::ECDSA_P384_SHA384_FIXED,
                    Algorithm::EdDSA => &ring_signature::ED25519,
                    _ => return Err(signature::Error::new()),
                };
                UnparsedPublicKey::new(algorithm, key).verify(message, signed)
            }
        };
        verified.map_err(|_| signature::Error::new())
    }
}

impl JwtVerifier for Verifier {
    fn algorithm(&self) -> Algorithm {
        self.algorithm
    }
}
