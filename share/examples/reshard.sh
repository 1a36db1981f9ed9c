#!/usr/bin/env bash
# Changes the parallelism of a running pool on this host, which keeps its name, sequences, forks and adapters.
# They pass through an archive in $TMPDIR, so the pool's memory is needed only once. Stop its traffic first.
# Usage: reshard.sh POOL FLAG..., where the flags are those of kv-serve, such as --tp 2 --pp 2.
# The layout, device and size stay unless a flag changes them; give others, such as --listen, again.
set -euo pipefail

(($# >= 2)) || { echo "usage: ${0##*/} POOL FLAG..." >&2 && exit 2; }
pool=$1 flags=("${@:2}")
before=$(kv-inspect "$pool")
saved=$(mktemp -d)
trap 'rm -rf "$saved"' EXIT
mapfile -t tasks < <(jq -r '.lora.tasks[]?.id' <<<"$before")

# What a pool holds, whatever its layout.
contents() {
    jq -c '[.pool.sequences[] | [.id, .tokens]], [.lora.tasks[]?.id] | sort'
}

save() {
    local number
    for number in "${!tasks[@]}"; do
        lora-load "$pool" --task "${tasks[number]}" -o "$saved/task-$number.safetensors"
    done
    kv-ctl "$pool" save "$saved/pool.tar"
    jq '{kv, cache}' <<<"$before" >"$saved/layout.json"
}

# Usage: start FLAG...
start() {
    local kept=(--device "$(jq -r .pool.device <<<"$before")")
    [[ " $*" =~ \ --(tokens|size|rank-size)[\ =] ]] || kept+=(--tokens "$(jq .pool.tokens <<<"$before")")
    kv-serve --name "$pool" --layout "$saved/layout.json" "${kept[@]}" "$@" --daemon >/dev/null
}

restore_adapters() {
    local number pin
    for number in "${!tasks[@]}"; do
        mapfile -t pin < <(jq -r ".lora.tasks[$number] | select(.pinned) | \"--pin\"" <<<"$before")
        lora-load "$pool" "$saved/task-$number.safetensors" --task "${tasks[number]}" "${pin[@]}"
    done
}

save >/dev/null
if [[ $(kv-inspect "$pool" | contents) != "$(contents <<<"$before")" ]]; then
    echo "${0##*/}: $pool is still in use, and was left as it is" >&2
    exit 75
fi

trap 'echo "${0##*/}: all that $pool had is kept in $saved" >&2' EXIT
kv-ctl "$pool" stop
if ! { start "${flags[@]}" && kv-recv "$pool" -i "$saved/pool.tar" --verify >/dev/null; }; then
    echo "${0##*/}: going back to the old layout" >&2
    kv-ctl "$pool" stop 2>/dev/null || true
    start && kv-recv "$pool" -i "$saved/pool.tar" >/dev/null
    exit 1
fi
restore_adapters >/dev/null
trap 'rm -rf "$saved"' EXIT
kv-inspect "$pool"
