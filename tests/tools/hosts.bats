# Pools whose ranks are started by a launcher or by hand, on one host or two; and each kind of address.
load helpers
load namespaces

RANKS=(--json --device cpu "${SMALL[@]}" --tokens 512)

teardown() {
    local pid started=()
    [[ ! -e $BATS_TEST_TMPDIR/started ]] || mapfile -t started <"$BATS_TEST_TMPDIR/started"
    for pid in "${started[@]}"; do
        kill -INT "$pid" 2>/dev/null || true
    done
    stop_pools
    for pid in "${started[@]}"; do
        wait "$pid" || true
    done
    remove_hosts
}

# Usage: start OUTPUT COMMAND...
start() {
    env --default-signal=INT "${@:2}" >>"$1" 2>>messages </dev/null 3>&- &
    echo $! >>started
}

# Usage: start_on HOST OUTPUT COMMAND...
start_on() {
    start "$2" KV_RUNTIME_DIR="$PWD/$1" UCX_NET_DEVICES="$1" nsenter --target "$(<"$1.host")" --net --mount "${@:3}"
}

exit_code_of() {
    code=0
    wait "$1" || code=$?
}

require_mpirun() {
    mpirun --version 2>/dev/null | grep -q "Open MPI" || skip "Open MPI is not installed"
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_oob_tcp_if_include=lo
}

share_the_key() {
    mkdir -m 700 left right
    (umask 077 && seq 100 | tee left/key >right/key)
}

# A pool "wide" on both hosts is running. Its sequences must leave for, and come back from, a pool on one.
check_wide_pool() {
    eventually test -s wide.json
    holds '.pool | .hosts == [0, 0, 1, 1] and (.pids | length) == 2 and (.transports | index("shm") | not)' <wide.json
    start_on right narrow.json kv-serve --name narrow "${RANKS[@]}" --block 7 --listen 192.0.2.2:0
    eventually test -s narrow.json
    on left kv-ctl wide fill s --tokens 100 --seed 5
    on left kv-send wide s | on right kv-recv narrow --verify >result
    on right kv-send narrow s | on left kv-recv wide --as back --transport tls
    on left kv-send wide back -o "$PWD/back.safetensors"
    on left kv-recv wide -i "$PWD/back.safetensors" --as again --verify | holds ".seq.digest == $(jq .seq.digest result)"
    on left kv-ctl wide clear
    on left kv-inspect wide | holds '.pool.pages_used == 0'
}

@test "under mpirun each process is a rank, and two pools of a job know each other by MPI addresses" {
    require_mpirun
    start pools.json mpirun --oversubscribe -n 2 kv-serve --name a "${RANKS[@]}" --tp 2 --addresses mpi : \
        -n 3 kv-serve --name b "${RANKS[@]}" --pp 3 --addresses mpi
    eventually jq -es 'length == 2' pools.json
    kv-inspect b | holds '.comm == {kind: "mpi", self: 0, peers: [2, 3, 4]} and .sockets == null'
    kv-ctl b fill s --tokens 50
    kv-send b s | tee ticket | kv-recv a
    [[ $(digest a s) == "$(digest b s)" ]]

    serve outsider "${SMALL[@]}"
    refused 1 "not in the job" kv-recv outsider <ticket
    kv-ctl a stop
    kv-ctl b stop
    wait "$(<started)"
}

@test "a launcher's processes must be as many as the layout's ranks" {
    require_mpirun
    refused 2 "2 ranks, but 3 processes" mpirun --oversubscribe -n 3 kv-serve --name a "${RANKS[@]}" --tp 2
    refused 2 "launcher's job" kv-serve --name a "${RANKS[@]}" --addresses mpi
    refused 2 "--leader needs --rank" kv-serve --name a "${RANKS[@]}" --leader 127.0.0.1:1
    refused 2 "--rank must be less" kv-serve --name a "${RANKS[@]}" --rank 1
}

@test "the variables of torchrun and of srun make ranks, unless --local is given" {
    for rank in 0 1; do
        start torch.json TORCHELASTIC_RUN_ID=none RANK=$rank WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 \
            MASTER_PORT=29500 kv-serve --name torch "${RANKS[@]}" --tp 2
        start slurm.json SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=$rank SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 \
            SLURM_STEP_NODELIST=localhost kv-serve --name slurm "${RANKS[@]}" --pp 2
    done
    eventually test -s torch.json -a -s slurm.json
    kv-ctl torch fill s --tokens 9
    kv-recv slurm --from torch s --verify | holds '.transfer.transport == "shm"'
    TORCHELASTIC_RUN_ID=none RANK=1 WORLD_SIZE=8 serve own "${SMALL[@]}" --tp 2 --local
}

@test "an agent's address alone carries a transfer" {
    require_ucx
    serve a "${SMALL[@]}" --tp 2 "${LISTEN[@]}" --addresses agent --transports ucx
    serve b "${SMALL[@]}" "${LISTEN[@]}"
    serve c "${SMALL[@]}"
    kv-ctl a fill s --tokens 50
    kv-send a s >ticket
    holds '.comm | .kind == "agent" and (.peers | map(keys) | unique) == [["address", "name"]]' <ticket
    refused 1 "may not use UCX" kv-recv c <ticket
    kv-recv b <ticket | holds '.transfer.transport == "ucx"'
    kv-recv b --from a s --as t
    [[ $(digest b t) == "$(digest a s)" ]]
    refused 2 "need --listen" kv-serve --name d "${RANKS[@]}" --addresses agent
}

@test "ranks on two hosts form a pool by --rank and --leader, and all end when one does" {
    two_hosts
    share_the_key
    hosts=(left left right right)
    for rank in 3 2 1 0; do
        start_on "${hosts[rank]}" wide.json kv-serve --name wide "${RANKS[@]}" --tp 2 --pp 2 --rank $rank \
            --leader 192.0.2.1:7000 --listen 0.0.0.0:0
    done
    check_wide_pool
    mapfile -t pids <started
    kill -KILL "${pids[0]}"
    exit_code_of "${pids[3]}"
    [[ $code == 75 ]]
    grep -q "rank 3 is lost" messages
    wait "${pids[1]}" "${pids[2]}"
}

@test "an adapter reaches ranks on two hosts, from either, and comes back" {
    two_hosts
    share_the_key
    hosts=(left right)
    for rank in 1 0; do
        start_on "${hosts[rank]}" wide.json kv-serve --name wide --json --device cpu --model t5-small --tokens 32 --tp 2 \
            --dtype f32 --lora-size 8MB --rank $rank --leader 192.0.2.1:7000 --listen 0.0.0.0:0 --transports tls
    done
    METADATA='{"kv_lora": "1"}' safetensors x.safetensors 'layers.5.attn_qkv.A F32 2 512' 'layers.5.attn_qkv.B F32 1536 2'
    eventually test -s wide.json
    on left lora-load wide "$PWD/x.safetensors" | on right lora-load "$PWD/x.safetensors" --task y |
        on right lora-load --task x -o "$PWD/back.safetensors"
    same_tensors x.safetensors back.safetensors layers.5.attn_qkv.{A,B}
    on right lora-load "$(jq -r '.comm.peers[0] | "\(.host):\(.port)"' wide.json)" --list |
        holds '[.lora.tasks[].pages] == [2, 2]'
}

@test "ranks on two hosts form a pool under mpirun" {
    require_mpirun
    two_hosts
    share_the_key
    # Open MPI's way to the other host.
    cat >remote <<END
#!/bin/sh
shift
exec env KV_RUNTIME_DIR=$PWD/right UCX_NET_DEVICES=right nsenter --target $(<right.host) --net --mount unshare --uts \\
    sh -c "echo right >/proc/sys/kernel/hostname; \$*"
END
    chmod +x remote
    start_on left wide.json env OMPI_MCA_oob_tcp_if_include=192.0.2.0/24 mpirun --mca plm_rsh_agent "$PWD/remote" \
        --bind-to none -H 192.0.2.1:2,192.0.2.2:2 -x KV_LEADER=192.0.2.1:7000 \
        "$(command -v kv-serve)" --name wide "${RANKS[@]}" --tp 4 --listen 0.0.0.0:0
    check_wide_pool
    on left kv-ctl wide stop
    wait "$(head -n 1 started)"
}

@test "ranks on two hosts need --listen" {
    two_hosts
    share_the_key
    start_on right wide.json kv-serve --name wide "${RANKS[@]}" --tp 2 --rank 1 --leader 192.0.2.1:7000
    refused 2 "needs --listen" on left kv-serve --name wide "${RANKS[@]}" --tp 2 --rank 0 --leader 192.0.2.1:7000
}

@test "--advertise gives the address by which others come, and a port for each rank" {
    two_hosts
    start_on left a.json kv-serve --name a "${RANKS[@]}" --tp 2 --listen 0.0.0.0:7000 --advertise 192.0.2.1:9000
    start_on left b.json kv-serve --name b "${RANKS[@]}" --tp 2 --listen 0.0.0.0:0 --advertise 2001:db8::1
    eventually test -s a.json -a -s b.json
    holds '.comm.peers | map([.host, .port]) == [["192.0.2.1", 9000], ["192.0.2.1", 9001]]' <a.json
    holds '.comm.peers | all(.host == "2001:db8::1" and .port > 0)' <b.json
    refused 2 "address of rank 1" on left kv-inspect 127.0.0.1:7001
    refused 2 "needs --listen" kv-serve --name c "${RANKS[@]}" --advertise example
}

@test "kv-bench qualifies the link from another host, and leaves its pool as it was" {
    require_ucx
    two_hosts
    share_the_key
    start_on left a.json kv-serve --name a "${RANKS[@]}" --tp 2 --listen 192.0.2.1:7000
    eventually test -s a.json
    on right kv-bench transfer --peer 192.0.2.1:7000 --rounds 1 >lines
    [[ $(jq -r '"\(.case) \(.lane) \(.wrong)"' lines | xargs) == "peer-tls tcp 0 peer-tcp tcp 0 peer-ucx tcp/right 0" ]]
    on left kv-inspect a | holds '.pool | .pages_used == 0 and .counters.sent == 12'
}
