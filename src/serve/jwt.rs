//! JSON Web Tokens, checked against the operator's keys.

use std::collections::BTreeSet;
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
use crate::base::http::client_builder;
use crate::base::json::{self, Json};
use crate::base::sync::lock;
use crate::config::serve::{Jwks, Jwt};
use crate::result::{Code, Failure};

/// Keys are read again when they are this old, and if a token's is not among them, no sooner than this.
const FRESH: Duration = Duration::from_secs(300);
const SOONEST: Duration = Duration::from_secs(10);
/// While that fails, the old ones serve until they are this old.
const STALE: Duration = Duration::from_secs(3600);
/// For clocks that differ, in seconds.
const LEEWAY: f64 = 60.0;
const TIMEOUT: Duration = Duration::from_secs(5);

/// It only verifies, with the `ring` that TLS has brought.
static RING: CryptoProvider = CryptoProvider {
    signer_factory: |_, _| Err(ErrorKind::InvalidAlgorithm.into()),
    verifier_factory: |algorithm, key| Ok(Box::new(Verifier(*algorithm, key.clone()))),
    key_utils: KeyUtils::new_unimplemented(),
};

#[derive(Default)]
pub struct Keys {
    known: Mutex<Known>,
    /// One request at a time fetches.
    turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Known {
    /// The last keys that came, from where and when.
    keys: Option<(Vec<Jwk>, Jwks, Instant)>,
    /// When a fetch last began, and why it failed.
    tried: Option<Instant>,
    trouble: Option<String>,
}

impl Keys {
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
        // Its times may have fractions, so `identity` reads them.
        validation.validate_exp = false;

        let mut refusal = refuse("none of the operator's keys is its key");
        for key in self.find(&settings.jwks, header.kid.as_deref()).await? {
            let fits = key
                .common
                .key_algorithm
                .is_none_or(|only| json!(only) == json!(header.alg));
            // A key that is published must never be taken for a shared secret.
            let is_public = |key: &DecodingKey| {
                key.family() == header.alg.family() && key.family() != AlgorithmFamily::Hmac
            };
            let Some(key) = DecodingKey::from_jwk(&key)
                .ok()
                .filter(|key| fits && is_public(key))
            else {
                continue;
            };
            refusal = match jsonwebtoken::decode::<Json>(token, &key, &validation)
                .map_err(|error| error.into_kind())
            {
                Ok(token) => {
                    return identity(&token.claims, &settings.claim).map_err(|why| refuse(&why));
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

    /// No stranger's token can cost the others the keys that they have, or make them wait.
    async fn find(&self, from: &Jwks, id: Option<&str>) -> Result<Vec<Jwk>, Failure> {
        let named = |age| {
            let known = lock(&self.known);
            let (keys, ..) = known
                .keys
                .as_ref()
                .filter(|(_, place, time)| place == from && time.elapsed() < age)?;
            Some(Vec::from_iter(
                keys.iter()
                    .filter(|key| id.is_none_or(|id| key.common.key_id.as_deref() == Some(id)))
                    .cloned(),
            ))
        };
        let (fresh, soonest) = if let Jwks::Web(_) = from {
            (FRESH, SOONEST)
        } else {
            Default::default()
        };
        if let Some(keys) = named(fresh).filter(|keys| !keys.is_empty()) {
            return Ok(keys);
        }
        let _turn = self.turn.lock().await;
        if lock(&self.known)
            .tried
            .is_none_or(|tried| tried.elapsed() >= soonest)
        {
            lock(&self.known).tried = Some(Instant::now());
            let fetched = fetch(from).await;
            let mut known = lock(&self.known);
            known.trouble = fetched
                .map(|keys| known.keys = Some((keys, from.clone(), Instant::now())))
                .err();
        }
        named(STALE).ok_or_else(|| {
            let why = lock(&self.known)
                .trouble
                .clone()
                .unwrap_or_else(|| "they have not come yet".into());
            Code::INTERNAL.because(format!("cannot read the keys for JWTs: {why}"))
        })
    }
}

fn identity(claims: &Value, claim: &str) -> Result<(String, BTreeSet<String>), String> {
    let now = clock::now() as f64 / 1000.0;
    let subject = claims["sub"].as_str().unwrap_or_default();
    if claims["exp"].as_f64().ok_or("it has no exp")? + LEEWAY < now {
        return Err("it has expired".into());
    } else if claims
        .get("nbf")
        .is_some_and(|start| start.as_f64().is_none_or(|start| start - LEEWAY > now))
    {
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

/// A key of a kind that is not known spoils no other.
async fn fetch(from: &Jwks) -> Result<Vec<Jwk>, String> {
    let bytes = match from {
        Jwks::File(path) => std::fs::File::open(path)
            .and_then(read_small)
            .map_err(|error| error.to_string())?,
        Jwks::Web(url) => download(url.clone())
            .await
            .map_err(|error| error.without_url().to_string())?,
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

async fn download(url: url::Url) -> reqwest::Result<Vec<u8>> {
    let mut response = client_builder()
        .timeout(TIMEOUT)
        .build()?
        .get(url)
        .send()
        .await?
        .error_for_status()?;
    let mut bytes = Vec::new();
    while let Some(chunk) = response
        .chunk()
        .await?
        .filter(|_| bytes.len() as u64 <= MAX_FILE)
    {
        bytes.extend(chunk);
    }
    Ok(bytes)
}

struct Verifier(Algorithm, DecodingKey);

impl signature::Verifier<Vec<u8>> for Verifier {
    fn verify(&self, message: &[u8], signed: &Vec<u8>) -> Result<(), signature::Error> {
        let verified = match self.1.kind() {
            DecodingKeyKind::RsaModulusExponent { n, e } => RsaPublicKeyComponents { n, e }.verify(
                match self.0 {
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
                let algorithm: &dyn ring_signature::VerificationAlgorithm = match self.0 {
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
        self.0
    }
}
