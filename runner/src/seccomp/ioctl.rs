//! Which ioctls a program may make. The numbers are the same on both architectures.

use libc::*;

use super::common::DENY;
use super::context::RuleContext;
use super::tree::Word::Low;
use super::tree::{Answer, Tree};

/// The bits of a request that name its driver, and their value for GPIO chips and lines.
const DRIVER: u32 = 0xff00;
const GPIO: u32 = 0xb400;

/// Modem lines, breaks, exclusive use and RS-485. Not line disciplines, which load kernel modules.
const SERIAL: [Ioctl; 17] = [
    TIOCMGET,
    TIOCMSET,
    TIOCMBIS,
    TIOCMBIC,
    TIOCMIWAIT,
    TIOCGICOUNT,
    TIOCSBRK,
    TIOCCBRK,
    TCSBRKP,
    TIOCEXCL,
    TIOCNXCL,
    TIOCGEXCL,
    TIOCGSERIAL,
    TIOCSSERIAL,
    TIOCSERGETLSR,
    TIOCGRS485,
    TIOCSRS485,
];

/// Programs probe descriptors with ioctls all the time, so an unlisted one fails with `ENOTTY` and
/// is not reported, as on a file that does not support it.
pub fn rule(context: &RuleContext) -> Tree {
    let descriptors = [FIONREAD, FIONBIO, FIOASYNC, FIOCLEX, FIONCLEX, TIOCOUTQ];
    let settings = [
        TCGETS, TCSETS, TCSETSW, TCSETSF, TCGETS2, TCSETS2, TCSETSW2, TCSETSF2,
    ];
    let terminals = [
        TCSBRK, TCXONC, TCFLSH, TIOCGWINSZ, TIOCSWINSZ, TIOCGPGRP, TIOCSPGRP,
    ];
    let sessions = [
        TIOCGSID,
        TIOCSCTTY,
        TIOCNOTTY,
        TIOCGPTN,
        TIOCSPTLCK,
        TIOCGPTPEER,
        TIOCPKT,
    ];
    let interfaces = [
        SIOCGIFNAME,
        SIOCGIFINDEX,
        SIOCGIFCONF,
        SIOCGIFFLAGS,
        SIOCGIFADDR,
        SIOCGIFNETMASK,
        SIOCGIFMTU,
        SIOCGIFHWADDR,
    ];
    // These ioctls work on any socket, and without a network namespace they reveal the host's
    // interfaces.
    let interfaces = if context.no_namespaces.is_none() {
        &interfaces[..]
    } else {
        &[]
    };
    let serial = if context.has_serial_port {
        &SERIAL[..]
    } else {
        &[]
    };
    let allowed = [&descriptors[..], &settings, &terminals, &sessions, serial].concat();
    let allowed = allowed.into_iter().map(|request| request as u32);
    let allowed = allowed.chain(interfaces.iter().map(|request| *request as u32));
    // These two can inject input into the operator's shell.
    let forbidden = [TIOCSTI, TIOCLINUX].map(|request| (request as u32, Answer::Kill));
    let cases = allowed
        .map(|request| match request {
            // A terminal in `O_ASYNC` mode signals its foreground processes, which are the operator's.
            _ if request == FIOASYNC as u32 && context.shares_terminal() => (request, DENY),
            _ => (request, Answer::Allow),
        })
        .chain(forbidden);
    let gpio = context.has_gpio_chip.then_some((GPIO, Answer::Allow));
    let others = Tree::masked(Low(1), DRIVER, gpio, Answer::Fail(ENOTTY));
    Tree::one_of(Low(1), cases, others)
}
