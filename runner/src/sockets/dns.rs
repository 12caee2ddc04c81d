//! The program's name server. It knows only the allowed names, and asks no other server.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::Instant;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

use super::routes::{Lookup, Routes};

pub const PORT: u16 = 53;
/// More than any one question takes.
const MAX_QUERY: usize = 512;
/// A stand-in address never changes, so any time will do.
const SECONDS_TO_LIVE: u32 = 3600;

/// Answers the queries that wait on `server`, until that time.
pub fn serve(server: &UdpSocket, routes: &mut Routes, until: Instant) {
    let mut query = [0; MAX_QUERY];
    while let Ok((length, client)) = server.recv_from(&mut query) {
        if let Some(answer) = answer(&query[..length], routes) {
            let _ = server.send_to(&answer, client);
        }
        if Instant::now() >= until {
            return;
        }
    }
}

/// `None` if `query` is not one question.
pub fn answer(query: &[u8], routes: &mut Routes) -> Option<Vec<u8>> {
    // Only the question is parsed. Compressed names in other records could take long.
    let (header, rest) = query.split_first_chunk::<6>()?;
    let rest = rest.get(6..rest.len().min(MAX_QUERY))?;
    if header[4..] != [0, 1] {
        return None;
    }
    let query = [header, &[0; 6], rest].concat();
    let query = Packet::parse(&query).ok()?;
    let question = query.questions.first()?;
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.push(question.clone());

    let labels = question.qname.as_bytes().map(String::from_utf8_lossy);
    let name = Vec::from_iter(labels).join(".").to_ascii_lowercase();
    let asks_for = |kind| question.qtype == QTYPE::TYPE(kind);
    match routes.look_up(&name) {
        Lookup::TooManyNames => *reply.rcode_mut() = RCODE::ServerFailure,
        Lookup::NotAllowed if !is_this_machine(&name) => {
            *reply.rcode_mut() = RCODE::NameError;
            if asks_for(TYPE::A) || asks_for(TYPE::AAAA) {
                routes.refuse_name(&name);
            }
        }
        found if asks_for(TYPE::A) => {
            let address = match found {
                Lookup::Found(address) => address,
                _ => Ipv4Addr::LOCALHOST,
            };
            let data = RData::A(address.into());
            let record =
                ResourceRecord::new(question.qname.clone(), CLASS::IN, SECONDS_TO_LIVE, data);
            reply.answers.push(record);
        }
        // The name exists, and has no record of that type.
        _ => {}
    }
    reply.build_bytes_vec_compressed().ok()
}

/// Without namespaces a program has the host's name, which its `/etc/hosts` lacks.
fn is_this_machine(name: &str) -> bool {
    name == "localhost"
        || nix::unistd::gethostname().is_ok_and(|own| own.eq_ignore_ascii_case(name))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::host::{AllowedHost, Host, Protocol};

    /// Asks for the IPv4 address of `A.test`.
    const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x01A\x04test\0\0\x01\0\x01";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 5000, ..Default::default() })]

        #[test]
        fn whatever_is_changed_in_a_query_only_the_allowed_name_gets_an_address(
            changes in prop::collection::vec((0..QUERY.len(), any::<u8>()), 0..4),
        ) {
            let allowed = [AllowedHost { protocol: Protocol::Tcp, host: Host::Name("a.test".into()), is_wildcard: false, port: 1 }];
            let mut query = QUERY.to_vec();
            changes.iter().for_each(|(place, byte)| query[*place] = *byte);
            let reply = answer(&query, &mut Routes::new(&allowed, 0));
            let addresses = reply.map_or(0, |reply| reply[7]);
            prop_assert!(addresses == 1 || query != QUERY);
            prop_assert!(addresses == 0 || query[12..20].eq_ignore_ascii_case(&QUERY[12..20]));
        }
    }
}
