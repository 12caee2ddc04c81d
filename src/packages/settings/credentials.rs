//! The passwords and tokens of indexes. Each is sent only to its own server, and no installer sees one.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::percent_decode_str;
use url::Url;

#[derive(Default)]
pub struct Credentials(Vec<Credential>);

struct Credential {
    host: String,
    /// `None` is the port that the request's scheme implies.
    port: Option<u16>,
    /// Whether it is kept from plain HTTP.
    needs_tls: bool,
    /// Among those of one server, the one that shares most of a request's path is used.
    path: String,
    /// The value of `Authorization`.
    header: String,
}

pub fn basic(user: &str, password: &str) -> String {
    format!(
        "Basic {}",
        BASE64_STANDARD.encode(format!("{user}:{password}"))
    )
}

impl Credentials {
    pub fn add(&mut self, url: &Url, header: String) {
        self.0.push(Credential {
            host: url.host_str().unwrap_or_default().into(),
            port: url.port(),
            needs_tls: url.scheme() == "https",
            path: url.path().into(),
            header,
        });
    }

    /// Keeps the user and the password that `url` has, and returns it without them.
    pub fn take_from(&mut self, mut url: Url) -> Url {
        if !url.username().is_empty() || url.password().is_some() {
            let [user, password] = [url.username(), url.password().unwrap_or_default()]
                .map(|part| percent_decode_str(part).decode_utf8_lossy());
            self.add(&url, basic(&user, &password));
            // These fail only for a URL that can have neither.
            let _ = url.set_username("");
            let _ = url.set_password(None);
        }
        url
    }

    /// Adds what a `.netrc` has for each of `indexes` that has no credential yet.
    pub fn add_netrc<'a>(&mut self, netrc: &str, indexes: impl Iterator<Item = &'a Url>) {
        let lines = netrc
            .lines()
            .filter(|line| !line.trim_start().starts_with('#'));
        let words: Vec<_> = lines.flat_map(str::split_whitespace).collect();
        for index in indexes {
            let mut entries = words
                .split(|word| ["machine", "default"].contains(word))
                .skip(1);
            let entry = entries.find(|entry| entry.first().copied() == index.host_str());
            if let Some(entry) = entry
                && self.header(index).is_none()
            {
                let value = |key| {
                    let pair = entry[1..].chunks_exact(2).find(|pair| pair[0] == key);
                    pair.map_or("", |pair| pair[1].trim_matches('"'))
                };
                self.add(index, basic(value("login"), value("password")));
            }
        }
    }

    pub fn header(&self, url: &Url) -> Option<&str> {
        let is_for_server = |credential: &&Credential| {
            url.host_str() == Some(&credential.host)
                && url.port() == credential.port
                && (url.scheme() == "https" || !credential.needs_tls)
        };
        let shared = |credential: &&Credential| {
            let pairs = credential.path.split('/').zip(url.path().split('/'));
            let count = pairs.take_while(|(left, right)| left == right).count();
            (count, url.path().starts_with(&credential.path))
        };
        let best = self.0.iter().filter(is_for_server).max_by_key(shared);
        best.map(|credential| credential.header.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_goes_only_to_its_own_server() {
        let url = |text: &str| Url::parse(text).unwrap();
        let mut credentials = Credentials::default();
        let plain = credentials.take_from(url("https://me:p%40ss@a.example/one/simple/"));
        credentials.take_from(url("https://you:other@a.example/two/simple/"));
        let from_netrc = url("https://b.example/");
        let netrc =
            "machine c.example login c password d\nmachine b.example\n login e\n password f";
        credentials.add_netrc(netrc, [&from_netrc].into_iter());

        assert_eq!(plain.as_str(), "https://a.example/one/simple/");
        let header = |text| credentials.header(&url(text)).map(String::from);
        assert_eq!(
            header("https://a.example/one/files/x"),
            Some(basic("me", "p@ss"))
        );
        assert_eq!(header("https://b.example/x"), Some(basic("e", "f")));
        for other in [
            "http://a.example/one/",
            "https://a.example:8443/",
            "https://c.example/",
        ] {
            assert_eq!(header(other), None, "{other}");
        }
    }
}
