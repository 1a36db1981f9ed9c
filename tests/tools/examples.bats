# The operators' scripts in share/examples.
# shellcheck disable=SC2030,SC2031 # each test has its own `before`
load helpers
load adapters

PATH=$PATH:$BATS_TEST_DIRNAME/../../share/examples
LORA=(--lora-size 1MiB)
IDS=(plain '-a "strange" id')

setup_file() {
    cd "$BATS_FILE_TMPDIR" || return
    base_model
    for name in hot warm cold; do
        adapter "adapters/$name" 4 0 1
    done
}

busy_pool() {
    serve a "${MODEL[@]}" --tp 2 --tokens 256 "${LORA[@]}" "$@"
    kv-ctl a fill --tokens 100 --seed 1 -- "${IDS[0]}"
    kv-ctl a fork --at 70 -- "${IDS[@]}"
    lora-load a "$BATS_FILE_TMPDIR/adapters/hot" --pin
    lora-load a "$BATS_FILE_TMPDIR/adapters/cold" --hash sha256
    before=$(contents a)
}

contents() {
    kv-inspect -- "$1" "${IDS[@]}" | jq -c .seq.digest
    kv-inspect "$1" | jq -c '[.lora.tasks[]? | [.id, .hash, .pinned]] | sort'
}

@test "drain.sh moves all to a pool that is known by its address and a key" {
    (umask 077 && seq 20 >secret)
    busy_pool "${LISTEN[@]}" --key secret
    serve b "${MODEL[@]}" --pp 2 --tokens 256 "${LORA[@]}" "${LISTEN[@]}" --key secret --transports tcp,tls
    drain.sh a "$(address_of b)" --key secret | holds '.transfer | .transport == "tcp" and .verified and .source_removed'
    [[ $(contents b) == "$before" ]]
    pages_used_is a 0
}

@test "drain.sh empties a full pool into its twin, with its DP groups and paused sequences" {
    for pool in a b; do
        serve $pool "${SMALL[@]}" --tp 2 --attention-dp --tokens 128 --host-tokens 128
    done
    kv-ctl a fill asleep --tokens 60
    kv-ctl a pause asleep
    kv-ctl a fill first --tokens 60 --seed 1
    kv-ctl a fill second --tokens 128 --dp-rank 1
    placing='[.pool.sequences[] | [.id, .dp_rank, .paused]] | sort'
    before=$(kv-inspect a | jq "$placing")
    drain.sh a b
    [[ $(kv-inspect b | jq "$placing") == "$before" ]]
}

@test "drain.sh goes past an id that the target has, and removes it only if it is the same there" {
    two_pools
    kv-ctl a fill clash --tokens 5 --seed 1
    kv-ctl b fill clash --tokens 5 --seed 2
    kv-ctl a fill last --tokens 5
    kv-recv b --from a s
    refused 1 "1 sequence(s) could not leave" drain.sh a b
    kv-inspect a | holds '[.pool.sequences[].id] == ["clash"]'
    kv-inspect b | holds '.pool.sequences | length == 3'
}

@test "drain.sh loses nothing if the target is full, and goes on when it is run again" {
    busy_pool
    serve b "${MODEL[@]}" --tokens 256 "${LORA[@]}"
    kv-ctl b fill other --tokens 128
    DRAIN_PATIENCE=0 refused 75 "is full" drain.sh a b
    kv-inspect a | holds '.pool | (.sequences | length) == 1 and .transfers == []'
    kv-ctl b rm other
    drain.sh a b
    [[ $(contents b) == "$before" ]]
}

@test "reshard.sh changes the split, and keeps the name, the flags, the values, the sharing and the adapters" {
    busy_pool "${LISTEN[@]}" --history 8 --layers-per-pp 2
    reshard.sh a --tp 1 --pp 2 --block 16 | holds '.cache.parallel.pp == 2 and .comm.peers[0].port > 0
        and (.pool | .tokens == 256 and .history == 8 and any(.sequences[]; .shared_blocks > 0))'
    [[ $(contents a) == "$before" ]]
    reshard.sh a --tp 4 --pp 1 --size 1MiB | holds '.pool.pids | length == 4'
    [[ $(contents a) == "$before" ]]
}

@test "reshard.sh goes back if the new pool will not start, or is too small" {
    busy_pool
    for flags in '--tp 3' '--tokens 32' '--lora-modules attn_q'; do
        # shellcheck disable=SC2086 # two words
        refused 1 "back in its old layout" reshard.sh a $flags
        [[ $(contents a) == "$before" ]]
        kv-inspect a | holds '.cache.parallel.tp == 2 and .pool.tokens == 256'
    done
}

@test "warm-adapters.sh loads the most wanted that fit, and pins the first" {
    size=$(lora-load --check "$BATS_FILE_TMPDIR/adapters/hot" "${MODEL[@]}" | jq .adapter.lora_size)
    serve a "${MODEL[@]}" --tokens 32 --lora-size $((2 * size))
    printf '%s\r\n' cold warm hot '' hot warm hot >names
    [[ $(warm-adapters.sh a "$BATS_FILE_TMPDIR/adapters" 1 <names | xargs) == "hot warm" ]]
    lora-load a --list | holds '[.lora.tasks[] | [.id, .pinned]] | sort == [["hot", true], ["warm", false]]'
    refused 1 "has no adapter ../model" warm-adapters.sh a "$BATS_FILE_TMPDIR/adapters" <<<$'../model\nhot'
    lora-load a --list | holds 'any(.lora.tasks[]; .id == "hot" and .pinned)'
}
