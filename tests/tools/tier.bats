#!/usr/bin/env bats
load helpers

# Fills every page of the pool with other values, and empties it again.
flood() {
    kv-ctl "$1" fill flood --tokens "$2" --seed 99 >/dev/null
    kv-ctl "$1" rm flood
}

@test "a paused sequence frees its pages on all ranks, and comes back whole" {
    serve a "${SMALL[@]}" --tp 2 --pp 2 --dtype int8 --tokens 256 --host-tokens 512
    kv-ctl a fill s --tokens 200 --seed 1
    before=$(digest a s)
    kv-ctl a pause s | holds '.seq.id == "s" and .seq.tokens == 200'
    kv-ctl a pause s
    pages_used_is a 0
    kv-inspect a | holds '[.. | objects | select(.id == "s") | .paused] == [true]'
    flood a 256
    [[ $(digest a s) == "$before" ]]
    refused 75 "'s' is paused; resume it first" kv-ctl a fork s t
    refused 75 "'s' is paused; resume it first" kv-ctl a pop s 1
    flood a 256
    kv-ctl a resume s
    kv-ctl a resume s
    pages_used_is a 28
    [[ $(digest a s) == "$before" ]]
}

@test "a paused sequence can be sent, written to a file and moved away" {
    two_pools --host-size 2MiB
    before=$(digest a s)
    kv-ctl a pause s
    flood a 512
    kv-send a s -o s.safetensors
    kv-recv b -i s.safetensors --as filed
    kv-send a s --move | kv-recv b --verify
    [[ $(digest b s) == "$before" && $(digest b filed) == "$before" ]]
    eventually pages_used_is a 0
    kv-ctl a fill whole --tokens 512
    kv-ctl a pause whole # so the tier is empty again
}

@test "a full tier or pool refuses on all ranks, and loses nothing" {
    serve a "${SMALL[@]}" --tp 2 --cp 2 --tokens 256 --host-tokens 256
    kv-ctl a fill s --tokens 160 --seed 1
    before=$(digest a s)
    kv-ctl a pause s
    kv-ctl a fill t --tokens 96 --seed 2 # the second hand of both has room, and the first has not
    refused 75 "the host tier is full: 't' needs 2 pages" kv-ctl a pause t
    refused 75 "the pool is full" kv-ctl a resume s
    refused 75 "the pool is full" kv-send a s
    pages_used_is a 6
    kv-ctl a rm t
    kv-ctl a resume s
    [[ $(digest a s) == "$before" ]]
}

@test "a transfer takes evicted blocks from the host tier" {
    safetensors s.safetensors 'layers.0.key BF16 2 200 16' 'layers.0.value BF16 2 200 16' 'tokens I32 200'
    serve a --layers 1 --kv-heads 2 --head-dim 16 --tokens 256
    serve b --layers 1 --kv-heads 2 --head-dim 16 --tokens 256 --tp 2 --block 16 --block-reuse --host-tokens 1024
    kv-recv a -i s.safetensors
    kv-recv b --from a s | holds '.transfer.reused_tokens == 0'
    kv-ctl b rm s
    flood b 256
    kv-recv b --from a s | holds '.transfer.reused_tokens == 192'
    [[ $(digest b s) == "$(digest a s)" ]]
}

@test "the tier's flags are checked" {
    kv-inspect "${SMALL[@]}" --host-size 1MiB | holds '.sizes.host_tokens == 256 and .sizes.host_bytes == 1048576'
    refused 2 "only one of --host-tokens and --host-size" serve a "${SMALL[@]}" --host-tokens 64 --host-size 1MiB
    refused 2 "the host tier: a size of 1 KiB holds nothing" serve a "${SMALL[@]}" --host-size 1KiB
    refused 1 "lower --host-tokens or --host-size" serve a "${SMALL[@]}" --host-size 4TiB
    serve a "${SMALL[@]}" --tokens 64
    kv-ctl a fill s --tokens 10
    refused 1 "no host tier; start it with --host-size" kv-ctl a pause s
    refused 1 "there is no sequence 't'" kv-ctl a resume t
    refused 2 "a sequence" kv-ctl a pause
}

@test "kv-bench times the tier and checks its data" {
    refused 2 "--device cuda" kv-bench tier
    [[ $DEVICE != cpu ]] || skip "the rest needs a GPU"
    kv-bench tier --device cuda "${SMALL[@]}" --dtype fp8_e4m3 --tokens 100 --rounds 1 | jq -s . |
        holds 'map(.case) == ["pause", "resume", "save", "hit"] and all(.wrong == 0)'
    refused 2 "full attention" kv-bench tier --device cuda "${SMALL[@]}" --window 0,0,64,0 --tokens 256
}
