# Input past a limit is refused in little memory, even if it never ends; and names stay text wherever they are shown.
# shellcheck disable=SC2154 # bats sets stderr
load helpers
load adapters

MOST_KIB=$((100 << 10))

setup_file() {
    cd "$BATS_FILE_TMPDIR" && base_model
}

# Usage: frugally_refused STATUS TEXT COMMAND...
frugally_refused() {
    [[ -x /usr/bin/time && -z ${KV_TEST_CFLAGS:-} ]] || skip "this needs GNU time, and a build without sanitizers"
    refused "$1" "$2" /usr/bin/time -o peak -f %M "${@:3}"
    (($(tail -n 1 peak) < MOST_KIB))
}

# Usage: endless START REPEATED
endless() {
    printf '%b' "$1"
    yes "$2" | tr -d '\n'
}

@test "JSON that is too long, too deep or of too many values" {
    for command in 'kv-inspect -' 'kv-inspect --model /dev/stdin'; do
        # shellcheck disable=SC2086 # several words
        {
            frugally_refused 2 "limit of 64 MiB" $command < <(endless '{"a": "' xxxxxxxx)
            frugally_refused 2 "deeper than 64" $command < <(endless '{"a": ' '[')
            frugally_refused 2 "limit of 4194304 values" $command < <(endless '{"a": [' '{},')
        }
    done
}

@test "a trace or an opaque state that never ends" {
    frugally_refused 2 "limit of 4 MiB" kv-bench replay - < <(endless '{"hash_ids": [' '1,')
    frugally_refused 2 "64 MiB" kv-inspect --trtllm < <(endless '' AAAAAAAA)
}

@test "headers that are too long, or promise too much" {
    frugally_refused 2 "32 MiB" kv-inspect - < <(endless '\0\0\0\x40\0\0\0\0{' '    ')
    { printf '\0\0\0\2\0\0\0\0' && head -c $((32 << 20)) < <(endless '{"a": [' '{},'); } >crowded.safetensors
    frugally_refused 2 "limit of 4194304 values" kv-inspect crowded.safetensors
    start='{"layers.0.key": {"dtype": "F16", "shape": [1, 0, 8], "data_offsets": [0, 0]}, "__metadata__": {"kv": "1", "layers": "['
    { printf '\0\0\0\1\0\0\0\0' && head -c $(((16 << 20) - 3)) < <(endless "$start" '{},') && printf '"}}'; } >layered.safetensors
    frugally_refused 2 "limit is 1 MiB" kv-inspect layered.safetensors
    safetensors small.safetensors 'layers.0.key BF16 1 2 8'
    frugally_refused 1 "stray bytes" kv-inspect - < <(cat small.safetensors /dev/zero)
    frugally_refused 1 "half of the free memory" kv-inspect - \
        < <(endless '\x40\0\0\0\0\0\0\0{"a": {"data_offsets": [0, 4000000000000000000]}}' ' ')

    mkdir pair
    printf '\x93NUMPY\2\0\0\0\0\x7f' | tee pair/model.lora_config.npy >pair/model.lora_weights.npy
    truncate -s 3G pair/*
    frugally_refused 2 "too long" lora-load --check pair "${MODEL[@]}"
}

@test "geometries past the limits" {
    for fields in '"count": 4000000000, "kv_heads": 1, "head_dim": 1' '"kv_heads": 1025, "head_dim": 1' \
        '"kv_heads": 1, "head_dim": 8193'; do
        frugally_refused 2 "must be from" kv-inspect - <<<"{\"kv\": 1, \"cache\": {\"layers\": [{$fields}]}}"
    done
    frugally_refused 2 "4096" kv-inspect --layers 1 --kv-heads 1 --head-dim 1 --tp 8192
}

# An escape, a C1 introducer, a line separator, and a control that turns the text round.
CONTROLS=($'\e[2J' $'\xc2\x9b2J' $'\xe2\x80\xa8' $'\xe2\x80\xae')

is_plain() {
    [[ -s $1 ]] && ! LC_ALL=C grep -qP '[\x00-\x09\x0b-\x1f\x7f]|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]' "$1"
}

@test "an id with a control character is refused, and any other comes back as it went in" {
    serve a "${SMALL[@]}" --tokens 32 --log-level info
    for control in "${CONTROLS[@]}"; do
        refused 2 "control character" kv-ctl a add "x${control}y"
    done
    id='<é> "%s%n" \ 日本 🙂'
    kv-ctl a add "$id"
    kv-recv a --from a "$id" --as copy
    kv-inspect a --table | grep -F "$id"
    eventually grep -F "$id" a.log
}

@test "control characters from outside reach no table, message, metric or plot" {
    name=$(printf '%s' "${CONTROLS[@]}" '<&')
    jq -n --arg name "$name" '{kv: 1, pool: {name: $name, pages_total: 1, device: $name}}' >pool.json
    kv-inspect pool.json --table >table
    kv-inspect --prometheus pool.json >metrics
    kv-inspect "--$name" 2>message || true
    echo '{"input_length": 512, "hash_ids": [1]}' >"$name"
    kv-bench replay "$name" --plot plot
    for output in table metrics message plot; do
        is_plain $output
    done
    grep -qF '&#60;&#38;' plot
    run ! is_plain pool.json
}
