#!/usr/bin/env bash
# Changes the parallelism of a pool that runs as a daemon on this host. It keeps its name, its other flags, and its
# sequences, forks and adapters. These pass through $TMPDIR, so the pool's memory is needed only once.
# If the new pool cannot start or hold them, the old one comes back. Stop the pool's traffic first.
# Usage: reshard.sh POOL FLAG..., where the flags are those of kv-serve, such as --tp 2 --pp 2.
set -euo pipefail

refuse() {
    echo "${0##*/}: $2" >&2
    exit "$1"
}

(($# >= 2)) || refuse 2 "give a pool, and flags of kv-serve"
pool=$1 changes=("${@:2}")
saved=$(mktemp -d)
trap 'rm -rf "$saved"' EXIT
kv-inspect "$pool" >"$saved/pool.json"
process=/proc/$(jq '.pool.pids[0]' "$saved/pool.json")
mapfile -d '' command <"$process/cmdline"
folder=$(sed -zn 's/^PWD=//p' "$process/environ" | tr -d '\0')
[[ ${command[0]} == *kv-serve && " ${command[*]} " == *" --daemon "* && $pool != *:* ]] ||
    refuse 1 "$pool is no daemon of kv-serve on this host; change its flags where it is started"

# What a pool holds, whatever its layout.
contents() {
    jq -c '[.pool.sequences[] | [.id, .tokens]], [.lora.tasks[]? | [.id, .hash, .pinned]] | sort' "$@"
}

# Usage: each_task FUNCTION, which gets an id, its file, and the flags with which to load it.
each_task() {
    local number=0 about id flags
    while IFS=/ read -r about id; do
        read -ra flags <<<"$about"
        "$1" "$id" "$saved/task-$((number++)).safetensors" "${flags[@]}" || return
    done < <(jq -r '.lora.tasks[]? | "--hash \(.hash | split(":")[0]) \(if .pinned then "--pin" else "" end)/\(.id)"' \
        "$saved/pool.json")
}

save_task() {
    lora-load "$pool" --task "$1" -o "$2"
}

load_task() {
    lora-load "$pool" "$2" --task "$1" "${@:3}"
}

# Usage: keep_flags_but PATTERN. Sets `kept` to the old flags that do not match. A file of --layout may have been a pipe.
keep_flags_but() {
    local word is_dropped=false
    kept=(--layout "$saved/layout.json")
    for word in "${command[@]:1}"; do
        [[ $word != --* ]] || { [[ ${word%%=*} =~ ^--(layout|$1)$ ]] && is_dropped=true || is_dropped=false; }
        $is_dropped || kept+=("$word")
    done
}

# Usage: bring_back [FLAG...]. A later flag overrules an earlier one, but not one of another name.
bring_back() {
    local overruled=layout
    [[ ! " $*" =~ \ --(tokens|size|rank-size)[\ =] ]] || overruled+='|tokens|size|rank-size'
    [[ ! " $*" =~ \ --pp[\ =] ]] || overruled+='|layers-per-pp'
    keep_flags_but "$overruled"
    (cd "${folder:-.}" && kv-serve "${kept[@]}" "$@") && kv-recv "$pool" -i "$saved/pool.tar" --verify &&
        each_task load_task
}

jq '{kv, cache}' "$saved/pool.json" >"$saved/layout.json"
each_task save_task >/dev/null
kv-ctl "$pool" save "$saved/pool.tar" >/dev/null
[[ $(kv-inspect "$pool" | contents) == "$(contents "$saved/pool.json")" ]] ||
    refuse 75 "$pool is still in use, and was left as it is"

trap 'echo "${0##*/}: all that $pool had is kept in $saved" >&2' EXIT
kv-ctl "$pool" stop
if ! bring_back "${changes[@]}" >/dev/null; then
    kv-ctl "$pool" stop 2>/dev/null || true
    bring_back >/dev/null || refuse 1 "$pool could be brought back neither way"
    trap 'rm -rf "$saved"' EXIT
    refuse 1 "$pool is back in its old layout"
fi
trap 'rm -rf "$saved"' EXIT
kv-inspect "$pool"
