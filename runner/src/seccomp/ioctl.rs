//! Which ioctls a program may make. The numbers are the same on both architectures.

use std::collections::BTreeMap;

use libc::*;

use super::common::DENY;
use super::context::RuleContext;
use super::tree::Word::Low;
use super::tree::{Answer, Question, SocketCall, Tree};
use crate::device::DeviceKind::{self, Can, Gpio, I2c, Iio, Serial, Spi, Video};

/// The bits of a request that name its driver, and those that say which way its data goes.
const DRIVER: u32 = 0xff00;
const DIRECTION: u32 = 0xc000_0000;
/// The devices that get all of their driver's requests that carry data. A console's requests have the
/// same letter as V4L2's, and carry none.
const DRIVERS: [(DeviceKind, u32); 3] = [(Gpio, 0xb400), (Spi, 0x6b00), (Video, 0x5600)];

/// `I2C_SLAVE` to `I2C_PEC`, and `I2C_SMBUS`.
const I2C: [u32; 7] = [0x703, 0x704, 0x705, 0x706, 0x707, 0x708, 0x720];
/// `I2C_RETRIES` and `I2C_TIMEOUT` would change the bus for all of its users, for good. They return zero
/// and do nothing.
const I2C_IGNORED: [u32; 2] = [0x701, 0x702];
/// The requests for the descriptors of an IIO device's events and buffers.
const IIO: [u32; 2] = [0x8004_6990, 0xc004_6991];
/// How a program finds a CAN interface.
const CAN: [c_ulong; 4] = [SIOCGIFINDEX, SIOCGIFNAME, SIOCGIFMTU, SIOCGIFFLAGS];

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
    let allowed = [&descriptors[..], &settings, &terminals, &sessions].concat();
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
    let mut cases = BTreeMap::from_iter(cases);
    cases.extend(context.devices.iter().flat_map(|kind| listed_for(*kind)));

    let drivers = DRIVERS.into_iter().filter(|(kind, _)| context.has(*kind));
    let drivers =
        drivers.flat_map(|(_, driver)| [1, 2, 3].map(|way| (way << 30 | driver, Answer::Allow)));
    let others = Tree::masked(Low(1), DIRECTION | DRIVER, drivers, Answer::Fail(ENOTTY));
    Tree::one_of(Low(1), cases, others)
}

/// The single requests that come with a kind of device.
fn listed_for(kind: DeviceKind) -> Vec<(u32, Answer)> {
    let all = |requests: &[u32], answer| {
        Vec::from_iter(requests.iter().map(|request| (*request, answer)))
    };
    match kind {
        Serial => all(&SERIAL.map(|request| request as u32), Answer::Allow),
        I2c => [all(&I2C, Answer::Allow), all(&I2C_IGNORED, Answer::Fail(0))].concat(),
        Iio => all(&IIO, Answer::Allow),
        Can => all(
            &CAN.map(|request| request as u32),
            Answer::Ask(Question::Socket(SocketCall::Interface)),
        ),
        Gpio | Spi | Video => Vec::new(),
    }
}
