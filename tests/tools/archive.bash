# What the tests of archives share.
# shellcheck disable=SC2034 # the tests use this variable

TINY=(--layers 2 --kv-heads 2 --head-dim 8 --tokens 256 --staging 2MiB)

# Usage: flip FILE OFFSET. Changes one bit.
flip() {
    local byte
    byte=$(od -An -tu1 -j "$2" -N1 "$1")
    printf '%b' "$(printf '\\x%02x' $((byte ^ 4)))" | dd of="$1" bs=1 seek="$2" conv=notrunc status=none
}

# Usage: offset_of ARCHIVE PATTERN. Where the last member of such a name has its header.
offset_of() {
    echo $(($(tar -tRf "$1" | grep "$2" | tail -1 | sed 's/^block \([0-9]*\).*/\1/') * 512))
}

is_empty() {
    kv-inspect "$1" | holds '.pool | .pages_used == 0 and .sequences == [] and .transfers == []'
}

# Usage: still_has POOL SEQ. Nothing else holds its pages either.
still_has() {
    kv-inspect "$1" | holds ".pool | .transfers == [] and any(.sequences[]; .id == \"$2\")"
}
