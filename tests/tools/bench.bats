#!/usr/bin/env bats
load helpers

@test "the steps and forks of kv-bench pool give the right tables" {
    kv-bench pool --rounds 1 | jq -s . |
        holds 'map(.case) == ["decode-step", "decode-step-long", "decode-step-churn", "decode-step-cold", "fork"] and
            all(.wrong == 0 and .p99_us >= .microseconds)'
}

@test "kv-bench attention checks its outputs in every case" {
    kv-bench attention --tokens 200 --rounds 1 | jq -s . |
        holds 'map(.case) == ["decode-bf16", "decode-f16", "decode-fp8", "decode-long", "prefill", "decode-in-transfer"] and
            all(.wrong == 0 and .ratio > 0) and .[5].transfer_gb_per_s > 0'
    refused 2 "no such cases" kv-bench attention --case decode-bf16,small
    refused 2 "its own layout" kv-bench attention --tp 2
}

@test "kv-bench lora checks the pages and the outputs in every case" {
    echo '{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 200,
        "num_attention_heads": 8, "num_key_value_heads": 2}' >config.json
    kv-bench lora --model . --tokens 90 --adapters 200 --rounds 1 | jq -s . |
        holds 'map(.case) == ["load", "load-f32", "load-evicting", "ensure", "apply", "apply-prefill", "churn"] and
            all(.wrong == 0 and .ratio > 0) and .[3].p99_us >= .[3].microseconds and
            (.[6] | .evictions > 200 and .leaked == 0 and .host_hit_rate > .device_hit_rate and .descriptor_growth == 0)'
    refused 2 "no such cases" kv-bench lora --case load,small
    refused 2 "is for GPUs" kv-bench lora --case upload
    refused 2 "one rank" kv-bench lora --tp 2
}
