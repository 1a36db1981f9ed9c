#!/usr/bin/env bash
# Moves all sequences out of a pool, and copies its adapters. A sequence leaves only once the other pool has
# verified it, so this can be interrupted and run again. For another host, both pools need --listen and one key.
# Usage: drain.sh POOL TARGET [--key FILE] [FLAG...], where the flags are those of kv-recv, such as --lossy.
# DRAIN_PATIENCE is how many seconds it goes on trying while nothing moves, as when the target is full (60).
set -euo pipefail

(($# >= 2)) || { echo "usage: ${0##*/} POOL TARGET [--key FILE] [FLAG...]" >&2 && exit 2; }
pool=$1 target=$2 key=() flags=("${@:3}")
[[ ${3:-} != --key ]] || key=("${@:3:2}") flags=("${@:5}")
groups=$(kv-inspect "${key[@]}" "$target" | jq .cache.parallel.dp_size)

ask() {
    "$1" "${key[@]}" "${@:2}"
}

copy_adapters() {
    local tasks pinned hash task
    tasks=$(ask kv-inspect "$pool" | jq -r '.lora.tasks[]? | "\(.pinned) \(.hash | split(":")[0])/\(.id)"')
    while IFS=/ read -r pinned task && [[ -n $task ]]; do
        read -r pinned hash <<<"$pinned"
        ask lora-load "$pool" --task "$task" -o - | ask lora-load "$target" - --task "$task" --hash "$hash"
        [[ $pinned != true ]] || ask lora-load "$target" --task "$task" --pin
    done <<<"$tasks"
}

# A paused sequence may need the room that the others leave.
list_sequences() {
    ask kv-inspect "$pool" | jq -r '.pool.sequences | sort_by(.paused)[] | "\(.dp_rank // 0) \(.paused)/\(.id)"'
}

description_in() {
    ask kv-inspect -- "$@" 2>/dev/null | jq -e '.seq | del(.dp_rank, .paused)'
}

# Usage: move ID GROUP PAUSED
move() {
    local status ours
    ask kv-recv "$target" --from "$pool" --move --verify --dp-rank $(($2 % groups)) "${flags[@]}" -- "$1" || {
        status=$?
        # An earlier run may have been cut off between the arrival and the removal.
        ours=$(description_in "$pool" "$1") && [[ $ours == "$(description_in "$target" "$1")" ]] || return "$status"
        ask kv-ctl "$pool" rm -- "$1" || return
    }
    [[ $3 != true ]] || ask kv-ctl "$target" pause -- "$1" >/dev/null || true
}

copy_adapters >/dev/null
moved_at=$SECONDS
while sequences=$(list_sequences) || exit; [[ -n $sequences ]]; do
    has_moved=false worst=0
    while IFS=/ read -r about id; do
        if move "$id" "${about% *}" "${about#* }"; then
            has_moved=true moved_at=$SECONDS
        else
            worst=$((worst == 75 ? 75 : $?))
        fi
    done <<<"$sequences"
    ! $has_moved || continue
    if ((worst != 75 || SECONDS - moved_at >= ${DRAIN_PATIENCE:-60})); then
        echo "${0##*/}: $(wc -l <<<"$sequences") sequence(s) could not leave $pool" >&2
        exit "$worst"
    fi
    sleep 1
done
echo "${0##*/}: $pool is empty" >&2
