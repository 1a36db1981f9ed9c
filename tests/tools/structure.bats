# What the tree promises of itself: that its interface only grows, and that its folders depend only downward.
load helpers

ROOT=$BATS_TEST_DIRNAME/../..

# Prints "FOLDER PLACE" for the folders of lib/, in the order of kv-architecture(7).
folders() {
    sed -nE 's,^\.It Pa ([a-z]+)/ Ta .*,\1,p' "$ROOT/man/kv-architecture.7" | awk '{ print $1, NR }'
}

# Of lines "USER USED WHAT", prints those in which the second folder does not come first.
upward() {
    awk 'NR == FNR { place[$1] = $2; next } !place[$1] || place[$2] > place[$1]' <(folders) -
}

@test "no symbol, function, field, constant or flag of version 1 has gone or changed" {
    [[ -n ${KV_TEST_PREFIX:-} ]] || skip "KV_TEST_PREFIX names no installation"
    "$BATS_TEST_DIRNAME/interface.sh" "$KV_TEST_PREFIX" >today
    LC_ALL=C comm -23 "$BATS_TEST_DIRNAME/v1/interface.txt" today | diff /dev/null -
}

@test "a folder of lib/ includes only headers of those before it" {
    (cd "$ROOT/lib" && grep -rE '^#include "[a-z]+/' --include '*.[ch]' .) |
        sed -E 's,^\./(([a-z]+)/[^:]*):#include "([a-z]+)/.*,\2 \3 \1,' >uses
    (($(wc -l <uses) > 500))
    upward <uses | diff /dev/null -
    [[ $(upward <<<'pool step probe') ]]
}

@test "a folder of lib/ calls only functions of those before it, also through the public headers" {
    build=${KV_TEST_PREFIX%/staged/*}
    [[ -f $build/Makefile ]] || skip "the installation is not one that a build folder has staged"
    (cd "$build" && find lib -name 'libkv_*.o' -exec nm -A --extern-only {} +) | tr '/' ' ' |
        awk '$(NF - 1) == "U" { used[$2 " " $NF] } $(NF - 1) != "U" { home[$NF] = $2 }
            END { for (use in used) { split(use, of, " "); if (of[2] in home) print of[1], home[of[2]], of[2] } }' >uses
    (($(wc -l <uses) > 500))
    upward <uses | diff /dev/null -
}

@test "the tools borrow only these of the library's private headers" {
    grep -rhoE "^#include \"($(folders | cut -d ' ' -f 1 | paste -sd '|'))/[^\"]*" "$ROOT/bin" | cut -d '"' -f 2 |
        grep -vx lora/sources.h | sort -u | diff - <(printf '%s\n' base/printable.h device/cuda/api.h transport/ucx_api.h)
}
