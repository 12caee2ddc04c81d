//! The compiled filter against its policy: in a BPF interpreter for both architectures, and in the
//! kernel for this one.

use std::io::Write;
use std::process::{Command, Stdio};

use libc::seccomp_data;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::policy::Action;
use super::*;

const CONTEXT: RuleContext = RuleContext {
    exec_token: 0x1122_3344_5566_7788,
    large_mapping: 64 << 20,
    host_sockets_exposed: false,
    has_terminal: false,
    allows_capture: true,
    no_namespaces: None,
    has_egress_ports: false,
    has_hosts: false,
    has_udp_hosts: false,
    devices: Vec::new(),
    init_sees_opens: false,
};
const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const NOTIFY: u32 = libc::SECCOMP_RET_USER_NOTIF;
const INVALID: u32 = libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32;
const ABSENT: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;

fn interpret(program: &[Instruction], call: &seccomp_data) -> u32 {
    let mut words = vec![call.nr as u32, call.arch, 0, 0];
    words.extend(
        call.args
            .iter()
            .flat_map(|arg| [*arg as u32, (arg >> 32) as u32]),
    );
    let mut next = 0;
    let mut accumulator = 0;
    loop {
        let Instruction { code, jt, jf, k } = program[next];
        next += 1;
        match code {
            0x20 => accumulator = words[k as usize / 4],
            0x54 => accumulator &= k,
            0x05 => next += k as usize,
            0x35 => next += usize::from(if accumulator >= k { jt } else { jf }),
            0x06 => return k,
            other => panic!("unknown instruction {other:#x}"),
        }
    }
}

fn call(arch: Arch, number: u32, args: [u64; 6]) -> seccomp_data {
    seccomp_data {
        nr: number as i32,
        arch: arch.audit_id(),
        instruction_pointer: 0,
        args,
    }
}

/// Arguments that no argument rule objects to.
fn harmless(name: &str) -> [u64; 6] {
    match name {
        "clone" => [libc::CLONE_THREAD as u64, 0, 0, 0, 0, 0],
        "socket" | "socketpair" => [libc::AF_UNIX as u64, libc::SOCK_STREAM as u64, 0, 0, 0, 0],
        "ioctl" => [0, libc::FIONREAD as u32 as u64, 0, 0, 0, 0],
        _ => [0; 6],
    }
}

/// A system call with this number, and the filter's expected result, worked out without the tree.
fn expected(arch: Arch, policy: &Syscalls, number: u32) -> (seccomp_data, u32) {
    let name = arch
        .calls()
        .find(|(known, _)| *known == number)
        .map_or("", |(_, name)| name);
    let value = match policy.get(name) {
        Action::Allow if ["clone3", "openat2"].contains(&name) => ABSENT,
        Action::Allow if ["splice", "sendfile"].contains(&name) => INVALID,
        Action::Allow if ["connect", "listen", "sendmsg", "sendmmsg"].contains(&name) => NOTIFY,
        Action::Allow => ALLOW,
        Action::Absent => ABSENT,
        Action::Deny | Action::Kill => NOTIFY,
    };
    (call(arch, number, harmless(name)), value)
}

/// A policy that cycles through `actions`. Neighbouring system calls rarely agree, so the BPF
/// program is long and needs far jumps.
fn policy(actions: &[Action]) -> Syscalls {
    let mut policy = Syscalls::default();
    for (name, action) in Syscalls::known().zip(actions.iter().cycle()) {
        policy.set(name, *action);
    }
    policy
}

fn policies() -> impl Strategy<Value = Syscalls> {
    let action = prop::sample::select(&[Action::Allow, Action::Absent, Action::Deny, Action::Kill]);
    prop::collection::vec(action, 1..400).prop_map(|actions| policy(&actions))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_filter_agrees_with_the_policy_for_every_number(policy in policies()) {
        for arch in Arch::ALL {
            let filter = Filter::for_arch(arch, &policy, &CONTEXT);
            prop_assert!(filter.program.len() <= libc::BPF_MAXINSNS as usize);
            for number in (0..600).chain([0x3fff_ffff, 0x4000_0000, 0x4000_0001, u32::MAX]) {
                let (call, value) = expected(arch, &policy, number);
                prop_assert_eq!(interpret(&filter.program, &call), value, "{:?} {}", arch, number);
            }
        }
    }

    #[test]
    fn init_and_the_filter_agree_on_any_arguments(
        policy in policies(),
        args in prop::collection::vec(prop::array::uniform6(prop_oneof![0..64u64, any::<u64>()]), 40),
    ) {
        for arch in Arch::ALL {
            let filter = Filter::for_arch(arch, &policy, &CONTEXT);
            for (number, _) in arch.calls() {
                for call in args.iter().map(|args| call(arch, number, *args)) {
                    let answer = bpf::return_value(filter.answer(&call));
                    prop_assert_eq!(interpret(&filter.program, &call), answer);
                }
            }
        }
    }
}

/// `tests/try_syscalls.c` makes each system call under the filter, with every answer turned into an
/// errno of its own. The kernel takes the same branches, and no system call is ever carried out.
#[test]
fn the_kernel_agrees_with_the_policy_for_every_number() {
    let folder = tempfile::tempdir().unwrap();
    let try_syscalls = folder.path().join("try_syscalls");
    let mut cc = Command::new("cc");
    let mut cc = cc
        .args(["-x", "c", "-", "-o"])
        .arg(&try_syscalls)
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    cc.stdin
        .take()
        .unwrap()
        .write_all(include_bytes!("../../tests/try_syscalls.c"))
        .unwrap();
    assert!(cc.wait().unwrap().success());

    let errno = |value| {
        1000 + [ALLOW, NOTIFY, ABSENT, INVALID]
            .iter()
            .position(|v| *v == value)
            .unwrap_or(9)
    };
    use Action::{Absent, Allow, Deny, Kill};
    for actions in [
        &[Allow][..],
        &[Allow, Absent, Kill],
        &[Deny, Allow, Allow, Absent, Kill],
    ] {
        let policy = policy(actions);
        let program = Filter::for_arch(Arch::NATIVE, &policy, &CONTEXT).program;
        let mut input = format!("{}\n", program.len());
        for Instruction { code, jt, jf, k } in program {
            let k = if code == 0x06 {
                libc::SECCOMP_RET_ERRNO | errno(k) as u32
            } else {
                k
            };
            input += &format!("{code} {jt} {jf} {k}\n");
        }
        let mut wanted = String::new();
        // The kernel does not run filters on x86-64's two uprobe system calls.
        for number in (0..600).filter(|number| ![335, 336].contains(number)) {
            let (call, value) = expected(Arch::NATIVE, &policy, number);
            input += &format!("{number} {} {}\n", call.args[0], call.args[1]);
            wanted += &format!("{number} {}\n", errno(value));
        }
        let input_file = folder.path().join("input");
        std::fs::write(&input_file, input).unwrap();
        let output = Command::new(&try_syscalls)
            .stdin(std::fs::File::open(input_file).unwrap())
            .output();
        assert_eq!(String::from_utf8(output.unwrap().stdout).unwrap(), wanted);
    }
}

#[test]
fn arguments_decide_on_both_architectures() {
    use Answer::{Allow, Deny, Fail, Kill, Note};
    use libc::*;
    let high = 1 << 32;
    let cases: &[(&str, &[i64], Answer)] = &[
        ("clone", &[SIGCHLD as _], Allow),
        ("clone", &[CLONE_NEWUSER as _], Kill),
        ("clone", &[(CLONE_THREAD | CLONE_NEWNET) as _], Kill),
        ("unshare", &[CLONE_FS as _], Allow),
        ("unshare", &[CLONE_NEWTIME as _], Kill),
        ("ioctl", &[0, TCGETS as _], Allow),
        ("ioctl", &[0, TIOCSTI as i64 | high], Kill),
        ("ioctl", &[0, TIOCSETD as _], Fail(ENOTTY)),
        ("socket", &[AF_VSOCK as i64 | high], Deny(EAFNOSUPPORT)),
        (
            "socket",
            &[AF_INET as _, (SOCK_STREAM | SOCK_CLOEXEC) as _],
            Note(Event::Network),
        ),
        ("socket", &[AF_INET6 as _, SOCK_RAW as _], Deny(EPERM)),
        (
            "socket",
            &[AF_INET as _, SOCK_STREAM as _, IPPROTO_SCTP as _],
            Deny(EPROTONOSUPPORT),
        ),
        (
            "socket",
            &[AF_NETLINK as _, SOCK_RAW as _, NETLINK_NETFILTER as _],
            Deny(EAFNOSUPPORT),
        ),
        ("fchmodat", &[0, 0, 0o1777], Allow),
        (
            "fchmodat",
            &[0, 0, 0o2755],
            Answer::Ask(Question::Attributes),
        ),
        ("fchmodat", &[0, 0, 0o6755], Deny(EPERM)),
        ("openat", &[0, 0, O_DIRECTORY as _, 0o4755], Allow),
        ("openat", &[0, 0, O_CREAT as _, 0o4755], Deny(EPERM)),
        ("openat", &[0, 0, O_TMPFILE as _, 0o4755], Deny(EPERM)),
        ("mknodat", &[0, 0, 0o104755], Deny(EPERM)),
        ("prlimit64", &[1], Deny(EPERM)),
        (
            "mmap",
            &[0, 4096, 0, (MAP_PRIVATE | MAP_ANONYMOUS) as _],
            Allow,
        ),
        (
            "mmap",
            &[0, 4096, 0, (MAP_SHARED_VALIDATE | MAP_ANONYMOUS) as _],
            Note(Event::Mapping),
        ),
        (
            "mmap",
            &[0, high, 0, (MAP_PRIVATE | MAP_ANONYMOUS) as _],
            Note(Event::Mapping),
        ),
        ("munmap", &[0, high], Allow),
        ("splice", &[], Fail(EINVAL)),
        ("fallocate", &[0, 0, 0, high], Note(Event::Allocation)),
    ];
    check(&policy(&[Action::Allow]), &CONTEXT, cases);
}

#[test]
fn a_policy_without_fork_and_exec_keeps_threads_and_the_first_exec() {
    let mut policy = policy(&[Action::Allow]);
    policy.set("fork", Action::Deny);
    policy.set("execve", Action::Deny);
    let token = CONTEXT.exec_token as i64;
    let deny = Answer::Deny(libc::EPERM);
    let cases: &[(&str, &[i64], Answer)] = &[
        ("clone", &[libc::CLONE_THREAD as _], Answer::Allow),
        ("clone", &[libc::CLONE_VM as _], deny),
        ("execve", &[0, 0, 0, token], Answer::Allow),
        ("execve", &[0, 0, 0, token ^ 1], deny),
        ("execve", &[0, 0, 0, token ^ 1 << 40], deny),
    ];
    check(&policy, &CONTEXT, cases);
}

#[test]
fn where_landlock_cannot_guard_socket_files_init_connects_and_no_datagram_socket_is_left() {
    let context = RuleContext {
        host_sockets_exposed: true,
        ..CONTEXT
    };
    let unix = libc::AF_UNIX as i64;
    let deny = Answer::Deny(libc::EPERM);
    let cases: &[(&str, &[i64], Answer)] = &[
        (
            "socket",
            &[unix, libc::SOCK_STREAM as _],
            Answer::Ask(Question::Socket(SocketCall::Create)),
        ),
        ("socket", &[unix, libc::SOCK_DGRAM as _], deny),
        ("socketpair", &[unix, libc::SOCK_DGRAM as _], deny),
        ("socketpair", &[unix, libc::SOCK_RAW as _], deny),
        (
            "socketpair",
            &[unix, (libc::SOCK_STREAM | libc::SOCK_CLOEXEC) as _],
            Answer::Allow,
        ),
    ];
    check(&policy(&[Action::Allow]), &context, cases);
}

#[test]
fn without_namespaces_no_socket_is_made_or_given_an_address_except_by_init() {
    let context = RuleContext {
        no_namespaces: Some(1),
        host_sockets_exposed: true,
        ..CONTEXT
    };
    let ask = |call| Answer::Ask(Question::Socket(call));
    let fast_open = libc::MSG_FASTOPEN as i64;
    let refused = Answer::Deny(libc::EACCES);
    let option = |level: i32, name: i32| [0, level.into(), name.into()];
    let cases: &[(&str, &[i64], Answer)] = &[
        (
            "socket",
            &[libc::AF_INET as _, libc::SOCK_DGRAM as _],
            ask(SocketCall::Create),
        ),
        (
            "socket",
            &[libc::AF_NETLINK as _, libc::SOCK_RAW as _],
            ask(SocketCall::Create),
        ),
        ("bind", &[], ask(SocketCall::Bind)),
        ("listen", &[], ask(SocketCall::Listen)),
        ("connect", &[], ask(SocketCall::Connect)),
        ("sendto", &[0, 0, 0, fast_open], refused),
        ("sendmsg", &[0, 0, fast_open], refused),
        ("sendmmsg", &[0, 0, 0, fast_open], refused),
        (
            "setsockopt",
            &option(libc::SOL_IP, libc::IP_OPTIONS),
            Answer::Fail(0),
        ),
        (
            "setsockopt",
            &option(libc::SOL_TCP, libc::TCP_FASTOPEN_CONNECT),
            Answer::Fail(libc::ENOPROTOOPT),
        ),
    ];
    check(&policy(&[Action::Allow]), &context, cases);
}

#[test]
fn the_operators_terminal_cannot_be_made_to_send_signals() {
    let context = RuleContext {
        has_terminal: true,
        ..CONTEXT
    };
    let set_flags = libc::F_SETFL as i64;
    let deny = Answer::Deny(libc::EPERM);
    let cases: &[(&str, &[i64], Answer)] = &[
        ("fcntl", &[0, set_flags, libc::O_ASYNC as _], deny),
        (
            "fcntl",
            &[0, set_flags, libc::O_NONBLOCK as _],
            Answer::Allow,
        ),
        ("ioctl", &[0, libc::FIOASYNC as _], deny),
        ("ioctl", &[0, libc::TIOCSTI as _], Answer::Kill),
    ];
    check(&policy(&[Action::Allow]), &context, cases);
}

#[test]
fn another_architectures_calls_are_forbidden() {
    let filter = Filter::for_arch(Arch::X86_64, &policy(&[Action::Allow]), &CONTEXT);
    assert_eq!(
        filter.answer(&call(Arch::X86_64, 39, [0; 6])),
        Answer::Allow
    );
    assert_eq!(
        filter.answer(&call(Arch::Aarch64, 39, [0; 6])),
        Answer::Kill
    );
    assert_eq!(
        filter.answer(&call(Arch::X86_64, 0x4000_0000 + 39, [0; 6])),
        Answer::Kill
    );
}

fn check(policy: &Syscalls, context: &RuleContext, cases: &[(&str, &[i64], Answer)]) {
    for arch in Arch::ALL {
        let filter = Filter::for_arch(arch, policy, context);
        for (name, given, answer) in cases {
            let args = std::array::from_fn(|index| given.get(index).map_or(0, |arg| *arg as u64));
            let (number, _) = arch.calls().find(|(_, known)| known == name).unwrap();
            let call = call(arch, number, args);
            assert_eq!(filter.answer(&call), *answer, "{arch:?} {name} {given:?}");
            assert_eq!(
                interpret(&filter.program, &call),
                bpf::return_value(*answer)
            );
        }
    }
}

#[test]
fn each_kind_of_device_brings_its_own_requests_and_no_others() {
    use crate::device::DeviceKind::*;
    let requests = [
        (Serial, libc::TIOCMGET as u32),
        (Gpio, 0x8044_b401),  // GPIO_GET_CHIPINFO_IOCTL
        (I2c, 0x0707),        // I2C_RDWR
        (Spi, 0x4020_6b00),   // SPI_IOC_MESSAGE(1)
        (Video, 0x8068_5600), // VIDIOC_QUERYCAP
        (Iio, 0x8004_6990),   // IIO_GET_EVENT_FD_IOCTL
    ];
    // VT_ACTIVATE shares V4L2's letter, and UVCIOC_CTRL_QUERY can rewrite a camera's firmware.
    let never = [0x5606, 0xc010_7521];
    let refused = Answer::Fail(libc::ENOTTY);
    for granted in [Serial, Gpio, I2c, Spi, Video, Iio, Can] {
        let context = RuleContext {
            devices: vec![granted],
            ..CONTEXT
        };
        let policy = policy(&[Action::Allow]);
        let expect = |name, arguments: &[i64], answer| {
            check(&policy, &context, &[(name, arguments, answer)])
        };
        for (kind, request) in requests {
            expect(
                "ioctl",
                &[0, request.into()],
                if kind == granted {
                    Answer::Allow
                } else {
                    refused
                },
            );
        }
        for request in never {
            expect("ioctl", &[0, request], refused);
        }
        let can = |kind: i32, protocol: i32| [libc::AF_CAN, kind, protocol].map(i64::from);
        let (raw, other) = match granted {
            Can => (
                Answer::Ask(Question::Socket(SocketCall::CreateCan)),
                Answer::Deny(libc::EPROTONOSUPPORT),
            ),
            _ => (
                Answer::Deny(libc::EAFNOSUPPORT),
                Answer::Deny(libc::EAFNOSUPPORT),
            ),
        };
        expect("socket", &can(libc::SOCK_RAW, libc::CAN_RAW), raw);
        expect("socket", &can(libc::SOCK_DGRAM, libc::CAN_BCM), other);
    }
}
