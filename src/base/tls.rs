//! The cryptography behind TLS, for clients and the server.

use rustls::crypto::CryptoProvider;

pub fn provider() -> CryptoProvider {
    #[expect(
        deprecated,
        reason = "it has no post-quantum key exchange, but is small enough for a gateway"
    )]
    rustls::crypto::ring::default_provider()
}
