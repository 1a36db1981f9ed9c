#!/usr/bin/env bash
# Fills a pool's adapter cache with the adapters that requests have asked for most, and prints their names.
# Usage: warm-adapters.sh POOL FOLDER [PINNED] <NAMES
# NAMES has a line for each request. FOLDER has each adapter under its name, which becomes its task's id.
# The first PINNED stay pinned (0).
set -euo pipefail

if (($# < 2 || $# > 3)) || [[ ! ${3:-0} =~ ^[0-9]+$ ]]; then
    echo "usage: ${0##*/} POOL FOLDER [PINNED] <NAMES" >&2
    exit 2
fi
pool=$1 folder=$2 pinned=$((10#${3:-0}))
pinned_before=$(lora-load "$pool" --list | jq -r '.lora.tasks[] | select(.pinned).id')
loaded=() failure=0

by_demand() {
    sed -E '1s/^\xef\xbb\xbf//; s/\r$//; /^$/d' | sort | uniq -c | sort -s -k 1,1nr | sed -E 's/^ *[0-9]+ //'
}

# The least wanted first, so that they are the first to be evicted.
# shellcheck disable=SC2317 # called through trap
unpin() {
    local number
    for ((number = ${#loaded[@]} - 1; number >= pinned; number--)); do
        grep -qxFe "${loaded[number]}" <<<"$pinned_before" ||
            lora-load "$pool" --task "${loaded[number]}" --unpin >/dev/null
    done
}
trap unpin EXIT

# Each is pinned for now, or a rarer one would evict it.
while IFS= read -r name; do
    if [[ $name == */* || $name == .* || ! -e $folder/$name ]]; then
        printf '%s: %s has no adapter %q\n' "${0##*/}" "$folder" "$name" >&2
        failure=1
    elif lora-load "$pool" "$folder/$name" --task "$name" --pin </dev/null >/dev/null; then
        loaded+=("$name")
        printf '%s\n' "$name"
    elif (($? == 75)); then
        break
    else
        failure=1
    fi
done < <(by_demand)
exit "$failure"
