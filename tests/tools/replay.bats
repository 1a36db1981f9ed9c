#!/usr/bin/env bats
load helpers

# Usage: request TOKENS ID...
request() {
    local IFS=,
    echo "{\"timestamp\": 0, \"input_length\": $1, \"output_length\": 9, \"hash_ids\": [${*:2}]}"
}

# Usage: small_trace A B C. Of its 4,000 tokens, 512 are in block A, which comes back twice, and 512 in B after it.
small_trace() {
    request 1100 "$1" "$2" 90
    request 600 "$3" 91
    request 1024 "$1" "$2"
    request 100 92
    request 1176 "$1" "$3" 93
}

rates() {
    kv-bench replay --policy lru --blocks 1,2,3 "$@" | jq -sc 'map([.hit_rate, .optimal_hit_rate])'
}

RIGHT='[[0.128,0.128],[0.256,0.256],[0.384,0.384]]'

@test "replay counts leading full blocks, and tells equal ids apart by what comes before" {
    small_trace 1 2 3 >trace
    [[ $(rates trace) == "$RIGHT" ]]
    kv-bench replay trace --blocks 4000000000 | holds '.hit_rate == 0.384 and .ratio == 1 and .wrong == 0'
}

@test "in a loop, LRU finds nothing and the optimum keeps a part" {
    for block in 1 2 3 1 2 3; do request 16 "$block"; done >trace
    kv-bench replay trace --trace-block 16 --tokens 32 --policy lru |
        holds '.blocks == 2 and .hit_rate == 0 and .optimal_hit_rate == 0.33333'
}

@test "traces read alike however they were saved" {
    [[ $(small_trace 1 2 3 | sed '1s/^/\xef\xbb\xbf/; s/$/\r\n \r/' | rates -) == "$RIGHT" ]]
    [[ $(small_trace 1 2 3 | head -c -1 | rates -) == "$RIGHT" ]]
    [[ $(small_trace 1 4294967297 -1 | rates -) == "$RIGHT" ]]
    [[ $(small_trace 18446744073709551615 9223372036854775807 18446744073709551614 | rates -) == "$RIGHT" ]]
    [[ $(small_trace '"a\"1"' 99999999999999999999999 '"a\"2"' | rates -) == "$RIGHT" ]]
    [[ $(small_trace 1.0 2 3 | sed '3s/1\.0/1/; s/1024/1024.0/' | rates -) == "$RIGHT" ]]
}

# Usage: refuses_line TEXT LINE
refuses_line() {
    { small_trace 1 2 3 && echo && printf '%b\n' "$2"; } >trace
    refused 2 "trace, line 7: $1" kv-bench replay trace
}

@test "a bad trace is refused with its line" {
    refuses_line "the request is cut short" '{"input_length": 512, "hash_ids": [1'
    refuses_line "this is not JSON" 'input_length,hash_ids'
    refuses_line "this is not UTF-8" '{\0"\0'
    refuses_line "each line must be one request" '[]'
    refuses_line "input_length must be" "$(request -1)"
    refuses_line "input_length must be" "$(request 1.5 1)"
    refuses_line "hash_ids must be" '{"input_length": 512}'
    refuses_line "hash_ids[1] must be" "$(request 1024 1 null)"
    refuses_line "hash_ids[0] must be" "$(request 512 1.8446744073709552e19)"
    refuses_line "hash_ids has 2 ids, but an input_length of 32 makes 1" "$(request 32 1 2)"
    refuses_line "hash_ids has 1 ids" "$(request 1024 1)"
    refused 2 "no request has a full block" kv-bench replay /dev/null
    refused 2 "Is a directory" kv-bench replay .
    refused 2 "absent: No such file" kv-bench replay absent
}

@test "replay refuses flags that make no sense" {
    small_trace 1 2 3 >trace
    refused 2 "one trace" kv-bench replay
    refused 2 "fifo" kv-bench replay trace --policy fifo
    refused 2 "at least one block" kv-bench replay trace --blocks 5,0
    refused 2 "only one of" kv-bench replay trace --blocks 5 --tokens 512
    refused 2 "needs a model" kv-bench replay trace --size 1G
    refused 2 "no room for one block" kv-bench replay trace --size 1M --model llama-3.1-8b
    refused 2 "only recurrent state" kv-bench replay trace --model mamba-340m
    refused 2 "takes only" kv-bench replay trace --sequences 4
    refused 2 "are for replay" kv-bench pool --blocks 4
    refused 1 "cannot write /dev/full" kv-bench replay trace --plot /dev/full
}

@test "a sweep gives hit rate against a model's memory, as lines, a table and a plot" {
    small_trace 1 2 3 >'a<&>.jsonl'
    kv-bench replay 'a<&>.jsonl' --model llama-3.1-8b --plot plot.svg | jq -s . |
        holds 'map(.blocks) == [1, 2, 4] and all(.bytes == .blocks * 67108864)'
    grep -qF '>a&#60;&#38;&#62;.jsonl: 5 requests' plot.svg
    grep -qF '256 MiB: 38.4%; LRU 38.4%; optimum 38.4%' plot.svg
    kv-bench replay 'a<&>.jsonl' --model llama-3.1-8b --plot - | cmp - plot.svg
    kv-bench replay 'a<&>.jsonl' --model llama-3.1-8b --size 200MiB --table | grep -E '^ +3 +200 MiB +38\.4%'

    # Each TP rank has all of a latent, but a sequence is in only one DP group.
    kv-bench replay 'a<&>.jsonl' --blocks 1 --model deepseek-v3 --tp 8 | holds '.bytes == 8 * 70272 * 512'
    kv-bench replay 'a<&>.jsonl' --blocks 1 --model deepseek-v3 --tp 8 --attention-dp | holds '.bytes == 70272 * 512'
}

@test "on Mooncake's traces, the default policy beats LRU" {
    local traces=${KV_TEST_DATA:-}/traces
    [[ -d $traces ]] || skip "KV_TEST_DATA has no traces"
    kv-bench replay "$traces/conversation.jsonl" --blocks 1000,5000,50000 | jq -s . |
        holds 'all(.ratio >= 0.98 and .wrong == 0) and
            (.[1] | .ratio >= 1.4 and (.lru_hit_rate * 1000 | round) == 121 and (.optimal_hit_rate * 1000 | round) == 346)'
    kv-bench replay "$traces/synthetic.jsonl" --blocks 1000,2000,10000 | jq -s . |
        holds 'all(.ratio >= 0.98 and .wrong == 0) and
            (.[2] | (.lru_hit_rate * 1000 | round) == 443 and (.optimal_hit_rate * 1000 | round) == 628)'
}
