#!/usr/bin/env bash
# profile.sh SANDBOX: writes hot.ld anew, from the functions that perf sees while SANDBOX makes calls. That must be a release
# with its symbols: CARGO_PROFILE_RELEASE_STRIP=false cargo build --release
#
# An old list is never wrong, only slower. Run this when `cargo bench` says that `exec` has slowed, or Rust names its symbols anew.
set -euo pipefail
sandbox=$(realpath "$1")
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export SANDBOX_HOME=$work/home sandbox work

calls() {
    "$sandbox" publish skills/system-load
    for _ in $(seq 1000); do
        "$sandbox" exec skills/system-load <<<'{}'
        "$sandbox" exec system.load --input '{}'
        "$sandbox" run -- true
    done
    "$sandbox" serve --listen "unix:$work/socket" 2>/dev/null &
    trap 'kill $!' EXIT
    sleep 2
    curl --silent --fail --rate 100/s --unix-socket "$work/socket" -H "Authorization: Bearer $(cat "$SANDBOX_HOME/token")" \
        -d '{"skill_id": "system.load"}' 'http://localhost/dispatch?[1-2000]'
}
export -f calls
perf record --quiet --freq 25000 --event cpu-clock:u --output "$work/perf" bash -ec calls >/dev/null

{
    echo "/* Written by profile.sh. The functions that a call runs, put side by side so that it maps few pages. */"
    echo "SECTIONS { .text.hot : { *("
    # A name's hashes and suffixes change from build to build.
    perf report --input "$work/perf" --dsos "$(basename "$sandbox")" --no-demangle --fields sym --quiet |
        awk '$2 !~ /^0x/ && NF { print ".text*." $2 }' |
        sed -E 's/17h[0-9a-f]{16}E.*/17h*/; s/Cs[0-9a-zA-Z]{10,11}_/Cs*_/g; s/\.(constprop|part|isra|cold)\b.*/*/' |
        LC_ALL=C sort -u
    echo ") } } INSERT BEFORE .text;"
} >"$work/hot.ld"
mv "$work/hot.ld" link/hot.ld
