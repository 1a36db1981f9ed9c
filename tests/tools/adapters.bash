# A small base model, and adapters for it.
# shellcheck disable=SC2034,SC2154 # the tests use these variables, and bats sets the other

# Two layers of 8 heads and 2 KV heads. With --lora-optimal-rank 4, each adapter here takes one page of a rank.
MODEL=(--model "$BATS_FILE_TMPDIR/model" --lora-max-rank 8 --lora-optimal-rank 4 --lora-modules 'attn_q,attn_v,attn_dense')
PREFIX=base_model.model.model.layers

# Usage: adapter FOLDER RANK LAYER...
adapter() {
    local layer module tensors=()
    for layer in "${@:3}"; do
        for module in q:128 v:32 o:128; do
            tensors+=("$PREFIX.$layer.self_attn.${module%:*}_proj.lora_A.weight BF16 $2 128"
                "$PREFIX.$layer.self_attn.${module%:*}_proj.lora_B.weight BF16 ${module#*:} $2")
        done
    done
    mkdir -p "$1"
    safetensors "$1/adapter_model.safetensors" "${tensors[@]}"
    echo "{\"peft_type\": \"LORA\", \"r\": $2, \"lora_alpha\": $2, \"target_modules\": [\"q_proj\", \"v_proj\", \"o_proj\"]}" \
        >"$1/adapter_config.json"
}

# Call it in $BATS_FILE_TMPDIR.
base_model() {
    mkdir model
    echo '{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256,
        "num_attention_heads": 8, "num_key_value_heads": 2, "torch_dtype": "bfloat16"}' >model/config.json
}
