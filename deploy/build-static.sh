#!/usr/bin/env bash
# build-static.sh [x86_64|aarch64]...: builds target/dist/sandbox-ARCH, which needs no shared library and has no
# optional feature. With no argument it builds both. CARGO_ARGS, such as --features=oci, are added to `cargo build`.
# For the smallest binaries, add --config=deploy/small.toml.
#
# It takes Rust's standard library for ARCH-unknown-linux-gnu, and ARCH-linux-gnu-gcc with a static
# libc. On Debian, for the other architecture: gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
set -euo pipefail
cd "$(dirname "$0")/.."

[ $# -gt 0 ] || set -- x86_64 aarch64
out=${CARGO_TARGET_DIR:-target}
read -ra more <<<"${CARGO_ARGS:-}"
mkdir -p "$out/dist"
for arch; do
    target=$arch-unknown-linux-gnu
    # Cargo joins these flags with those of any other --config. RUSTFLAGS would replace both.
    flags="build.rustflags = ['-Ctarget-feature=+crt-static', '-Clinker=$arch-linux-gnu-gcc']"
    env -u RUSTFLAGS "CC_${target//-/_}=$arch-linux-gnu-gcc" cargo build --config "$flags" \
        --profile dist --locked --no-default-features --target "$target" --bin sandbox "${more[@]}"
    cp "$out/$target/dist/sandbox" "$out/dist/sandbox-$arch"
    if readelf --program-headers "$out/dist/sandbox-$arch" | grep INTERP; then
        echo "$out/dist/sandbox-$arch is not static" >&2
        exit 1
    fi
    if readelf --section-headers "$out/dist/sandbox-$arch" | grep SYMTAB; then
        echo "$out/dist/sandbox-$arch is not stripped" >&2
        exit 1
    fi
done
ls -l "$out"/dist/sandbox-*
