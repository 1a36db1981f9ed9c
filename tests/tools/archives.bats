# Archives on either kind of device. archive-faults.bats has the faults that no device has a part in.
load helpers
load archive

# Pools a and b with different layouts, and a sequence s in a.
tiny_pools() {
    serve a "${TINY[@]}" --tp 2 "$@"
    serve b "${TINY[@]}" --pp 2 --block 5 --order vllm "$@"
    kv-ctl a fill s --tokens 50 --seed 1
}

@test "an archive streams into another layout, which writes the very same bytes" {
    tiny_pools
    kv-send a s -o - | tee s.tar | kv-recv b -i - --verify |
        holds ".seq.id == \"s\" and .seq.digest == \"$(digest a s)\" and .transfer.bytes == 6400"
    kv-send b s -o again.tar --move | holds ".file.bytes == $(wc -c <s.tar) and .transfer.source_removed"
    cmp s.tar again.tar
    is_empty b
    [[ $(tar -tf s.tar | xargs) == "manifest.json seq-00000000/about.json seq-00000000/layer-0000.000000.safetensors seq-00000000/layer-0001.000000.safetensors trailer.json" ]]

    tar -xf s.tar
    kv-send a s -o s.safetensors
    same_tensors s.safetensors seq-00000000/layer-0001.000000.safetensors layers.1.{key,value}
}

@test "a pool is restored whole or not at all" {
    tiny_pools
    kv-ctl a add empty
    kv-ctl a fork s last --at 40
    kv-ctl a save pool.tar | holds '.file.sequences | map(.id) == ["s", "empty", "last"]'

    kv-ctl b add last
    refused 1 "'last' exists already" kv-recv b -i pool.tar
    kv-ctl b rm last
    is_empty b
    kv-ctl b fill other --tokens 190
    refused 75 "'last'" kv-recv b -i pool.tar
    kv-ctl b rm other
    is_empty b
    cp pool.tar bad.tar
    flip bad.tar $(($(offset_of bad.tar layer-) + 2000))
    refused 1 "seq-00000002/layer-0001.000000.safetensors: it is damaged" kv-recv b -i bad.tar
    head -c -1024 pool.tar >bad.tar
    refused 1 "cut short" kv-recv b -i bad.tar
    is_empty b

    kv-recv b -i pool.tar --verify >restored
    expected=$(kv-inspect a s empty last | jq -sc 'map(.seq)')
    holds ".file.sequences == $expected" <restored
    kv-inspect pool.tar | holds ".file.verified and .file.sequences == $expected"
    [[ $(kv-inspect b s empty last | jq -sc 'map(.seq)') == "$expected" ]]
}

@test "forks share their pages again, and so fit where their copies would not" {
    tiny_pools
    kv-ctl a clear
    kv-ctl a fill trunk --tokens 100
    for fork in {1..6}; do
        kv-ctl a fork trunk "fork$fork" --at $((100 - 3 * fork))
    done
    kv-ctl a save pool.tar
    expected=$(digest a trunk fork{1..6})
    used=$(kv-inspect a | jq .pool.pages_used)
    kv-ctl a clear
    for pool in a b; do
        kv-recv $pool -i pool.tar
        [[ $(digest $pool trunk fork{1..6}) == "$expected" ]]
    done
    pages_used_is a "$used"
    kv-ctl a rm trunk fork{1..6}
    is_empty a
}

@test "paused sequences are saved from the host tier of a full pool, and return to it" {
    tiny_pools --host-tokens 512 "${LISTEN[@]}"
    kv-ctl a fill resting --tokens 100 --seed 2
    expected=$(digest a s resting)
    kv-ctl a pause resting
    kv-ctl a fill rest --tokens 192
    kv-ctl a save pool.tar
    kv-ctl "$(address_of a)" save - | cmp - pool.tar
    kv-inspect pool.tar | holds '.file.sequences | map(select(.paused).id) == ["resting"]'

    kv-recv b -i pool.tar --verify
    kv-inspect b | holds '.pool.sequences | map(select(.paused).id) == ["resting"]'
    [[ $(digest b s resting) == "$expected" ]]
    kv-ctl b rm rest
    kv-ctl b resume resting
    kv-inspect --diff a/resting b/resting

    serve plain "${TINY[@]}" --tokens 512
    kv-recv plain -i pool.tar
    [[ $(digest plain s resting) == "$expected" ]]
    serve cramped "${TINY[@]}" --host-tokens 64
    refused 1 "raise --host-size" kv-recv cramped -i pool.tar
    is_empty cramped
}

@test "token ids make a restored pool's blocks reusable" {
    serve a "${TINY[@]}" --block-reuse --block 4
    serve b "${TINY[@]}" --block-reuse --block 4 --tp 2
    safetensors s.safetensors layers.{0,1}.{key,value}" BF16 2 18 8" "tokens I32 18"
    kv-recv a -i s.safetensors --salt tenant
    kv-ctl a save - | kv-recv b -i - | holds '.file.sequences[0] | .token_ids == 18 and .salt == "tenant"'
    kv-recv b --from a s --as again | holds '.transfer.reused_tokens == 16'
}

@test "a full disk keeps the source" {
    serve a "${TINY[@]}" --tp 2
    kv-ctl a fill s --tokens 50
    refused 1 "standard output: cannot write: No space left" bash -c 'kv-send a s --move -o - >/dev/full'
    refused 1 "No space left" bash -c 'kv-ctl a save - >/dev/full'
    still_has a s
}

@test "archives reach a pool that shares no memory, by name or over TCP" {
    tiny_pools --transports tls "${LISTEN[@]}"
    kv-send "$(address_of a)" s -o s.tar | holds '.transfer.lane == "tcp"'
    kv-send a s -o - | cmp - s.tar
    kv-recv b -i s.tar | holds '.transfer.lane == "unix"'
    kv-recv "$(address_of b)" -i s.tar --as t | holds '.transfer.lane == "tcp"'
    kv-inspect --diff a/s "$(address_of b)/s"
    kv-inspect --diff b/t s.tar
}
