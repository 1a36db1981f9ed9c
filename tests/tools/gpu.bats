load helpers

require_stand_in() {
    [[ -n ${FAKE_GPU:-} ]] || skip "only the stand-in GPU can be set up for this"
}

require_nccl() {
    [[ ${KV_TEST_NCCL:-yes} == yes ]] || skip "this build or this host has no NCCL"
}

# Pools a and b with a GPU for each rank, and a sequence s in a.
nccl_pools() {
    require_nccl
    ((${KV_TEST_GPUS:-8} >= 4)) || skip "this host has fewer than four GPUs"
    serve a "${SMALL[@]}" --tp 2 --tokens 512 --device cuda:0,1 "${LISTEN[@]}"
    serve b "${SMALL[@]}" --pp 2 --block 64 --tokens 512 --device cuda:2,3 "${LISTEN[@]}"
    kv-ctl a fill s --tokens 200 --seed 1
}

@test "ptxas reports no spills, for any kernel on any target" {
    [[ -n ${KV_TEST_PTXAS:-} ]] || skip "KV_TEST_PTXAS names no folder of reports"
    cat "$KV_TEST_PTXAS"/*.ptxas >report
    for target in sm_80 sm_90; do
        for kernel in kv_copy kv_convert kv_hash kv_place_{copy,convert} kv_attend_{f32,{narrow,wide}_{f16,bf16}} \
            kv_blend_parts kv_rotate_keys kv_merge_outputs; do
            grep -q "entry function '$kernel' for '$target'" report
        done
    done
    [[ $(grep -c "entry function" report) == "$(grep -c ' 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads' report)" ]]
}

@test "auto is a GPU, whose digests and files are the host's" {
    serve a "${SMALL[@]}" --tp 2 --dtype fp8_e4m3 --device auto
    serve b "${SMALL[@]}" --pp 2 --dtype fp8_e4m3 --device cpu
    holds '.pool | .device == "cuda" and .device_fallback == null and (.gpus | map(startswith("GPU-"))) == [true, true]' <a.pool
    for pool in a b; do
        kv-ctl $pool fill s --tokens 77 --seed 3
        kv-send $pool s -o $pool.safetensors
    done
    [[ $(digest a s) == "$(digest b s)" ]]
    same_tensors a.safetensors b.safetensors layers.0.key layers.3.value
}

@test "ranks take the GPUs of a list in turn, by ordinal or UUID" {
    require_stand_in
    serve a "${SMALL[@]}" --tp 4
    mapfile -t gpus < <(jq -r '.pool.gpus[]' a.pool)
    holds '.pool.gpus | unique | length == 4' <a.pool
    serve b "${SMALL[@]}" --tp 4 --device "cuda:3,${gpus[1]},cuda:0"
    [[ $(jq -r '.pool.gpus | join(" ")' b.pool) == "${gpus[3]} ${gpus[1]} ${gpus[0]} ${gpus[3]}" ]]
    refused 1 "no cuda:8" kv-serve --name c "${SMALL[@]}" --tp 2 --device cuda:0,8 --daemon
    refused 1 CUDA_VISIBLE_DEVICES kv-serve --name c "${SMALL[@]}" --device cuda:GPU-1234 --daemon
    FAKE_GPU_CAPABILITY=75 refused 1 "compute capability 7" kv-serve --name c "${SMALL[@]}" --device cuda
}

@test "a GPU is known by its UUID, however each pool numbers it" {
    require_stand_in
    CUDA_VISIBLE_DEVICES=5,2 serve a "${SMALL[@]}" --device cuda:1
    CUDA_VISIBLE_DEVICES=2,5 serve b "${SMALL[@]}" --device cuda:0
    kv-ctl a fill s --tokens 50
    kv-recv b --from a s --verify | holds '.transfer | .transport == "cuda-ipc" and .lane == "same-gpu"'
}

@test "auto stages between GPUs that cannot reach each other, and says so" {
    require_stand_in
    serve a "${SMALL[@]}" --device cuda:0
    FAKE_GPU_PEER_ACCESS=0 serve b "${SMALL[@]}" --device cuda:1
    CUDA_VISIBLE_DEVICES=1 serve c "${SMALL[@]}"
    kv-ctl a fill s --tokens 50
    refused 1 "no peer access" kv-recv b --from a s --transport cuda-ipc
    refused 1 CUDA_VISIBLE_DEVICES kv-recv c --from a s --transport cuda-ipc
    for pool in b c; do
        kv-recv $pool --from a s --verify | holds '.transfer | .transport == "shm" and .lane == "staging"'
    done
}

@test "a sequence goes from the host to a GPU and back" {
    serve a "${SMALL[@]}" --tp 2 --device cpu
    serve b "${SMALL[@]}" --pp 2 --order vllm
    kv-ctl a fill s --tokens 300
    refused 1 "CUDA devices" kv-recv b --from a s --transport cuda-ipc
    kv-recv b --from a s | holds '.transfer.transport == "shm"'
    kv-recv a --from b s --as back | holds '.transfer.transport == "shm"'
    [[ $(digest a back) == "$(digest a s)" ]]
}

@test "a dead sender's GPU memory is let go" {
    require_stand_in
    two_pools
    mappings() {
        grep -o 'memfd:fake-gpu.*' "/proc/$(jq '.pool.pids[0]' b.pool)/maps" | wc -l
    }
    before=$(mappings)
    kv-recv b --from a s
    (($(mappings) > before))
    signal KILL a
    eventually eval "((\$(mappings) == $before))"
    kv-inspect b s
}

@test "a lost GPU ends its pool with the cause" {
    require_stand_in
    serve a "${SMALL[@]}"
    kv-ctl a fill s --tokens 50
    FAKE_GPU_FAIL=cuLaunchKernel:1:214 kv-serve --name b "${SMALL[@]}" --device cuda >b.pool 2>messages 3>&- &
    eventually test -s b.pool
    refused 75 "GPU 0 is lost: cuLaunchKernel gave CUDA_ERROR_ECC_UNCORRECTABLE" kv-recv b --from a s
    code=0
    wait $! || code=$?
    [[ $code == 75 ]]
    grep -q "GPU 0" messages
    eventually eval 'kv-inspect a | holds ".pool.transfers == []"'
}

@test "a GPU that fails in the middle of a file's stream is named" {
    require_stand_in
    safetensors s.safetensors 'layers.0.key BF16 1 9 64' 'layers.0.value BF16 1 9 64'
    FAKE_GPU_FAIL=cuLaunchKernel:1:2 serve a --layers 1 --kv-heads 1 --head-dim 64
    FAKE_GPU_FAIL=cuMemcpyDtoHAsync:1:719 serve b --layers 1 --kv-heads 1 --head-dim 64
    refused 1 CUDA_ERROR_OUT_OF_MEMORY kv-recv a -i s.safetensors
    kv-ctl b fill s --tokens 9
    refused 75 "GPU 0 is lost" kv-send b s -o out.safetensors
    [[ ! -e out.safetensors ]]
}

@test "nccl is used by name only, in both directions at once" {
    nccl_pools
    kv-send a s | kv-recv b --transport nccl --verify | holds '.transfer | .transport == "nccl" and .bytes == 200 * 4096'
    kv-recv a --from b s --as back --transport nccl 3>&- &
    kv-recv b --from a s --as again --transport nccl
    wait $!
    [[ $(digest a back) == "$(digest a s)" && $(digest b again) == "$(digest a s)" ]]
    kv-ctl b clear
    kv-send a s | jq '.ticket.machine = "another"' | kv-recv b | holds '.transfer.transport != "nccl"'
}

@test "a pool with a communicator stops, though its peer is stalled" {
    nccl_pools
    kv-recv b --from a s --transport nccl
    signal STOP b
    kv-ctl a stop --timeout 20
    eventually all_ranks_gone a
}

@test "nccl refuses ranks that share a GPU" {
    require_nccl
    two_pools "${LISTEN[@]}" --device cuda:0
    refused 1 "a GPU for each rank" kv-recv b --from a s --transport nccl
    pages_used_is b 0
}

@test "nccl gives up on a stalled rank at the deadline, and works again afterwards" {
    nccl_pools
    kv-recv b --from a s --transport nccl --as first
    kv-ctl b clear
    for stalled in "a 1" "b 1"; do
        read -r pool rank <<<"$stalled"
        kv-send a s >ticket
        signal STOP "$pool" "$rank"
        refused 75 "timed out" kv-recv b --transport nccl --timeout 0.5 <ticket
        [[ $pool == b ]] || eventually pages_used_is b 0
        signal CONT "$pool" "$rank"
        eventually pages_used_is b 0
        eventually eval 'kv-recv b --transport nccl --verify <ticket'
        kv-ctl b rm s
    done
}

@test "nccl gives up on a sender that dies in flight" {
    nccl_pools
    kv-recv b --from a s --transport nccl --as first
    kv-send a s >ticket
    signal STOP a 1
    kv-recv b --transport nccl --timeout 600 <ticket 3>&- &
    eventually pages_used_is b 16
    signal KILL a 1
    code=0
    wait $! || code=$?
    [[ $code == 75 ]]
    eventually pages_used_is b 8
}

@test "kv-bench checks its data, and gives no speed for a stand-in" {
    kv-bench transfer --device cuda "${SMALL[@]}" --window 0,0,100,0 --tp 4 --tokens 300 --rounds 1 >lines
    [[ $(wc -l <lines) == 9 ]]
    if [[ -n ${FAKE_GPU:-} ]]; then
        holds '.wrong == 0 and .ratio == null and keys == ["baseline", "case", "gpu", "kv", "ratio", "wrong"]' <lines
    else
        holds '.wrong == 0 and .ratio > 0 and .gb_per_s > 0' <lines
    fi
    refused 2 "for GPUs" kv-bench transfer --device cuda --case footprint
    refused 2 --to-device kv-bench transfer --to-device cuda
}

@test "kv-bench measures nccl between two lists of GPUs" {
    require_nccl
    require_stand_in
    kv-bench transfer --device cuda:0,1 --to-device cuda:2,3,4,5 "${SMALL[@]}" --tp 2 --tokens 100 --rounds 1 --case nccl |
        holds '.case == "nccl" and .wrong == 0'
}
