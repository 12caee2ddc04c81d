#!/usr/bin/env bash
# profile.sh SANDBOX: writes hot.ld anew, from the functions that perf sees while SANDBOX makes calls. That must be a release
# with its symbols: CARGO_PROFILE_RELEASE_STRIP=false cargo build --release
#
# An old list is never wrong, only slower. Run this when `cargo bench` says that `exec` has slowed, or after an upgrade of Rust.
set -euo pipefail
sandbox=$(realpath "$1")
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export SANDBOX_HOME=$work/home sandbox work

commands() {
    "$sandbox" publish skills/system-load
    for _ in $(seq 1500); do
        "$sandbox" exec skills/system-load <<<'{}'
        "$sandbox" exec system.load --input '{}'
        "$sandbox" run -- true
    done
}

server() {
    "$sandbox" serve --listen "unix:$work/socket" 2>/dev/null &
    trap 'kill $!' EXIT
    sleep 2
    curl --silent --fail --rate 100/s --unix-socket "$work/socket" -H "Authorization: Bearer $(cat "$SANDBOX_HOME/token")" \
        -d '{"skill_id": "system.load"}' 'http://localhost/dispatch?[1-4000]'
}

export -f commands server
export LC_ALL=C
for load in commands server; do
    perf record --quiet --freq 25000 --event cpu-clock:u --output "$work/perf" bash -ec "$load" >/dev/null
    # A crate's hash changes from build to build, and with its length the back-references do. So do the compiler's suffixes.
    perf report --input "$work/perf" --dsos "$(basename "$sandbox")" --no-demangle --fields sym --quiet |
        awk '$2 !~ /^0x/ && NF { print $2 }' |
        sed -E 's/Cs[0-9a-zA-Z]{10,11}_/Cs*_/g; s/B[0-9a-zA-Z]{1,3}_/B*_/g; s/\..*/*/; s/^/.text*./' |
        sort -u >"$work/$load"
done

{
    echo "/* Written by profile.sh. The functions that a call runs, side by side: a command's, those of both, a server's. */"
    echo "SECTIONS { .text.hot : {"
    for columns in -23 -12 -13; do
        printf '*(\n%s\n)\n' "$(comm "$columns" "$work/commands" "$work/server")"
    done
    echo "} } INSERT BEFORE .text;"
} >"$work/hot.ld"
mv "$work/hot.ld" link/hot.ld
