load helpers

SCHEMA=$BATS_TEST_DIRNAME/../../share/descriptor.schema.json
TOKEN=4096 # bytes, in the small model

# Usage: warm_pools FLAG... Pool b has the flags, and has cached the first 100 tokens of a's sequence s.
warm_pools() {
    serve a "${SMALL[@]}" --tp 2 --block 24 --tokens 1024 "${LISTEN[@]}"
    serve b "${SMALL[@]}" --block-reuse --block 16 --tokens 512 "$@"
    kv-ctl a fill start --tokens 100 --seed 1 --token-ids
    kv-ctl a fill s --tokens 200 --seed 1 --token-ids
    kv-recv b --from a start | holds ".transfer | .reused_tokens == 0 and .bytes == 100 * $TOKEN"
    kv-ctl b rm start
}

# Usage: reuses TOKENS SEQ FLAG... Brings a's sequence to b, checks it, and removes it again.
reuses() {
    kv-recv b --from a "${@:2}" |
        holds ".transfer.reused_tokens == $1 and .transfer.bytes == (.seq.tokens - $1) * $TOKEN"
    [[ $(digest b "$2") == $(digest a "$2") ]]
    kv-ctl b rm "$2"
}

@test "a receive pulls only what is not cached, unless it is told to" {
    warm_pools --tp 2 --pp 2
    reuses 96 s --verify
    reuses 192 s
    reuses 0 s --no-reuse
    kv-ctl a fill whole --tokens 64 --seed 1 --token-ids
    reuses 64 whole --verify
    pages_used_is b 0
}

@test "under context parallelism, the reused tokens are those that every rank has its part of" {
    warm_pools --cp 4
    reuses 96 s
    kv-ctl b forget
    kv-ctl a fill block --tokens 16 --seed 1 --token-ids
    reuses 0 block
    reuses 16 s
}

@test "other seeds, and fills without ids, share nothing" {
    warm_pools
    kv-ctl a fill other --tokens 100 --seed 2 --token-ids | holds '.seq | .token_ids == 100 and .extra_keys == 1'
    reuses 0 other
    kv-ctl a fill nameless --tokens 100 --seed 1 | holds '.seq | has("token_ids") | not'
    reuses 0 nameless
    reuses 0 nameless
}

@test "files keep the ids, and a salt keeps their blocks apart" {
    warm_pools
    kv-ctl b forget
    for file in s.safetensors s.tar; do
        kv-send a s -o "$file"
        kv-recv b -i "$file" --as salted --salt tenant | holds '.seq.token_ids == 200'
        kv-ctl b rm salted
        reuses 0 start
        kv-recv b -i "$file" --as plain
        reuses 192 s --verify
        kv-ctl b clear
    done
}

@test "forget empties the cache and keeps the sequences; clear empties both" {
    warm_pools --tp 2
    kv-ctl b fill kept --tokens 40 --seed 1 --token-ids
    before=$(digest b kept)
    kv-ctl b forget
    kv-inspect b | holds '.pool | .reuse.cached_pages == 0 and .pages_used == 6'
    [[ $(digest b kept) == "$before" ]]
    reuses 0 s
    kv-ctl b clear
    kv-inspect b | holds '.pool | .reuse.cached_pages == 0 and .pages_used == 0'
    kv-ctl a forget
}

@test "a receive that fails leaves the cache as it was, and is not counted" {
    warm_pools --tp 2
    kv-send a s >ticket
    signal STOP a 1
    refused 75 "timed out" kv-recv b --timeout 0.3 --transport tls <ticket
    signal CONT a 1
    eventually pages_used_is b 0
    kv-ctl b fill ballast --tokens 400
    refused 75 "full" kv-recv b --from a s
    kv-inspect b | holds '.pool.reuse | .cached_pages == 12 and .sought_tokens == 100 and .reused_tokens == 0'
    kv-ctl b rm ballast
    reuses 96 s --verify
}

@test "a stage with only states caches the state that it has received" {
    layers='[{"kv_heads": 2, "head_dim": 8}, {"kind": "recurrent", "states": [{"name": "ssm", "dim": 8}]}]'
    echo "{\"kv\": 1, \"cache\": {\"layers\": $layers}}" >hybrid.json
    serve a --layout hybrid.json --tokens 256
    serve b --layout hybrid.json --tokens 256 --block-reuse --pp 2
    kv-ctl a fill s --tokens 64 --token-ids
    kv-recv b --from a s
    kv-ctl b rm s
    kv-inspect b | holds '.pool.reuse.cached_pages == 3'
    kv-recv b --from a s --verify | holds '.transfer | .reused_tokens == 64 and .bytes == 16'
}

@test "the cache and the host tier are described, tabulated, exported and in the schema" {
    warm_pools --tp 2 --host-tokens 1024
    kv-recv b --from a s --table | grep -E '^reused +96 tokens$'
    kv-ctl b pause s | tee paused | holds '.seq.paused'
    kv-inspect b s | holds '.seq.paused'
    kv-inspect b | tee pool | holds '.pool | .sequences[0].paused and (.reuse | .grain == 16 and
        .sought_tokens == 300 and .reused_tokens == 96 and .host_pages == 128 and .host_pages_used == 26)'
    jsonschema --instance paused --instance pool "$SCHEMA"
    jq -e --slurpfile schema "$SCHEMA" \
        '(.pool.reuse | keys) == ($schema[0].properties.pool.properties.reuse.properties | keys)' pool

    kv-inspect --table <pool >table
    grep -E '^reused +96 of 300 tokens \(32%\)$' table
    grep -E '^host tier +128 pages: 26 paused' table
    grep -E '^sequences +s +200 tokens +paused$' table
    kv-inspect --table <paused | grep -E '^sequence +s: 200 tokens, paused$'

    kv-inspect --prometheus a b >metrics
    for sample in 'reuse_grain_tokens 16' 'reuse_sought_tokens_total 300' 'reuse_found_tokens_total 96' \
        'host_tier_pages 128' 'host_tier_used_pages 26' 'pool_paused_sequences 1'; do
        grep -xF "kv_${sample% *}{pool=\"b\"} ${sample#* }" metrics
    done
    run ! grep -E '^kv_(reuse|host_tier).*"a"' metrics
    kv-inspect a | holds '.pool | has("reuse") | not'
    kv-ctl b resume s | holds '.seq | has("paused") | not'
}

@test "the flags of reuse are refused where they do not apply" {
    serve a "${SMALL[@]}" --block-reuse --tokens 64
    refused 2 "--token-ids" kv-ctl a add s --token-ids
    refused 2 "--token-ids is for up to" kv-ctl a fill s --tokens 4000000000 --token-ids
    refused 2 "forget" kv-ctl a forget s
    refused 1 "do not fit" kv-ctl a fill s --tokens 65 --token-ids
    kv-ctl a fill s --tokens 0 --token-ids | holds '.seq.tokens == 0'
}
