load helpers

TWO_LAYERS=(--layers 2 --kv-heads 2 --head-dim 8)
NAMES=(layers.0.key layers.0.value layers.1.key layers.1.value)

# Usage: cache FILE 'DTYPE SIZE...' [OTHER_TENSOR...]
cache() {
    safetensors "$1" "${NAMES[@]/%/ $2}" "${@:3}"
}

@test "a file comes back as it went in, token ids too" {
    serve a "${TWO_LAYERS[@]}" --tp 2 --cp 2 --block 4
    cache prompt.safetensors "BF16 1 2 13 8" "tokens I64 1 13" "logits F64 3"
    kv-recv a -i prompt.safetensors --verify | holds '.seq.id == "prompt" and .transfer.bytes == 13 * 128'
    kv-send a prompt -o out.safetensors
    same_tensors prompt.safetensors out.safetensors "${NAMES[@]}" tokens
    header out.safetensors | holds '.["layers.1.value"].shape == [2, 13, 8] and .tokens.dtype == "I64"'
    [[ $(digest prompt.safetensors) == "$(digest a prompt)" ]]
    kv-inspect out.safetensors | holds '.file.verified and .seq.id == "prompt"'
}

@test "the digest of a known file is the one that kv-descriptor(5) defines" {
    cache known.safetensors "BF16 2 3 8"
    [[ $(digest known.safetensors) == xxh64:f9ad03b259269b09 ]]
}

@test "standard input is read from a pipe" {
    serve a "${TWO_LAYERS[@]}"
    cache in.safetensors "BF16 2 5 8"
    refused 2 --as kv-recv a -i - < <(cat in.safetensors)
    kv-recv a -i - --as s < <(cat in.safetensors)
    [[ $(digest a s) == "$(digest - < <(cat in.safetensors))" ]]
}

@test "--rank writes that rank's part, which cannot pass for the whole" {
    serve a "${TWO_LAYERS[@]}" --tp 2 --pp 2
    cache in.safetensors "BF16 2 5 8"
    kv-recv a -i in.safetensors --as s
    kv-send a s -o part.safetensors --rank 3
    header part.safetensors | holds 'keys == ["__metadata__", "layers.1.key", "layers.1.value"]'
    cmp <(tensor part.safetensors layers.1.key) <(tensor in.safetensors layers.1.key | tail -c 80)
    kv-inspect part.safetensors | holds '.file.rank == 3'
    refused 1 "only rank 3" kv-recv a -i part.safetensors --as t
    refused 2 "4 ranks" kv-send a s -o part.safetensors --rank 4
    refused 2 "would lose" kv-send a s -o part.safetensors --rank 0 --move
}

@test "a windowed layer may hold every token, its window, or one less" {
    serve a "${TWO_LAYERS[@]}" --window 0,4 --block 3
    for case in "10 4" "4 4" "3 3"; do
        read -r given kept <<<"$case"
        safetensors in.safetensors layers.0.{key,value}" BF16 2 10 8" layers.1.{key,value}" BF16 2 $given 8"
        kv-recv a -i in.safetensors --as s
        kv-send a s -o out.safetensors --move
        header out.safetensors | holds ".[\"layers.1.key\"].shape == [2, $kept, 8]"
        cmp <(tensor in.safetensors layers.1.key | tail -c 48) <(tensor out.safetensors layers.1.key | tail -c 48)
    done
    safetensors in.safetensors layers.0.{key,value}" BF16 2 10 8" layers.1.{key,value}" BF16 2 2 8"
    refused 2 "layers.1.key has 2 tokens" kv-recv a -i in.safetensors
}

@test "fp8 scales may be absent, or given for the layer, each head or each row" {
    serve a "${TWO_LAYERS[@]}" --dtype fp8_e4m3 --tp 2
    cache plain.safetensors "F8_E4M3 2 3 8"
    kv-recv a -i plain.safetensors
    kv-send a plain -o out.safetensors
    header out.safetensors | holds 'length == 5'

    cache in.safetensors "F8_E4M3 2 3 8" "layers.0.key_scale F32" "layers.0.value_scale F32 2" "layers.1.key_scale F32 2 3 1"
    kv-recv a -i in.safetensors
    kv-send a in -o out.safetensors
    same_tensors in.safetensors out.safetensors "${NAMES[@]}" layers.1.key_scale
    one=$(tensor in.safetensors layers.0.key_scale)
    two=$(tensor in.safetensors layers.0.value_scale)
    [[ $(tensor out.safetensors layers.0.key_scale) == "$one$one$one$one$one$one" ]]
    [[ $(tensor out.safetensors layers.0.value_scale) == "${two:0:4}${two:0:4}${two:0:4}${two:4}${two:4}${two:4}" ]]
    [[ $(tensor out.safetensors layers.1.value_scale | od -An -vtf4 | xargs) == "1 1 1 1 1 1" ]]
}

@test "MLA files carry the latent and the indexer" {
    serve a --layers 1 --mla --head-dim 24 --indexer-dim 16 --indexer-quant-block 8 --tp 2
    safetensors in.safetensors "layers.0.latent BF16 1 5 24" "layers.0.indexer F8_E4M3 1 5 16" "layers.0.indexer_scale F32 1 5 2"
    kv-recv a -i in.safetensors
    kv-send a in -o out.safetensors
    same_tensors in.safetensors out.safetensors layers.0.{latent,indexer,indexer_scale}
    [[ $(digest in.safetensors) == "$(digest a in)" ]]
}

@test "a file remembers its salt and its model" {
    serve a "${TWO_LAYERS[@]}" --model-id base --keys rotated
    serve b "${TWO_LAYERS[@]}" --model-id tuned
    cache in.safetensors "BF16 2 5 8"
    kv-recv a -i in.safetensors --salt tenant
    kv-send a in -o out.safetensors
    kv-inspect out.safetensors | holds '.seq | .salt == "tenant" and .model_id == "base" and .keys == "rotated"'
    refused 1 "'tenant' in the file" kv-recv a -i out.safetensors --as t --salt other
    refused 1 model_id kv-recv b -i out.safetensors
}

@test "a bad file is refused by its cause, and changes nothing" {
    serve a "${TWO_LAYERS[@]}" --tp 2
    bad() {
        refused "$1" "$2" kv-recv a -i bad.safetensors
        pages_used_is a 0
    }
    bad 1 "No such file"
    : >bad.safetensors && bad 2 empty
    printf 'PK\3\4 and so on' >bad.safetensors && bad 2 torch.save
    cache bad.safetensors "BF16 2 5 16" && bad 1 "[2, tokens, 8]"
    cache bad.safetensors "BF16 2 2 5 8" && bad 2 "batch axis"
    cache bad.safetensors "F64 2 5 8" && bad 2 F64
    cache bad.safetensors "F32 2 5 8" && bad 1 --lossy
    cache bad.safetensors "BF16 2 5 8" "layers.2.key BF16 2 5 8" && bad 1 layers.2.key
    cache bad.safetensors "BF16 2 5 8" "layers.0.key_scale F32" && bad 1 layers.0.key_scale
    cache bad.safetensors "BF16 2 5 8" "tokens I32 4" && bad 2 "has 5 tokens"
    safetensors bad.safetensors layers.0.{key,value}" BF16 2 5 8" "layers.1.key BF16 2 5 8" && bad 2 layers.1.value
    METADATA='{"kv": "2"}' cache bad.safetensors "BF16 2 5 8" && bad 1 upgrade
    METADATA='{"kv": "1", "requires": "sinks"}' cache bad.safetensors "BF16 2 5 8" && bad 1 sinks

    kv-ctl a fill s --tokens 50
    kv-send a s -o good.safetensors --move
    head -c -1 good.safetensors >bad.safetensors && bad 1 "cut short"
    { cat good.safetensors && echo; } >bad.safetensors && bad 1 "stray bytes"
    LC_ALL=C sed 's/\[1600,3200\]/[1000,2600]/' good.safetensors >bad.safetensors && bad 2 overlaps
    head -c 20 good.safetensors >bad.safetensors && bad 1 "cut short"
    { head -c -1 good.safetensors && printf '\0'; } >bad.safetensors && bad 1 digest
    refused 1 digest kv-inspect bad.safetensors
}

@test "a write that fails keeps the source and the old file" {
    serve a "${SMALL[@]}" --tp 2
    kv-ctl a fill s --tokens 100
    mkdir out
    echo old >out/s.safetensors
    refused 1 "too large" bash -c 'ulimit -f 100; kv-send a s --move -o out/s.safetensors'
    refused 1 missing kv-send a s --move -o missing/s.safetensors
    [[ $(ls -A out) == s.safetensors && $(cat out/s.safetensors) == old ]]
    kv-inspect a | holds '.pool | .transfers == [] and .sequences[0].id == "s"'
}

@test "a file that is replaced keeps its permissions and its links" {
    serve a "${SMALL[@]}"
    kv-ctl a fill s --tokens 1
    (umask 077 && echo old >private)
    ln -s private link.safetensors
    kv-send a s -o link.safetensors
    [[ -L link.safetensors && $(stat -c %a private) == 600 && $(digest private) == "$(digest a s)" ]]
    ln -s /proc/self/fd/1 pipe.safetensors
    refused 2 "not a regular file" kv-send a s -o pipe.safetensors
    [[ -L pipe.safetensors ]]
}
