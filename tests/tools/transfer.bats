load helpers
load tripwire

@test "a pipeline moves a sequence between layouts" {
    two_pools
    kv-send a s | kv-recv b --verify | kv-inspect >result
    holds ".seq == {id: \"s\", tokens: 200, digest: \"$(digest a s)\"}" <result
    holds ".transfer | .transport == \"$LOCAL\" and .bytes == 200 * 4096 and .verified and .seconds > 0" <result
    pages_used_is b 16
}

@test "a named transport is used, and its lane is reported" {
    require_ucx
    two_pools "${LISTEN[@]}"
    kv-send a s | kv-recv b --as u --transport ucx | holds '.transfer | .transport == "ucx" and .lane == "tcp/lo"'
    kv-send a s | kv-recv b --as t --transport tls | holds '.transfer | .transport == "tls" and .lane == "tcp"'
    [[ $(digest b u) == "$(digest a s)" && $(digest b t) == "$(digest a s)" ]]
}

@test "without RDMA, a sender on another host is reached by tcp, unless either pool keeps from that" {
    two_pools "${LISTEN[@]}"
    kv-send a s | jq '.ticket.machine = "another"' | kv-recv b | holds '.transfer.transport == "tcp"'
    kv-send a s | jq '.comm.peers[0].path = "/unshared"' | kv-recv b --as t | holds '.transfer.transport == "tcp"'
    serve closed "${SMALL[@]}" --tokens 512
    serve wary "${SMALL[@]}" --tokens 512 "${LISTEN[@]}" --transports shm,tls
    for pool in closed wary; do
        kv-send a s | jq '.ticket.machine = "another"' | kv-recv $pool | holds '.transfer.transport == "tls"'
    done
    refused 1 "cannot send by tcp" kv-recv b --from wary s --as u --transport tcp
}

@test "tcp and tls take turns on one connection, and tcp works where pages cannot be lent" {
    require_fault_programs
    for refusal in '' yes; do
        KV_TRIPWIRE_FORBIDS_VMSPLICE=$refusal wired serve a --layers 4 --kv-heads 2 --head-dim 256 "${LISTEN[@]}"
        serve b --layers 4 --kv-heads 2 --head-dim 256 --block 48 --order vllm "${LISTEN[@]}"
        kv-ctl a fill s --tokens 1000
        for transport in tcp tls tcp; do
            kv-recv b --from a s --transport $transport --verify | holds ".seq.digest == \"$(digest a s)\""
            kv-ctl b rm s
        done
        stop_pools
    done
}

@test "auto falls back to tls where UCX cannot open, and says so" {
    UCX_TLS=none two_pools "${LISTEN[@]}" --transports ucx,tls
    kv-send a s | kv-recv b | holds '.transfer.transport == "tls"'
    kv-send a s >ticket
    refused 1 UCX kv-recv b --as t --transport ucx <ticket
}

@test "a transport that cannot be used is refused, and the ticket survives" {
    two_pools
    kv-send a s >ticket
    refused 1 --listen kv-recv b --transport ucx <ticket
    refused 1 CUDA kv-recv b --transport nccl <ticket
    refused 2 pigeon kv-recv b --transport pigeon <ticket
    kv-recv b <ticket
}

@test "a ticket is good once, and for its lease only" {
    two_pools
    kv-send a s >first
    kv-send a s --lease 0.2 >second
    kv-recv b <first
    kv-ctl a rm s
    eventually pages_used_is a 0
    refused 1 used kv-recv b --as t <first
    refused 1 expired kv-recv b --as t <second
}

@test "an offer is a snapshot" {
    two_pools
    before=$(digest a s)
    kv-send a s >ticket
    kv-ctl a rm s
    kv-ctl a fill s --tokens 280 --seed 2
    kv-recv b <ticket
    [[ $(digest b s) == "$before" ]]
}

@test "--move removes the source only when the receiver has it" {
    two_pools
    kv-ctl b fill hog --tokens 400
    kv-send a s --move >ticket
    refused 75 full kv-recv b <ticket
    refused 1 exists kv-recv b --as hog <ticket
    digest a s
    kv-ctl b rm hog
    kv-recv b <ticket | holds .transfer.source_removed
    pages_used_is a 0
}

@test "--from does both halves, and withdraws what it could not deliver" {
    two_pools
    kv-ctl a fill 18446744073709551615 --tokens 3
    kv-ctl b fill s --tokens 1
    refused 1 exists kv-recv b --from a s 18446744073709551615
    holds '.seq.id == "18446744073709551615"' <<<"$output"
    eventually eval 'kv-inspect a | holds ".pool.transfers == []"'
    kv-recv b --from a s --as t --move
    refused 1 "no sequence" kv-inspect a s
}

@test "kv-recv acts on each ticket as it arrives" {
    two_pools
    kv-ctl a fill t --tokens 5
    {
        kv-send a s | jq .
        eventually kv-inspect b s >/dev/null
        kv-send a t
    } | kv-recv b | jq -s 'map(.seq.id)' | holds '. == ["s", "t"]'
}

@test "kv-send offers all of its sequences or none" {
    two_pools
    refused 1 absent kv-send a s absent
    [[ -z $output ]]
    refused 1 "standard output" bash -c 'kv-send a s >/dev/full'
    kv-inspect a | holds '.pool.transfers == []'
    refused 1 "no ticket" kv-recv b </dev/null
    refused 1 "no descriptor" bash -c 'kv-send a absent | kv-recv b | kv-inspect'
}

@test "narrowing needs --lossy, and scales travel" {
    serve a "${SMALL[@]}" --tp 2
    serve b "${SMALL[@]}" --dtype int8 --pp 2
    serve c "${SMALL[@]}" --dtype int8 --cp 2 --cp-interleave 1 --order sglang
    kv-ctl a fill s --tokens 70
    refused 1 --lossy kv-recv b --from a s
    kv-recv b --from a s --lossy --verify
    kv-recv c --from b s
    [[ $(digest b s) == "$(digest c s)" && $(digest a s) != "$(digest b s)" ]]
}

@test "a windowed layer sends only what it retains" {
    serve a "${SMALL[@]}" --window 0,10,0,10
    serve b "${SMALL[@]}" --window 0,10,0,10 --block 7 --pp 2
    kv-ctl a fill s --tokens 100
    kv-recv b --from a s | holds '.transfer.bytes == 2 * (100 + 10) * 1024'
}

@test "a sequence lives in one attention DP group" {
    serve a "${SMALL[@]}" --tp 2
    serve b "${SMALL[@]}" --tp 4 --attention-dp --dp-size 2
    kv-ctl a fill s --tokens 32
    kv-recv b --from a s --dp-rank 1
    kv-inspect b | holds '.pool.ranks | map(.pages_used) == [0, 0, 1, 1]'
    kv-recv a --from b s --as back
    [[ $(digest a back) == "$(digest a s)" ]]
}

@test "a cache keeps its model id through a pool that has none" {
    serve a "${SMALL[@]}" --model-id base
    serve b "${SMALL[@]}"
    serve c "${SMALL[@]}" --model-id tuned
    kv-ctl a fill s --tokens 9
    refused 1 '"base" at the source and "tuned"' kv-recv c --from a s
    kv-recv b --from a s
    refused 1 "'base' for the sequence and 'tuned'" kv-recv c --from b s
}
