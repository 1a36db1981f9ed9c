load helpers

@test "sizes for a token, a rank and a number of tokens" {
    kv-inspect --model llama-3.1-8b --tp 16 --layers-per-pp 24,8 --tokens 1000 | holds '.sizes
        | .ranks == 32 and .rank_bytes_per_token[0] == 24 * 512 and .rank_bytes_per_token[31] == 8 * 512
        and .bytes == 2 * 1024 * 131072 and (.rank_bytes | add) == .bytes'
    kv-inspect --model llama-3.1-8b --dtype fp8_e4m3 | holds '.cache | .bytes_per_token == 65536 and .scale_bytes_per_token == 2048'
    kv-inspect --model mistral-7b-v0.1 --tokens 32768 | holds '.sizes.sequence_bytes == 4096 * 131072'
}

@test "the tokens that fit in a given memory" {
    kv-inspect --model llama-3.1-8b --tp 4 --size 80GiB | holds '.sizes.tokens == 655360'
    kv-inspect --model llama-3.1-8b --tp 4 --size 1GB | holds '.sizes.tokens == 7616'
    kv-inspect --model llama-3.1-8b --layers-per-pp 16,8,8 --rank-size 1G | holds '.sizes.tokens == 16384'
}

@test "flags override a descriptor's fields" {
    kv-inspect "${SMALL[@]}" --layers-per-pp 3,0,1 --order sglang --tp 2 --attention-dp >layout.json
    kv-inspect --layout layout.json | cmp - layout.json
    kv-inspect --layout layout.json --pp 2 --head-dim 32 --no-attention-dp | holds '.cache | .order == "lkbnh"
        and .bytes_per_token == 2048 and (.parallel | .layers_per_pp == [2, 2] and .dp_size == 1)'
}

@test "--plan is a matrix of ranks" {
    kv-inspect "${SMALL[@]}" --tp 4 >a.json
    kv-inspect "${SMALL[@]}" --tp 2 --pp 2 >b.json
    kv-inspect --plan a.json b.json --tokens 2 | holds '.plan | .bytes == 8192 and all(.routes[]; .bytes == 1024)
        and (.routes | map([.from, .to])) == [[0, 0], [0, 2], [1, 0], [1, 2], [2, 1], [2, 3], [3, 1], [3, 3]]'
    [[ $(kv-inspect --plan a.json b.json --tokens 2 --table | tail -n 1 | xargs) == "from 3 . 1 KiB . 1 KiB" ]]
}

@test "layouts that cannot meet are shown field by field" {
    kv-inspect "${SMALL[@]}" >a.json
    kv-inspect --layers 4 --kv-heads 4,4,2,2 --head-dim 32 --tp 2 >b.json
    refused 1 "kv_heads of layer 2 and 1 more is 4 at the source and 2 at the destination; head_dim is 64 at the source and 32" \
        kv-inspect --plan a.json b.json
    kv-inspect --compare a.json b.json | holds '.differences | map([.field, .first, .second, .prevents_transfer])
        == [["kv_heads", 4, 2, true], ["head_dim", 64, 32, true], ["parallel.tp", 1, 2, false]]'
}

@test "a running pool wins over a file, and pools are listed" {
    serve a "${SMALL[@]}"
    serve b "${SMALL[@]}" --tp 2
    echo '{"kv": 1, "note": "a file"}' >a
    kv-inspect a | holds '.pool.name == "a"'
    kv-inspect ./a | holds '.note == "a file"'
    kv-inspect </dev/null | jq -s 'map(.pool.name)' | holds '. == ["a", "b"]'
    refused 1 "neither a running pool nor a file" kv-inspect c
}

@test "tables show occupancy and transfers, and keep control characters out" {
    serve a "${SMALL[@]}" --tokens 128
    kv-ctl a fill s --tokens 64
    kv-send a s >/dev/null
    kv-inspect a --table >table
    grep -q '2 of 4 used (50%)' table
    grep -qE '^transfers +s +out +offered' table
    [[ $(echo '{"kv": 1, "seq": {"id": "\u001b[2J"}}' | kv-inspect --table) == *'?[2J'* ]]
}

@test "everything that the tools print fits the schema" {
    schema=$BATS_TEST_DIRNAME/../../share/descriptor.schema.json
    serve a --layers 2 --mla --head-dim 24 --indexer-dim 16 --dtype int8 --model-id m --cp 2 --cp-interleave 1 "${LISTEN[@]}"
    {
        kv-ctl a fill s --tokens 9
        kv-send a s
        kv-inspect a
        kv-recv a --from a s --as t --verify --move
        kv-send a t -o t.safetensors
        kv-inspect t.safetensors
        kv-ctl a save a.tgz
        kv-ctl a fill u --tokens 3 >/dev/null
        kv-inspect --diff a.tgz/t a/u || true
        kv-inspect --model gpt-oss-20b --size 1G | tee other.json
        kv-inspect --plan a a
        kv-inspect --compare a other.json
        echo '{"kv": 1, "comm": {"kind": "mpi", "peers": [3, 4]}}' | kv-inspect
        echo '{"kv": 1, "comm": {"kind": "agent", "peers": [{"name": "n", "address": "AA=="}]}}' | kv-inspect
    } | split -l 1 - printed.
    files=(printed.*)
    [[ ${#files[@]} == 13 ]]
    jsonschema "${files[@]/#/--instance=}" "$schema"
    run ! jsonschema --instance <(jq '.cache.tokens_per_block = 0' other.json) "$schema"
}

busy_pool() {
    cat <<'END'
{"kv": 1, "sizes": {"rank_staging_bytes": [1024, 1024]},
 "pool": {"name": "a\"b\\c\nd", "pages_total": 8, "pages_used": 2, "state": "draining", "protocol": 2, "hosts": [0, 1],
  "counters": {"sent": 3, "sent_bytes": 9007199254740991, "received": 4, "received_bytes": 5, "failed": 6, "expired": 7, "cancelled": 8},
  "ranks": [{"staging": {"bytes": 1024, "used_bytes": 1, "peak_bytes": 2, "registrations": 3}},
            {"staging": {"bytes": 1024, "used_bytes": 4, "peak_bytes": 5, "registrations": 6}}],
  "transfers": [{"seq": "s", "direction": "out", "phase": "sending", "age_seconds": 1.5, "bytes": 100, "bytes_done": 10, "lease_seconds": 9},
                {"seq": "t", "direction": "out", "phase": "sending", "age_seconds": 0.5, "bytes": 20, "lease_seconds": 4, "last_error": "peer lost"}]}}
END
}

# Every line is a sample or a comment, no series comes twice, and each metric is announced once, before its samples.
valid_exposition() {
    awk '/^# HELP [a-z_]+ ./ { bad += helped[$3]++; next }
        /^# TYPE [a-z_]+ (gauge|counter)$/ { family = $3; bad += !helped[$3] || ($4 == "counter") != ($3 ~ /_total$/); next }
        { series = $0; sub(/ [^ ]+$/, "", series); bad += seen[series]++ || index($0, family "{") != 1 }
        !/^[a-z_]+[{]([a-z_]+="([^"\\]|\\[\\"n])*"[,}])+ [-+.e0-9]+$/ { bad++ }
        END { exit bad || !NR }' "$1"
}

has_lines() {
    local line
    for line in "${@:2}"; do
        grep -qxF -e "$line" "$1" || { echo "no $line in $(cat "$1")" && return 1; }
    done
}

@test "--prometheus covers all running pools, and says which are down" {
    serve a "${SMALL[@]}" --tp 2 --tokens 128
    serve b "${SMALL[@]}"
    kv-ctl a fill s --tokens 64
    kv-send a s >/dev/null
    kv-inspect --prometheus >metrics
    valid_exposition metrics
    has_lines metrics 'kv_pool_up{pool="a"} 1' 'kv_pool_up{pool="b"} 1' 'kv_pool_used_pages{pool="a"} 4' \
        'kv_pool_sequence_tokens{pool="a"} 64' 'kv_rank_pages{pool="a",rank="1"} 4' \
        'kv_pool_phase_transfers{pool="a",direction="out",phase="offered"} 1' 'kv_pool_open_transfers{pool="b",direction="out"} 0'

    signal STOP b
    jq '.pool.problem = "rank 1 does not answer"' a.pool | kv-inspect --prometheus - b c --timeout 0.1 >metrics
    has_lines metrics 'kv_pool_up{pool="a"} 0' 'kv_pool_up{pool="b"} 0' 'kv_pool_up{pool="c"} 0'
    refused 2 "not a pool's descriptor" kv-inspect --prometheus - <<<'{"kv": 1}'
}

@test "counters, staging and progress are exported, tabulated and in the schema" {
    busy_pool >busy
    cat busy busy | kv-inspect --prometheus - >escaped
    valid_exposition escaped
    has_lines escaped 'kv_pool_up{pool="a\"b\\c\nd"} 1'
    sed 's/pool="a[^d]*d",\?//' escaped >metrics
    has_lines metrics 'kv_pool_draining{} 1' 'kv_pool_info{protocol="2"} 1' 'kv_pool_sent_bytes_total{} 9007199254740991' \
        'kv_pool_cancelled_transfers_total{} 8' 'kv_rank_staging_peak_bytes{rank="1",host="1"} 5' \
        'kv_pool_transfer_bytes{direction="out"} 120' 'kv_pool_transfer_done_bytes{direction="out"} 10' \
        'kv_pool_troubled_transfers{direction="out"} 1' 'kv_pool_oldest_transfer_seconds{direction="out"} 1.5' \
        'kv_pool_shortest_lease_seconds{direction="out"} 4' 'kv_pool_open_transfers{direction="out"} 2'

    kv-inspect --table <busy | tr -s ' ' >table
    has_lines table 'state draining, protocol 2' ' rank 1 on host 1' 'staging ranks 0-1: 1 KiB each' ' last error: peer lost' \
        'staging 5 B of 2 KiB used, at most 5 B on one rank; 9 registrations' \
        'transfers s out sending 1.5 s 0 pages 10 B of 100 B lease 9.0 s' \
        'so far 3 sent (8 PiB), 4 received (5 B); 6 failed, 7 expired, 8 cancelled'
    jsonschema --instance busy "$BATS_TEST_DIRNAME/../../share/descriptor.schema.json"
}

@test "--watch prints rates until its reader or its pool goes" {
    serve a "${SMALL[@]}" --tokens 128
    timeout 20 kv-inspect a --watch --interval 3600 | head -n 1 | holds '.pool.name == "a" and .rates == null'

    kv-inspect a --watch --interval 0.02 >looks 2>message 3>&- &
    watcher=$!
    eventually test -s looks
    kv-ctl a fill s --tokens 64
    kv-recv a --from a s --as t
    eventually grep -q '"id": "t"' looks
    kv-ctl a stop
    wait "$watcher" || code=$?
    [[ $code == 75 && $(<message) == *"pool a has gone"* ]]
    # shellcheck disable=SC2016 # the variables are jq's
    jq -s . looks | holds '. as $looks | def change($name): [$looks[].rates // empty | .[$name + "_per_second"] * .seconds] | add | round;
        change("pages_used") == 4 and all(last.pool.counters // {} | to_entries[]; change(.key) == .value)'
}

@test "--watch redraws a terminal" {
    command -v script >/dev/null || skip "script(1) is not installed"
    serve a "${SMALL[@]}"
    script -qefc "kv-inspect a --watch --interval 0.02" /dev/null </dev/null >screen 3>&- &
    watcher=$!
    eventually grep -q 'per second' screen
    kv-ctl a stop
    wait "$watcher" || code=$?
    [[ $code == 75 && $(grep -cF $'\033[H\033[J' screen) -ge 2 ]]
}

@test "--system names the build and a reason for each transport that cannot be used" {
    CUDA_VISIBLE_DEVICES='' kv-inspect --system >report
    holds ".system | .build.version == \"$(kv-inspect --version | cut -d ' ' -f 3)\" and .kernel == \"$(uname -r)\"
        and .gpus == [] and (.cpu | .path as \$path | any(.paths[]; . == \$path))
        and all(.transports[]; .usable != has(\"reason\"))
        and (.transports | map(select(.usable).name) - [\"ucx\"]) == [\"shm\", \"tcp\", \"tls\"]
        and all(.diagnoses[]; .status != \"warning\" or has(\"remedy\"))" <report
    [[ ${KV_TEST_UCX:-yes} != yes ]] || holds '.system.build.ucx.loaded | startswith("1.")' <report
    kv-inspect --table <report | grep -qE '^transports +cuda-ipc +no: .*CUDA'
}
