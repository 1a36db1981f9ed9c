# The folders and archives in which adapters come.
load helpers

K=base_model.model.model.layers.0.self_attn.k_proj
A="$K.lora_A.weight BF16 2 64"
B="$K.lora_B.weight BF16 32 2"

check() {
    lora-load --check "$1" --model config.json --lora-max-rank 4 "${@:2}"
}

# Makes a model, and in x an adapter whose hash is then in HASH.
prepare() {
    echo '{"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 128,
        "num_attention_heads": 4, "num_key_value_heads": 2}' >config.json
    mkdir x
    echo '{"peft_type": "LORA", "r": 2, "lora_alpha": 4}' >x/adapter_config.json
    safetensors x/adapter_model.safetensors "$A" "$B"
    HASH=$(check x | jq -e .adapter.hash)
}

is_x() {
    check "$@" | holds ".adapter.hash == $HASH"
}

require_packers() {
    hash zip zstd 2>/dev/null || skip "zip or zstd is not installed"
}

# Usage: flip FILE OFFSET
flip() {
    local byte
    byte=$(od -An -tu1 -j "$2" -N 1 "$1")
    printf '%b' "$(printf '\\x%02x' $((byte ^ 1)))" | dd of="$1" bs=1 seek="$2" conv=notrunc status=none
}

@test "every packing of a folder is the same adapter, from a file and from a pipe" {
    require_packers
    prepare
    tar -cf x.tar x
    tar -C x -czf dot.tgz .
    tar --format pax -c x | zstd -q >x.tar.zst
    { head -c 1000 x.tar | gzip && tail -c +1001 x.tar | gzip; } >members.gz
    zip -qr x.zip x
    zip -qj - x/* | cat >streamed.zip
    for archive in x.tar dot.tgz x.tar.zst members.gz x.zip streamed.zip; do
        is_x $archive
        is_x - < <(cat $archive)
    done
    is_x - <x.zip
    is_x x/adapter_config.json
    is_x x/adapter_model.safetensors
}

@test "the litter of macOS and a run's checkpoints are passed over, in any order" {
    require_packers
    prepare
    mkdir -p __MACOSX/résumé résumé/checkpoint-{1,2}
    cp x/* résumé
    for file in adapter_config.json adapter_model.safetensors; do
        echo litter | tee "résumé/._$file" résumé/checkpoint-{1,2}/$file >"__MACOSX/résumé/._$file"
    done
    zip -qr mac.zip __MACOSX résumé
    is_x mac.zip
    tar -czf first.tgz résumé/checkpoint-1 résumé/adapter_config.json résumé/checkpoint-2 résumé/adapter_model.safetensors
    check first.tgz | holds ".adapter.hash == $HASH and (.adapter.warnings[0] | contains(\"checkpoint-1\"))"
    tar -cf several.tar résumé/checkpoint-*
    refused 2 "several adapters" check several.tar
}

@test "shards are read through their index" {
    prepare
    first=adapter_model-00001-of-00002.safetensors second=adapter_model-00002-of-00002.safetensors
    mkdir y
    cp x/adapter_config.json y
    safetensors y/$first "$A"
    safetensors y/$second "$B"
    tail -c 128 x/adapter_model.safetensors |
        dd of=y/$second bs=1 seek=$((8 + $(header_length y/$second))) conv=notrunc status=none
    refused 1 index.json check y/$first
    echo "{\"weight_map\": {\"${A%% *}\": \"$first\", \"${B%% *}\": \"$second\"}}" >y/adapter_model.safetensors.index.json
    is_x y
    is_x y/$second
    tar -cz y | is_x -
    cp y/$first y/$second
    refused 2 "lacks $K.lora_B" check y
    rm y/$second
    refused 1 "$second is missing" check y
    sed -i "s|$second|../x/adapter_model.safetensors|" y/*.index.json
    refused 2 "not the name of a shard" check y
}

@test "an archive that is cut short or damaged is refused" {
    require_packers
    prepare
    tar -cf x.tar x/adapter_config.json x/adapter_model.safetensors
    gzip -k x.tar
    zstd -q x.tar
    zip -q0 x.zip x/*
    head -c 1800 x.tar >short
    refused 1 "cut short" check short
    for archive in x.tar.gz x.tar.zst x.zip; do
        head -c $(($(stat -c %s $archive) / 2)) $archive >short
        refused 1 "cut short" check short
        refused 1 "cut short" check - < <(cat short)
    done
    flip x.tar.gz $(($(stat -c %s x.tar.gz) - 8))
    flip x.tar.zst $(($(stat -c %s x.tar.zst) - 1))
    flip x.zip 600
    for archive in x.tar.gz x.tar.zst x.zip; do
        refused 1 damaged check $archive
    done
    zip -q -P secret locked.zip x/*
    refused 1 encrypted check locked.zip
}

@test "bombs and links are refused" {
    require_packers
    prepare
    truncate -s 1T x/adapter_model.safetensors
    tar --sparse -cf sparse.tar x
    refused 1 "more than any adapter of this model needs" check sparse.tar
    truncate -s 0 x/adapter_model.safetensors

    head -c 64M /dev/zero | zstd -q >zeros.zst
    { tar -c x | zstd -q && cat zeros.zst{,,,,,,,,,,,,,,,}; } >bomb.tar.zst
    refused 1 "decompression bomb" check bomb.tar.zst

    ln -sf ../config.json x/adapter_model.safetensors
    tar -cf link.tar x
    refused 2 "--dereference" check link.tar
}

@test "files of other kinds are refused with what to do" {
    prepare
    refused 2 "must be an archive" check - < <(cat x/adapter_model.safetensors)
    refused 2 "it is empty" check - </dev/null
    mv x/adapter_model.safetensors .
    refused 1 "no adapter_config.json beside the weights" check adapter_model.safetensors
    printf '\x80\x02}q' >x/adapter_model.bin
    refused 1 "safe_serialization=True" check x
    refused 1 "safe_serialization=True" check x/adapter_model.bin
    refused 1 "safe_serialization=True" check - < <(tar -c x)
    echo "version https://git-lfs.github.com/spec/v1" >x/adapter_model.safetensors
    refused 1 "git lfs pull" check x
    ln -sf nowhere x/adapter_model.safetensors
    refused 1 "link to nothing" check x
}

@test "the configs of other methods are refused, and those of LoRA are not" {
    [[ -d ${KV_TEST_DATA:-}/adapter-configs ]] || skip "KV_TEST_DATA has no adapter-configs"
    prepare
    for pair in adalora:adalora ia3:ia3 lora-block-diagonal:block-diagonal mlx-not-peft:MLX osf-rank-pattern:osf \
        prefix-tuning:prefix_tuning; do
        cp -f "$KV_TEST_DATA/adapter-configs/${pair%:*}.json" x/adapter_config.json
        refused 1 "${pair#*:}" check x
    done
    cp -f "$KV_TEST_DATA/adapter-configs/lora-dora.json" x/adapter_config.json
    refused 2 lora_magnitude_vector check x
    for name in fan-in-fan-out layers-to-transform modules-to-save plain regex-targets rslora; do
        jq '.r = 2' "$KV_TEST_DATA/adapter-configs/lora-$name.json" >config
        mv -f config x/adapter_config.json
        check x | holds '.adapter.rank == 2 and .adapter.warnings == []'
    done
}
