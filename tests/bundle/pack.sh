#!/usr/bin/env bash
# Packs an installation, test programs and all that they need besides the C library, the driver and NCCL.
# Usage: pack.sh TARBALL PREFIX SOURCE_ROOT TEST_PROGRAM...
set -euo pipefail

tarball=$1 prefix=$2 source_root=$3
name=$(basename "$tarball" .tar.xz)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
top=$work/$name
images=$(patchelf --print-needed "$4" | grep /) # the one library that the tests name by its path

readonly MOST_BYTES=$((50 << 20))
readonly SYSTEM_LIBRARIES='/(ld-linux[^/]*|lib(c|dl|m|pthread|resolv|rt|util)\.so[^/]*)$'

copy_tests() {
    local bats_root
    bats_root=$(dirname "$(dirname "$(readlink -f "$(command -v bats)")")")
    mkdir -p "$top"/{tests,libexec}
    cp --parents "$@" "$top"
    cp "$images" "$top/lib"
    cp -r "$source_root"/tests/{run,tools} "$top/tests"
    cp "$source_root"/{LICENSE,tests/bundle/run-on-gpu} "$top"
    cp "$(command -v jq)" "$(command -v ps)" "$bats_root/bin/bats" "$top/bin"
    cp -r "$bats_root/libexec/bats-core" "$top/libexec"
    cp -r "$bats_root"/lib*/bats-core "$top/lib"
}

binaries() {
    grep -rlP -m 1 '\A\x7fELF' "$top"/{bin,lib,tests}
}

# Usage: copy_unlisted PKG_CONFIG_MODULE LIBRARY
copy_unlisted() {
    cp "$(cc -L"$(pkg-config --variable libdir "$1")" -print-file-name="$2")" "$top/lib"
}

# Some are loaded at first use, so nothing lists them. UCX's TCP transport needs none of its modules.
copy_libraries() {
    local library
    if pkg-config --exists ucx; then
        copy_unlisted ucx libucp.so.0
    fi
    copy_unlisted libarchive libarchive.so.13
    copy_unlisted zlib libz.so.1
    copy_unlisted libpcre2-8 libpcre2-8.so.0
    for library in $(binaries | xargs ldd | awk '$2 == "=>" { print $3 }' | sort -u | grep -vE "$SYSTEM_LIBRARIES"); do
        [[ -e $top/lib/$(basename "$library") ]] || cp "$library" "$top/lib"
    done
}

make_relocatable() {
    local binary
    for binary in $(binaries); do
        strip --strip-debug "$binary"
        patchelf --replace-needed "$images" "${images##*/}" "$binary"
        patchelf --set-rpath "\$ORIGIN/$(realpath --relative-to "$(dirname "$binary")" "$top/lib")" "$binary"
    done
}

cp -a "$prefix" "$top"
rm -r "$top"/lib/{*.la,pkgconfig}
copy_tests "${@:4}"
copy_libraries
make_relocatable
# The test programs are mostly alike, and this is the quickest level whose window reaches from one to the next.
tar -C "$work" --owner 0 --group 0 --use-compress-program "xz -2 -T0" -cf "$work/packed" "$name"
if (($(stat -c %s "$work/packed") >= MOST_BYTES)); then
    echo "$0: the bundle has grown to 50 MiB or more" >&2
    exit 1
fi
mv "$work/packed" "$tarball"
echo "$tarball ($(du -h "$tarball" | cut -f 1)): unpack it on a GPU host, and run $name/run-on-gpu"
