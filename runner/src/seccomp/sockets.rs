//! The rules for sockets. No policy or grant lifts them.
//!
//! In a network namespace the kernel keeps a program in, and init only needs to hear of what is
//! meant for the supervisor. Without one, asking init must be the only way to get a socket or to
//! give it an address.

use libc::*;

use super::common::{DENY, by_size};
use super::context::RuleContext;
use super::tree::Word::Low;
use super::tree::{Answer, Event, MessageForm, Question, SocketCall, Tree};
use crate::device::DeviceKind;
use crate::wire::OWN_RECEIVE;

/// The bits of a socket's type that are not flags.
const TYPE_MASK: u32 = 0xf;
/// The system call returns zero, and does nothing.
const IGNORE: Answer = Answer::Fail(0);
const CREATE: Answer = Answer::Ask(Question::Socket(SocketCall::Create));

/// The rule for the allowed system call `name`, if it is one on sockets.
pub fn rule(name: &str, context: &RuleContext) -> Option<Tree> {
    use MessageForm::{Batch, Header, Plain};
    use SocketCall::{Bind, Connect, Listen, LocalAddress, PeerAddress, Receive, Send};

    let is_on_host = context.no_namespaces.is_some();
    let names_sockets = context.init_names_sockets();
    let has_can = context.has(DeviceKind::Can);
    let note = |call| Tree::from(Answer::Note(Event::Socket(call)));
    let ask = |call| Tree::from(Answer::Ask(Question::Socket(call)));
    // With no address in its fifth argument, only a refused datagram needs init.
    let if_addressed = |call| match context.has_udp_hosts {
        true => note(call),
        false => by_size(4, 1, note(call), Answer::Allow.into()),
    };
    // TCP Fast Open connects as it sends.
    let sending = |flags, rule| match is_on_host {
        true => Tree::any_bit(Low(flags), MSG_FASTOPEN as u32, Answer::Deny(EACCES), rule),
        false => rule,
    };
    let relays_datagrams = is_on_host || context.has_hosts;
    Some(match name {
        "socket" => socket(context),
        "socketpair" => socket_pair(context),
        "setsockopt" if has_can => {
            let others = if is_on_host {
                options()
            } else {
                Answer::Allow.into()
            };
            let times = among(
                2,
                &[SO_TIMESTAMP, SO_TIMESTAMPNS],
                Answer::Allow,
                others.clone(),
            );
            let levels = [
                (SOL_CAN_RAW as u32, ask(SocketCall::SetCanOption)),
                (SOL_SOCKET as u32, times),
            ];
            Tree::one_of(Low(1), levels, others)
        }
        "setsockopt" if is_on_host => options(),
        "getsockopt" if is_on_host => {
            let note = Answer::Note(Event::Socket(SocketCall::Option));
            let kinds = among(2, &[SO_TYPE, SO_DOMAIN, SO_PROTOCOL], note, Answer::Allow);
            let others = among(1, &[SOL_IP, SOL_IPV6], note, Answer::Allow);
            Tree::one_of(Low(1), [(SOL_SOCKET as u32, kinds)], others)
        }
        "bind" if is_on_host => ask(Bind),
        "listen" if is_on_host => ask(Listen),
        "connect" if is_on_host => ask(Connect),
        "bind" if names_sockets || has_can => note(Bind),
        "listen" => note(Listen),
        "connect" => note(Connect),
        "getsockname" if names_sockets => note(LocalAddress),
        "getpeername" if names_sockets || context.has_egress_ports => note(PeerAddress),
        "sendto" => sending(3, if_addressed(Send(Plain))),
        "sendmsg" => sending(2, note(Send(Header))),
        "sendmmsg" => sending(3, note(Send(Batch))),
        "recvfrom" if relays_datagrams => if_addressed(Receive(Plain)),
        "recvmsg" if relays_datagrams => {
            Tree::any_bit(Low(2), OWN_RECEIVE, Answer::Allow, note(Receive(Header)))
        }
        "recvmmsg" if relays_datagrams => note(Receive(Batch)),
        _ => return None,
    })
}

/// Allows only Unix, IP and routing sockets, and raw CAN sockets with a granted bus. Other families
/// reach past a network namespace (vsock), or make the kernel load a module.
fn socket(context: &RuleContext) -> Tree {
    let network = match context.no_namespaces {
        Some(_) => CREATE,
        None => Answer::Note(Event::Network),
    };
    let refused = Answer::Deny(EAFNOSUPPORT);
    let protocols = [IPPROTO_IP, IPPROTO_TCP, IPPROTO_UDP];
    let ip = among(2, &protocols, network, Answer::Deny(EPROTONOSUPPORT));
    let kinds = [SOCK_STREAM, SOCK_DGRAM].map(|kind| (kind as u32, ip.clone()));
    let ip = Tree::masked(Low(1), TYPE_MASK, kinds, DENY);
    // The routing protocol is how libc lists interfaces.
    let netlink = among(2, &[NETLINK_ROUTE], network, refused);
    let unix = match context.init_names_sockets() {
        true => if_connected(CREATE, DENY),
        false => Answer::Allow.into(),
    };
    let families = [
        (AF_UNIX as u32, unix),
        (AF_INET as u32, ip.clone()),
        (AF_INET6 as u32, ip),
        (AF_NETLINK as u32, netlink),
    ];
    let can = context.has(DeviceKind::Can).then(|| {
        let create = Answer::Ask(Question::Socket(SocketCall::CreateCan));
        let raw = among(2, &[CAN_RAW], create, Answer::Deny(EPROTONOSUPPORT));
        (AF_CAN as u32, raw)
    });
    Tree::one_of(Low(0), families.into_iter().chain(can), refused)
}

fn socket_pair(context: &RuleContext) -> Tree {
    let unix = match context.host_sockets_exposed {
        true => if_connected(Answer::Allow, DENY),
        false => Answer::Allow.into(),
    };
    Tree::one_of(Low(0), [(AF_UNIX as u32, unix)], Answer::Deny(EAFNOSUPPORT))
}

/// Chooses `then` for the kinds of Unix socket that send only where they are connected. A datagram
/// socket can send to any named socket, even if it is one end of a pair.
fn if_connected(then: Answer, otherwise: Answer) -> Tree {
    let kinds = [SOCK_STREAM, SOCK_SEQPACKET].map(|kind| (kind as u32, then));
    Tree::masked(Low(1), TYPE_MASK, kinds, otherwise)
}

/// Only the listed options take effect, because others can route a socket's packets elsewhere. Those
/// of IP are for a network that the program's packets never reach.
fn options() -> Tree {
    let unknown = Answer::Fail(ENOPROTOOPT);
    let common = [
        SO_REUSEADDR,
        SO_SNDBUF,
        SO_RCVBUF,
        SO_KEEPALIVE,
        SO_OOBINLINE,
        SO_LINGER,
        SO_PASSCRED,
        SO_RCVLOWAT,
        SO_RCVTIMEO,
        SO_SNDTIMEO,
    ];
    let ignored = [SO_BROADCAST, SO_PRIORITY, SO_REUSEPORT, SO_TIMESTAMP];
    let tcp = [
        TCP_NODELAY,
        TCP_CORK,
        TCP_KEEPIDLE,
        TCP_KEEPINTVL,
        TCP_KEEPCNT,
        TCP_QUICKACK,
        TCP_USER_TIMEOUT,
    ];
    let others = among(2, &ignored, IGNORE, unknown);
    let levels = [
        (SOL_SOCKET, among(2, &common, Answer::Allow, others)),
        (SOL_TCP, among(2, &tcp, Answer::Allow, unknown)),
        (SOL_IP, IGNORE.into()),
        (SOL_IPV6, IGNORE.into()),
    ];
    let levels = levels.map(|(level, rule)| (level as u32, rule));
    Tree::one_of(Low(1), levels, unknown)
}

fn among(argument: usize, values: &[i32], then: Answer, otherwise: impl Into<Tree>) -> Tree {
    let cases = values.iter().map(|value| (*value as u32, then));
    Tree::one_of(Low(argument), cases, otherwise)
}
