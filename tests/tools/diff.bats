load helpers
load archive
load hybrid

NAMES=(layers.{0,1}.{key,value})

# Usage: put FILE TENSOR INDEX BYTES. Overwrites one value of four bytes, given as escapes.
put() {
    local first
    first=$(header "$1" | jq --arg name "$2" '.[$name].data_offsets[0]')
    printf '%b' "$4" | dd of="$1" bs=1 seek=$((8 + $(header_length "$1") + first + 4 * $3)) conv=notrunc status=none
}

# Usage: differ JQ-EXPRESSION OPERAND...
differ() {
    run --separate-stderr kv-inspect --diff "${@:2}"
    [[ $status == 1 && -z $stderr ]] && holds ".diff | (.equal | not) and $1" <<<"$output"
}

ONE='\0\0\x80\x3f' TWO='\0\0\0\x40' TEN='\0\0\x20\x41' NAN='\0\0\xc0\x7f'

@test "the first and the largest difference are named, between files and pools alike" {
    safetensors a.safetensors "${NAMES[@]/%/ F32 2 13 8}"
    for place in "layers.0.value $(((13 + 9) * 8 + 3))" "layers.0.key $(((13 + 11) * 8))" "layers.1.key $((2 * 8 + 7))"; do
        # shellcheck disable=SC2086 # two words
        put a.safetensors $place "$ONE"
    done
    cp a.safetensors b.safetensors
    put b.safetensors layers.0.value $(((13 + 9) * 8 + 3)) "$TWO"
    put b.safetensors layers.0.key $(((13 + 11) * 8)) "$NAN"
    put b.safetensors layers.1.key $((2 * 8 + 7)) "$TEN"
    serve p "${TINY[@]}" --dtype f32 --tp 2 --cp 2 --block 3
    kv-recv p -i a.safetensors --as one/a
    kv-recv p -i b.safetensors
    kv-ctl p save pool.tgz
    kv-send p b -o b.tar

    expected='.compared == 832 and .differing == 3 and .not_finite == 1 and .largest_error == 9 and .fields == [] and
        .first == {layer: 0, head: 1, token: 9, tensor: "layers.0.value", dim: 3, a: 1, b: 2} and
        .largest == {layer: 1, head: 0, token: 2, tensor: "layers.1.key", dim: 7, a: 1, b: 10}'
    differ "$expected" a.safetensors b.safetensors
    differ "$expected" p/one/a p/b
    differ "$expected" p one/a b.tar
    differ "$expected" - p b <a.safetensors
    differ "$expected" ./pool.tgz/one/a pool.tgz b
    kv-inspect --diff b.safetensors b.tar | holds '.diff | .equal and .largest_error == 0 and .first == null'
    run kv-inspect --diff a.safetensors b.tar --table
    [[ $output == *"layer 0, head 1, token 9, in layers.0.value, dim 3: 1 and 2"*"an error of 9"* ]]
    kv-inspect p | holds '.pool.transfers == []'
}

@test "dtypes are compared by value, with their scales" {
    serve narrow "${TINY[@]}" --dtype int8
    serve wide "${TINY[@]}" --dtype f32
    kv-ctl wide fill s --tokens 20
    kv-recv narrow --from wide s --lossy
    kv-recv wide --from narrow s --as back
    kv-inspect --diff narrow/s wide/back | holds '.diff | .equal and .fields == [{field: "dtype", a: "int8", b: "f32"}]'
    differ '.differing > 0 and .largest_error < 0.1 and (.largest_error - (.largest | .a - .b | fabs) | fabs) < 1e-12' wide/s narrow/s
}

@test "tokens that only one side retains are told apart from values that differ" {
    hybrid '.cache.layers |= [.[2], .[0]]'
    start a --layout hybrid.json --tokens 128
    kv-ctl a fill s --tokens 20 --encoder-tokens 3
    kv-ctl a fork s short --at 19
    kv-ctl a fork s slid
    kv-ctl a window slid --size 10
    differ '.differing == 0 and .unmatched == 64 and .fields == [{field: "tokens", a: 19, b: 20}] and
        .first == {layer: 0, head: 0, token: 19, tensor: "layers.0.key", only_in: "b"}' a/short a/s
    differ '.unmatched == 320 and .compared == 560 and (.first | .token == 0 and .only_in == "a")' a/s a/slid
}

@test "what cannot be compared is refused by its cause" {
    safetensors a.safetensors "${NAMES[@]/%/ F32 2 3 8}"
    safetensors b.safetensors "${NAMES[@]/%/ F32 2 3 4}"
    serve p "${TINY[@]}"
    serve q "${SMALL[@]}" --tokens 64 --staging 2MiB
    kv-ctl p add s
    kv-ctl q add s
    kv-ctl p save pool.tar
    refused 1 "b.safetensors: layers.0.key has the shape [2, 3, 4]" kv-inspect --diff a.safetensors b.safetensors
    refused 1 "different models" kv-inspect --diff p/s q/s
    refused 1 "no sequence 't'" kv-inspect --diff p/s p/t
    refused 1 "pool.tar has no sequence 't'" kv-inspect --diff p/s pool.tar/t
    refused 2 "name one of its sequences" kv-inspect --diff p/s pool.tar
    refused 2 p/SEQ kv-inspect --diff p a.safetensors
    refused 1 "'missing.tar' is neither" kv-inspect --diff p/s missing.tar
    refused 2 "only one" kv-inspect --diff - -
    refused 2 "two sequences" kv-inspect --diff a.safetensors
    kv-inspect p | holds '.pool.transfers == []'
}
