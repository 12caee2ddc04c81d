//! The facts about a slot that its seccomp rules depend on.

use crate::device::DeviceKind;

/// What the rules need to know about one slot.
pub struct RuleContext {
    /// A random number that lets the runner's own `execve` and `openat` through. The program never
    /// sees it.
    pub exec_token: u64,
    /// The smallest private or file mapping that init is notified of. Not zero.
    pub large_mapping: u32,
    /// Whether Landlock cannot keep the program from a socket file in a host folder that it sees.
    pub host_sockets_exposed: bool,
    /// Whether the program holds the operator's terminal.
    pub has_terminal: bool,
    /// Whether init may serve the program's pipes.
    pub allows_capture: bool,
    /// `Some` if the slot has no namespaces. It holds the Landlock ABI version, or zero without
    /// Landlock.
    pub no_namespaces: Option<u32>,
    pub has_egress_ports: bool,
    pub has_hosts: bool,
    pub has_udp_hosts: bool,
    pub devices: Vec<DeviceKind>,
    /// Whether init is told of each `open`. It can then provide a file, such as a device that the
    /// program's user has no permission to open, and can say which paths a failed program wanted.
    pub init_sees_opens: bool,
}

impl RuleContext {
    pub fn has(&self, kind: DeviceKind) -> bool {
        self.devices.contains(&kind)
    }

    /// Whether init binds and connects the program's Unix sockets.
    pub fn init_names_sockets(&self) -> bool {
        self.host_sockets_exposed || self.no_namespaces.is_some()
    }

    /// Whether a process of the host may be using a terminal that the program holds.
    pub fn shares_terminal(&self) -> bool {
        self.has_terminal || self.has(DeviceKind::Serial)
    }
}
