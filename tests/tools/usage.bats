load helpers

TOOLS=(kv-serve kv-send kv-recv kv-inspect kv-ctl kv-bench lora-load)

@test "every tool has help, a version, and a manual that covers its flags" {
    man=$BATS_TEST_DIRNAME/../../man
    for tool in "${TOOLS[@]}"; do
        [[ $("$tool" --version) == "$tool (kv-tools) "[0-9]* ]]
        refused 2 --nonsense "$tool" --nonsense
        for flag in $("$tool" --help | grep -oE '^  (-., )?--[a-z-]+' | grep -oE -e '--.*'); do
            grep -qE -e "Fl ${flag#-}( |\$)" "$man/$tool.1" "$man/kv-layout.7" "$man/kv-tools.7"
        done
    done
}

@test "bad flags are refused by name" {
    refused 2 --head-dim kv-inspect --layers 4 --kv-heads 4
    refused 2 "--tp is '-1'" kv-inspect "${SMALL[@]}" --tp -1
    refused 2 "--tp needs a value" kv-inspect "${SMALL[@]}" --tp
    refused 2 "4 KV heads cannot be split over 3" kv-inspect "${SMALL[@]}" --tp 3
    refused 2 "lists 2 values" kv-inspect "${SMALL[@]}" --window 1,2
    refused 2 "4 layers" kv-inspect "${SMALL[@]}" --pp 5
    refused 2 --attention-dp kv-inspect "${SMALL[@]}" --tp 2 --dp-size 2
    refused 2 "--size is '5 lots'" kv-inspect "${SMALL[@]}" --size "5 lots"
    refused 2 limits kv-inspect "${SMALL[@]}" --size 8000P
    refused 2 "--lease is 'nan'" kv-send a s --lease nan
    refused 2 "--mod is not a flag" kv-inspect --mod llama-3.1-8b
    refused 2 "needs --tokens" kv-ctl a fill s
    refused 2 "none of the verbs" kv-ctl a juggle
    refused 2 "one sequence" kv-recv a --from b s t --as u
    refused 2 "needs --model" kv-serve --name a "${SMALL[@]}" --lora-size 1GiB
    refused 2 "need --lora-size" kv-serve --name a --model llama-3.1-8b --lora-max-rank 8
    refused 2 "--lora-size is '100%'" kv-serve --name a --lora-size 100%
    refused 2 "--lora-device-size is '1.5module-layers'" kv-serve --name a --lora-device-size 1.5module-layers
    refused 2 attn_x kv-serve --name a --model llama-3.1-8b --lora-size 1GiB --lora-modules attn_q,attn_x
    refused 2 "give an adapter" lora-load - --task 1
    refused 2 "only one of" lora-load a --task 1 --pin --evict
    refused 2 "--task is given twice" lora-load a --task 1 --task 2 --evict
    refused 2 "need --task" lora-load a -o out.safetensors
    refused 2 "go with --check" lora-load a x --tp 2
    refused 2 "and --model" lora-load --check x --tp 2
    refused 2 "give --task" lora-load ./x <(true)
    refused 2 "names one adapter" lora-load ./x ./y --task 1
    refused 2 "needs a running pool" lora-load ./x -
}

@test "installed tools find their library, and a program builds against it" {
    [[ -n ${KV_TEST_PREFIX:-} ]] || skip "KV_TEST_PREFIX names no installation"
    env -u LD_LIBRARY_PATH kv-inspect --version
    read -ra flags < <(PKG_CONFIG_PATH=$KV_TEST_PREFIX/lib/pkgconfig pkg-config --define-prefix --cflags --libs libkv)
    read -ra extra <<<"${KV_TEST_CFLAGS:-}"
    cc -std=c11 -Wall -Wextra -Werror -pedantic "${extra[@]}" "$BATS_TEST_DIRNAME/../../share/examples/move.c" "${flags[@]}" -o move
    serve a "${SMALL[@]}" --tp 2
    serve b "${SMALL[@]}"
    kv-ctl a fill s --tokens 9
    [[ $(./move a b s) == "36864 bytes by shm" ]]
}

@test "the library exports its headers' functions and nothing else" {
    [[ -n ${KV_TEST_PREFIX:-} ]] || skip "KV_TEST_PREFIX names no installation"
    diff <(grep -hv typedef "$KV_TEST_PREFIX"/include/kv/*.h | grep -oE '^[a-z].*[ *]kv_[a-z_]+\(' | grep -oE 'kv_[a-z_]+\($' | tr -d '(' | sort) \
        <(nm -D --defined-only "$KV_TEST_PREFIX/lib/libkv.so" | awk '$2 != "A" { sub(/@.*/, "", $3); print $3 }' | sort)
}

@test "kv-bench checks its data and reports a ratio for every case" {
    require_ucx
    kv-bench transfer --layers 4 --kv-heads 4 --head-dim 64 --window 0,0,100,0 --tp 4 --tokens 300 --rounds 1 >lines
    holds '.ratio > 0 and (.case == "footprint" or (.wrong == 0 and .gb_per_s > 0))' <lines
    [[ $(wc -l <lines) == 13 ]]
    refused 2 --case kv-bench transfer --case small,large
}
