# shellcheck disable=SC2154 # bats sets stderr
load helpers
load adapters
load tripwire

SCHEMA=$BATS_TEST_DIRNAME/../../share/descriptor.schema.json

setup_file() {
    cd "$BATS_FILE_TMPDIR" || return
    base_model
    adapter x 4 0 1
    adapter y 2 1
}

X=$BATS_FILE_TMPDIR/x
Y=$BATS_FILE_TMPDIR/y

# Usage: lora_pool ADAPTERS FLAG... Pool a, with room for that many like x.
lora_pool() {
    local size
    size=$(lora-load --check "$X" "${MODEL[@]}" "${@:2}" | jq .adapter.lora_size)
    serve a "${MODEL[@]}" --tokens 32 --lora-size $(($1 * size)) "${@:2}" "${SERVE[@]}"
}

# The adapter's tensors lie in the order of the pages, so the two files differ only in their headers.
is_x() {
    lora-load "${@:2}" --task "$1" -o out.safetensors
    cmp <(tail -c +$((9 + $(header_length out.safetensors))) out.safetensors) \
        <(tail -c +$((9 + $(header_length "$X/adapter_model.safetensors"))) "$X/adapter_model.safetensors")
}

tasks_are() {
    lora-load a --list | holds "([.lora.tasks[].id] | sort) == ($1 | sort)
        and all(.lora.tasks[]; has(\"missing_ranks\") | not)
        and .lora.host.pages - .lora.host.free_pages == ([.lora.tasks[].pages] | add // 0)"
}

@test "an adapter comes back as it went in, with more ranks than KV heads, over stages and over TLS" {
    SERVE=("${LISTEN[@]}" --transports tls --lora-device-size 1MiB)
    lora_pool 2 --tp 4 --pp 2
    lora-load "$(address_of a)" "$X" --task 18446744073709551615 | tee loaded |
        holds '.task.id == "18446744073709551615" and .task.outcome == "loaded" and .transfer.lane == "tcp"'
    eventually eval 'lora-load a --list | holds ".lora.tasks[0].on_device"'
    is_x 18446744073709551615 "$(address_of a)"
    header out.safetensors | holds '.["layers.1.attn_v.A"].shape == [4, 128] and .["layers.1.attn_v.B"].shape == [32, 4]'

    tar -C "$Y" -cz . | lora-load a - --task y --no-prefetch
    kv-ctl a clear
    kv-inspect a | tee pool | holds '.lora.host.tasks == 2 and .lora.device.tasks == 1 and (.lora.ranks | length) == 8
        and (.lora.tasks[1] | .rank == 2 and .pages == 8 and .modules == ["attn_q", "attn_v", "attn_dense"])'
    jsonschema --instance loaded --instance pool --instance a.pool "$SCHEMA"
    cat loaded pool | kv-inspect --table >table
    grep -q '^device tier .* 8 of ' table
    grep -q '^tasks  *18446744073709551615  *rank 4 .* on device$' table
    grep -q '^  *attn_dense  *rank 4  *layers 0-1$' table
    kv-inspect --prometheus a | grep -x 'kv_lora_tasks{pool="a",tier="device"} 1'
}

@test "a task that was written back loads into another layout, from a folder or through a pipe" {
    lora_pool 1 --tp 4
    serve b "${MODEL[@]}" --pp 2 --tokens 32 --lora-size 1MB
    mkdir saved
    hash=$(lora-load a "$X" | lora-load --task x -o saved/one.safetensors | jq .task.hash)
    lora-load b saved | holds ".task.id == \"one\" and .task.hash == $hash and .adapter.format == \"kv-tools\""
    lora-load b --task one -o - | lora-load a - --task two
    is_x two a
    refused 1 "standard output: cannot write" eval 'lora-load a --task two -o - >/dev/full'

    head -c -1 saved/one.safetensors >short.safetensors
    refused 1 "short.safetensors" lora-load b short.safetensors
    refused 2 "layers.1.attn_v.A: its module's A or B" lora-load b saved --skip '*1.attn_v.B'
    refused 1 "another base model" lora-load --check saved --model llama-3.1-8b
    sed 's/"kv_lora":"1"/"kv_lora":"2"/' saved/one.safetensors >newer.safetensors
    refused 1 "kv_lora is '2'" lora-load b newer.safetensors
    sed 's/layers.1.attn_q.A/layers.1.attn_q.C/' saved/one.safetensors >odd.safetensors
    refused 2 "attn_q.C" lora-load b odd.safetensors
}

@test "a check takes its model from a pool or its descriptor, and results lead to their own pool" {
    SERVE=("${LISTEN[@]}" --transports tls)
    lora_pool 2 --pp 2
    lora-load a "$X" --check | holds '.adapter.pages == [1, 1]'
    tasks_are '[]'
    lora-load "$(address_of a)" "$X" | tee loaded | jq '.pool.machine = "elsewhere"' | lora-load "$Y" |
        holds '.transfer.lane == "tcp"'
    tasks_are '["x", "y"]'

    kv-ctl a stop
    lora-load --check "$X" <a.pool | holds '.adapter.pages == [1, 1]'
    lora_pool 2
    refused 1 "not the one" lora-load --task x --evict <loaded
}

@test "a full cache evicts the task that was used least recently, unless it is pinned" {
    lora_pool 2 --tp 2
    lora-load "$X" --task 1 --pin <a.pool | lora-load - "$X" --task 2
    lora-load a "$X" --task 3 | holds '.task.evicted == ["2"]'
    lora-load a --task 3 --pin
    refused 75 full lora-load a "$Y" --task 4
    tasks_are '["1", "3"]'

    lora-load a "$X" --task 1 | holds '.task.outcome == "unchanged" and .task.pinned and .transfer.bytes == 0'
    refused 1 "'1'" lora-load a "$Y" --task 1
    lora-load a --task 3 --unpin
    lora-load a "$Y" --task 1 --replace | holds '.task.outcome == "replaced"'
    lora-load a --task 1 --evict
    refused 1 "not in the cache" lora-load a --task 1 --evict
    refused 1 "'1'" lora-load a --task 1 -o none.safetensors
    [[ ! -e none.safetensors ]]
}

@test "a folder of many gives ids from names, and a bad adapter does not stop the rest" {
    lora_pool 3
    mkdir -p many/__MACOSX many/3
    cp -r "$X" many/10
    tar -C "$Y" -czf many/2.tar.gz .
    cp "$X/adapter_config.json" many/3
    head -c 3000 "$X/adapter_model.safetensors" >many/3/adapter_model.safetensors
    touch many/.DS_Store
    refused 1 "many/3" lora-load a many
    [[ $(jq -r .task.id <<<"$output" | xargs) == "2 10" && $stderr == *"1 of 3 adapters were not loaded" ]]
    refused 1 "task '10' has just come from many/10/" lora-load a many/10/ many/10/adapter_config.json
    tasks_are '["2", "10"]'
    lora-load --check many/2.tar.gz "${MODEL[@]}" --pp 2 |
        holds '.adapter.pages == [1, 1] and .adapter.modules[0] == {module: "attn_q", layers: [1], rank: 2}'
}

@test "loads at once leave every task whole" {
    lora_pool 3 --pp 2
    for task in 1 2 3 4 5 6 6 6; do
        lora-load a "$X" --task $task >/dev/null 3>&- &
        loads+=($!)
    done
    for load in "${loads[@]}"; do
        wait "$load"
    done
    kept=$(lora-load a --list | jq -ce '[.lora.tasks[].id] | select(length == 3)')
    tasks_are "$kept"
    is_x "$(jq -r '.[0]' <<<"$kept")" a
}

loads_broken_off() {
    [[ $(grep -c "task 2 was not loaded" a.log) == "$1" ]]
}

# Usage: sabotaged SIGNAL FLAG... Loads x as task 2, with a signal or a flipped bit amid the last rank's share.
sabotaged() {
    # shellcheck disable=SC2016 # for the inner shell, whose process becomes the tool
    wired bash -c 'echo "$$ 4096 2 $1 $(($1 ? $$ : 0))" >wire; exec lora-load "${@:2}"' - "$1" a "$X" --task 2 "${@:2}"
}

@test "a client that is killed, stalls or sends a wrong bit leaves nothing reserved and nothing evicted" {
    require_fault_programs
    lora_pool 1 --tp 2
    lora-load a "$X" --task 1
    run -137 sabotaged 9
    eventually loads_broken_off 1
    run -75 sabotaged 0
    sabotaged 19 --timeout 0.5 2>messages 3>&- &
    eventually loads_broken_off 3
    kill -CONT "$(awk 'NR == 1 { print $1 }' wire)"
    code=0
    wait $! || code=$?
    [[ $code == 75 ]]
    lora-load a --list | holds '.lora.host.evictions == 0 and .lora.host.idle_pages == 2'
    is_x 1 a
    lora-load a "$Y" --task 2 | holds '.task.evicted == ["1"]'
}

@test "a rank that stalls changes nothing, and one that dies ends a load of many" {
    require_fault_programs
    lora_pool 1 --tp 2
    lora-load a "$X" --task 1
    signal STOP a 1
    refused 75 "rank 1" lora-load a "$Y" --timeout 0.2
    refused 75 "rank 1" lora-load a --task 1 --evict --timeout 0.2
    signal CONT a 1
    eventually tasks_are '["1"]'
    is_x 1 a

    # shellcheck disable=SC2016 # for the inner shell, whose process becomes the tool
    refused 75 "2 of 2 adapters were not loaded" wired bash -c 'echo "$$ 4096 1 9 $1" >wire; exec lora-load "${@:2}"' \
        - "$(jq '.pool.pids[1]' a.pool)" a "$X" "$Y"
    eventually all_ranks_gone a
}

@test "pools that cannot take adapters say why" {
    serve a "${SMALL[@]}"
    refused 1 --lora-size lora-load a "$X" --task 1
    refused 1 "neither a running pool nor a file" lora-load b "$X" --task 1
    refused 1 "not the one" lora-load --list < <(jq '.pool.instance |= "0" * 32' a.pool)
    refused 1 "available" kv-serve --name b "${MODEL[@]}" --tp 2 --device cpu --tokens 32 --lora-size 9999999999module-layers
    serve b "${MODEL[@]}" --tokens 32 --lora-size 24module-layers --lora-modules attn_q,attn_v
    refused 1 o_proj lora-load b "$X" --task 1
    lora-load b "$X" --task 1 --skip '*o_proj*' | holds '.adapter.skipped | length == 4'
}

@test "adapters that PEFT wrote are loaded, or refused by name" {
    [[ -d ${KV_TEST_DATA:-}/adapters ]] || skip "KV_TEST_DATA has no adapters"
    folder=$KV_TEST_DATA/adapters/llama-dora
    kv-serve --name a --model "$folder" --device "$DEVICE" --dtype f32 --tp 2 --tokens 32 --lora-size 1MB --daemon |
        tee a.pool | lora-load "$folder/adapter" | lora-load --task adapter -o out.safetensors
    name=$(header "$folder/expected.safetensors" | jq -er 'first(keys[] | select(endswith(".magnitude")))')
    same_tensors "$folder/expected.safetensors" out.safetensors "$name"
    lora-load a out.safetensors | lora-load --task out -o again.safetensors
    same_tensors out.safetensors again.safetensors "$name" "${name/magnitude/B}"
    folder=$KV_TEST_DATA/adapters/llama-modules-to-save
    refused 1 "$(<"$folder/refusal.txt")" lora-load a "$folder/adapter" --task 2
}
