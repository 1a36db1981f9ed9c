#!/usr/bin/env bash
# Moves all sequences out of a pool, and copies its adapters. A sequence leaves only once the other pool has
# verified it, so this can be interrupted and run again. For another host, both pools need --listen and one key.
# Usage: drain.sh POOL TARGET [FLAG...], where the flags are those of kv-recv, such as --lossy.
# DRAIN_PATIENCE is how many seconds a sequence may wait for a target that is full or away (60).
set -euo pipefail

(($# >= 2)) || { echo "usage: ${0##*/} POOL TARGET [FLAG...]" >&2 && exit 2; }
pool=$1 target=$2 flags=("${@:3}")

copy_adapters() {
    local tasks pinned task
    tasks=$(kv-inspect "$pool" | jq -r '.lora.tasks[]? | "\(.pinned)\t\(.id)"')
    while IFS=$'\t' read -r pinned task && [[ -n $task ]]; do
        lora-load "$pool" --task "$task" -o - | lora-load "$target" - --task "$task" >/dev/null
        [[ $pinned != true ]] || lora-load "$target" --task "$task" --pin >/dev/null
    done <<<"$tasks"
}

has_sequence() {
    kv-inspect "$pool" | jq -e --arg id "$1" 'any(.pool.sequences[]; .id == $id)' >/dev/null
}

move() {
    local status until=$((SECONDS + ${DRAIN_PATIENCE:-60}))
    while :; do
        kv-recv "$target" --from "$pool" --move --verify "${flags[@]}" -- "$1" && return || status=$?
        has_sequence "$1" || return 0 # its request has ended meanwhile
        ((status == 75 && SECONDS < until)) || return "$status"
        sleep 1
    done
}

copy_adapters
# Sequences may still be arriving.
while ids=$(kv-inspect "$pool" | jq -r '.pool.sequences[].id') || exit; [[ -n $ids ]]; do
    while IFS= read -r id; do
        move "$id"
    done <<<"$ids"
done
echo "${0##*/}: $pool is empty" >&2
