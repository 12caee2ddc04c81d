#!/bin/busybox sh
# shellcheck shell=dash disable=SC2154
# The first process of a virtual machine of .ci/vm. The kernel's command line sets:
#
#   tests     filters for tests/isolation, between commas, and the word "library" for tests/library.rs
#   lacks     the layers that the machine is meant to lack
#   as        "user", to run them as an ordinary user
#   board     on a machine that .ci/vm-board has made
#   gateway   to test the gateway's build, which is optimised and so takes a third less time, and not the static one
#   delegate  to run them in a cgroup that is marked as systemd marks a delegated one
set -e
[ $$ = 1 ]

/bin/busybox --install -s /bin
export PATH=/bin
# A board has stock tools, some of which busybox has too.
[ -z "$board" ] || PATH=/usr/sbin:/usr/bin:$PATH
[ -z "$gateway" ] || mv /gateway "$(find / -xdev -path '*/dist/sandbox')"
mkdir -p /dev /etc /proc /sys /tmp
mount -t tmpfs none /tmp
mount -t proc none /proc
mount -t sysfs none /sys
mount -t devtmpfs none /dev
mkdir /dev/pts /dev/shm
# A small gateway has only /tmp.
case $tests in
*on_a_small*) ;;
*)
    mount -t tmpfs none /dev/shm
    mkdir -p /var/tmp /covered
    mount --bind /var/tmp /covered
    mount -t tmpfs none /var/tmp
    # The test programs are at their paths on the host, which may be in there.
    for old in /covered/*; do
        if [ -d "$old" ]; then mkdir "/var/tmp/${old##*/}" && mount --bind "$old" "/var/tmp/${old##*/}"; fi
    done
    ;;
esac
mount -t devpts -o ptmxmode=666 none /dev/pts
ln -s /proc/self/fd /dev/fd
for stream in 0:in 1:out 2:err; do ln -s "/proc/self/fd/${stream%:*}" "/dev/std${stream#*:}"; done
mount -t cgroup2 -o nsdelegate none /sys/fs/cgroup
for controller in memory pids; do
    if grep -qw $controller /sys/fs/cgroup/cgroup.controllers; then echo +$controller >/sys/fs/cgroup/cgroup.subtree_control; fi
done
ip link set lo up
printf 'root:x:0:0::/:/bin/sh\nuser:x:1234:1234::/:/bin/sh\n' >/etc/passwd
printf 'root:x:0:\ndialout:x:20:user\nuser:x:1234:\n' >/etc/group

if [ -n "$delegate" ]; then
    unit=/sys/fs/cgroup/tests
    mkdir -p $unit/supervisor
    # setxattr, by its number on x86-64.
    probe call 188 $unit user.delegate 1x 1 0 >/dev/null
    chown -R "${as:-root}" $unit
    echo 0 >$unit/supervisor/cgroup.procs
fi

TEST_HOST_LACKS=$(echo "$lacks" | tr , ' ')
export TEST_HOST_LACKS TEST_IN_VM=1
uname -mr
# Each machine shows that it lacks exactly what it is meant to lack.
filters=levels::the_host_lacks_only
library=true
for word in $(echo "$tests" | tr , ' '); do
    if [ "$word" = library ]; then library=library; else filters="$filters $word"; fi
done
run="export PATH=$PATH; isolation --list | check-filters $filters || exit"
run="$run; isolation --include-ignored --test-threads 1 --show-output $filters >/tmp/log; status=\$?"
run="$run; grep -v '^    \\|^$\\|^successes' /tmp/log; [ \$status = 0 ] && $library"
if su "${as:-root}" -c "$run" 2>&1; then echo ALL PASSED; fi
reboot -f
