//! Buses and cameras, with the tools that people use on them. These run only on the boards of `.ci/vm-board`, which have
//! stand-ins for the devices.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::{Fixture, Reply, eventually, host, needs};

fn outside(script: &str) -> String {
    host(
        Path::new("/"),
        &format!("PATH=/usr/sbin:/usr/bin:/bin; {script}"),
    )
}

/// As root and as an ordinary user, each with namespaces and without.
fn exec_each_way(script: &str, flags: &[&str], mut check: impl FnMut(Reply)) {
    for user in [0, 1234] {
        for skill in [Fixture::empty(), Fixture::empty().lacking("namespaces")] {
            let rest = "output.format = 'text'\nlimits = { timeout = '60s', cpu = '60s' }\nenv.PATH = '/usr/sbin:/usr/bin:/bin'";
            skill.set(&["sh", "-ec", script], rest);
            host(&skill.path(""), "chmod -R a+rX .");
            let mut exec = skill.exec_command(&[&["--no-state"], flags].concat());
            check(exec.uid(user).gid(user).output().unwrap().into());
        }
    }
}

/// `script` prints `wanted` with `device`, and fails without it. Only root and the user's group may open the device.
#[track_caller]
fn works_only_with(device: &str, script: &str, wanted: &str) {
    if device.starts_with('/') {
        outside(&format!("chown 0:1234 {device}; chmod 660 {device}"));
    }
    exec_each_way(script, &["--allow-device", device], |reply| {
        assert_eq!(reply.text().trim(), wanted)
    });
    exec_each_way(script, &[], |reply| {
        assert_eq!(reply.code(), "EXECUTION_CRASHED")
    });
}

/// The number of the I2C bus that has the stand-in chips.
fn stub_bus() -> String {
    outside("i2cdetect -l | grep stub | cut -f1 | cut -c5-")
        .trim()
        .into()
}

#[test]
#[ignore = "needs a virtual machine"]
fn x86_i2c_tools_read_and_write_a_chip_and_each_open_has_its_own_address() {
    needs!("vm");
    let bus = stub_bus();
    let device = format!("/dev/i2c-{bus}");
    let script = format!("i2cset -y {bus} 0x50 1 0x2a; i2cget -y {bus} 0x50 1");
    works_only_with(&device, &script, "0x2a");
    outside(&format!("i2cset -y {bus} 0x51 1 7"));
    works_only_with(&device, &format!("probe chips {device}"), "42 7");
}

#[test]
#[ignore = "needs a virtual machine"]
fn x86_v4l2_ctl_captures_frames() {
    needs!("vm");
    let capture = "v4l2-ctl --set-fmt-video=width=320,height=180,pixelformat=YUYV --stream-mmap --stream-count=1 --stream-to=-";
    // The second run gets the camera's buffers only if the first has really closed it.
    works_only_with(
        "/dev/video0",
        &format!("{capture} >/dev/null; {capture} | wc -c"),
        "115200",
    );
}

#[test]
#[ignore = "needs a virtual machine"]
fn x86_libiio_reads_a_channel_and_the_device_can_be_opened() {
    needs!("vm");
    let bus = stub_bus();
    outside(&format!(
        "i2cset -y {bus} 0x48 0 0x5001 w; echo ads1015 0x48 >/sys/bus/i2c/devices/i2c-{bus}/new_device"
    ));
    // The kernel lets only one file have it open.
    let script = "iio_attr -u local: -c iio:device0 voltage0 raw; : </dev/iio:device0";
    works_only_with("/dev/iio:device0", script, "21");
}

#[test]
#[ignore = "needs a virtual machine"]
fn x86_a_granted_class_follows_the_devices_that_come_and_go() {
    needs!("vm");
    let bus = format!("/sys/bus/i2c/devices/i2c-{}", stub_bus());
    let place = Fixture::empty();
    let script = "cat /sys/class/hwmon/*/name 2>/dev/null | grep -c lm75; ! (echo 0 >/sys/class/hwmon/*/temp1_max) 2>/dev/null";
    place.publish("1.0.0", script, "", &["--allow-read", "/sys/class/hwmon"]);
    let server = place.serve(&[]);
    let sensors = || server.call("test.skill", json!({}), &[]).json["payload"].clone();
    assert_eq!(sensors(), 0);
    for _ in 0..2 {
        outside(&format!("echo lm75 0x49 >{bus}/new_device"));
        assert_eq!(sensors(), 1);
        outside(&format!("echo 0x49 >{bus}/delete_device"));
        assert_eq!(sensors(), 0);
    }
}

#[test]
#[ignore = "needs a virtual machine"]
fn x86_can_utils_talk_on_the_granted_bus_and_on_no_other() {
    needs!("vm");
    outside("for bus in can0 can1; do ip link add $bus type vcan; ip link set $bus up; done");
    let log = tempfile::NamedTempFile::new().unwrap();
    let start = |line: &str, stdout: Stdio| {
        let words = Vec::from_iter(line.split(' '));
        Command::new(words[0])
            .args(&words[1..])
            .stdout(stdout)
            .spawn()
            .unwrap()
    };
    let others = [
        start("candump -L any,100:700", log.reopen().unwrap().into()),
        start(
            "cangen can0 -g 100 -n 3000 -I 321 -L 1 -D 07",
            Stdio::null(),
        ),
        start(
            "cangen can0 -g 100 -n 3000 -I 322 -L 1 -D 08",
            Stdio::null(),
        ),
        start(
            "cangen can1 -g 100 -n 3000 -I 321 -L 1 -D 09",
            Stdio::null(),
        ),
    ];
    let heard = || std::fs::read_to_string(log.path()).unwrap();
    eventually(|| outside("cansend can0 100#").is_empty() && !heard().is_empty());

    let listen = "candump -L -n 3 any,321:7FF | cut -d' ' -f2- | uniq | grep .";
    works_only_with(
        "can:can0",
        &format!("{listen}; cansend can0 123#CAFE"),
        "can0 321#07",
    );
    exec_each_way(
        "candump -L -n 20 can0,321:7FF can1,321:7FF | cut -d' ' -f2- | sort -u",
        &["--allow-device=can:can0", "--allow-device=can:can1"],
        |reply| assert_eq!(reply.text().trim(), "can0 321#07\ncan1 321#09"),
    );
    let grant = ["--allow-device", "can:can0"];
    exec_each_way(
        "cangen can0 -g 0 -n 100 -I 124 -L 1 -D i",
        &grant,
        |reply| _ = reply.payload(),
    );
    exec_each_way("cansend can1 125#00", &grant, |reply| {
        assert_eq!(reply.code(), "EXECUTION_CRASHED")
    });
    // It knows the other interface's index, and has a socket that works.
    let index = outside("cat /sys/class/net/can1/ifindex");
    exec_each_way(&format!("probe can {}", index.trim()), &grant, |reply| {
        reply.fails("DEVICE_UNAVAILABLE", "CAN frame could not be sent");
    });
    assert_eq!(heard().matches("can1").count(), 0);
    outside(&format!("probe can {}", index.trim()));
    eventually(|| heard().contains("can1 126#"));
    assert_eq!(heard().matches("can0 123#CAFE").count(), 4);
    assert_eq!(heard().matches("can0 124#").count(), 400);
    for mut other in others {
        other.kill().and_then(|()| other.wait()).unwrap();
    }

    outside("ip link set can0 down");
    exec_each_way("true", &grant, |reply| {
        _ = reply.fails("DEVICE_UNAVAILABLE", "down")
    });
}

#[test]
#[ignore = "needs a virtual machine"]
fn arm_libgpiod_sets_and_reads_lines() {
    needs!("vm");
    // Version 2 of the library looks for this link, and Debian's tools are version 1.
    let link = "realpath /sys/dev/char/$(printf %d:%d 0x$(stat -c %t /dev/gpiochip0) 0)/subsystem";
    let script = format!("gpioset gpiochip0 0=1; gpioget --active-low gpiochip0 1; {link}");
    works_only_with("/dev/gpiochip0", &script, "1\n/sys/bus/gpio");
}

#[test]
#[ignore = "needs a virtual machine"]
fn arm_spi_tools_configure_the_bus_and_transfer() {
    needs!("vm");
    let query =
        "spi-config -d /dev/spidev0.0 -m 1; spi-config -d /dev/spidev0.0 -q | grep -o 'mode=.'";
    let transfer = "printf abcd | spi-pipe -d /dev/spidev0.0 -b 4 -n 1 | wc -c";
    let script = format!("{query}; {transfer}; cat /sys/module/spidev/parameters/bufsiz");
    works_only_with("/dev/spidev0.0", &script, "mode=1\n4\n4096");
}
