//! The flag for a host that init refused.

use std::net::IpAddr;

use sandbox_runner::{Host, Level, Protocol, RefusedHost};

use crate::manifest::grant::GrantKind;
use crate::manifest::hosts::{HostRule, Target};
use crate::result::Denied;

/// `words` are the program's arguments and its log. `None` if no grant could name that host.
pub fn denied(refused: &RefusedHost, words: &str, level: Level) -> Option<Denied> {
    let rule = |(protocol, port)| {
        Some(HostRule::exact(protocol, Target::of(&refused.host, port)?).to_string())
    };
    let (name, wanted) = match (refused.port, &refused.host) {
        (Some(port), _) => (rule(port)?, rule(port)?),
        (None, Host::Name(name)) => {
            let name = Target::new(name, 1)?.host.to_string();
            let wanted = port_beside(&name, words).and_then(|port| rule((Protocol::Tcp, port)));
            (name.clone(), wanted.unwrap_or(format!("{name}:PORT")))
        }
        (None, Host::Address(_)) => return None,
    };
    // A cloud's metadata service, which hands out the machine's keys, has such an address.
    let is_link_local = match refused.host {
        Host::Address(IpAddr::V4(address)) => address.is_link_local(),
        Host::Address(IpAddr::V6(address)) => address.is_unicast_link_local(),
        Host::Name(_) => false,
    };
    Some(Denied {
        kind: "host".into(),
        name,
        flag: (level != Level::Weak && !is_link_local).then(|| GrantKind::Host.flag(&wanted)),
    })
}

/// A lookup has no port. This is the one that `words` have for the host `name`, if they have one.
fn port_beside(name: &str, words: &str) -> Option<u16> {
    let name = regex::escape(name);
    let pattern =
        format!(r#"(?i-u)\b{name}(?::|['"]?,? port[ =])(\d+)|\b(https?)://{name}(?:[^\w.:-]|$)"#);
    let found = regex::bytes::Regex::new(&pattern)
        .ok()?
        .captures(words.as_bytes())?;
    match (found.get(1), found.get(2)) {
        (Some(port), _) => str::from_utf8(port.as_bytes()).ok()?.parse().ok(),
        (_, scheme) => Some(if scheme?.len() == "https".len() {
            443
        } else {
            80
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_names_port_is_taken_only_from_words_about_that_name() {
        for (words, port) in [
            ("curl\nhttps://a.test/x", Some(443)),
            ("GET http://A.test", Some(80)),
            ("https://a.test:8443/", Some(8443)),
            (
                "HTTPSConnectionPool(host='a.test', port=444): Max retries",
                Some(444),
            ),
            ("https://a.test.org/ aa.test:1 aXtest:2 a.test", None),
        ] {
            assert_eq!(port_beside("a.test", words), port, "{words}");
        }
    }
}
