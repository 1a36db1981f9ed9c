#!/usr/bin/env bash
# Prints all that programs and scripts may rely on in an installation, a fact on each line.
# Usage: interface.sh PREFIX
set -euo pipefail
prefix=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export LC_ALL=C

# Without comments, each on one line.
declarations() {
    cat "$prefix"/include/kv/*.h | cc -fpreprocessed -dD -E -P -x c - 2>/dev/null | grep -v '^#\|^extern "C"\|^}$' |
        tr -s ' \n' ' ' | sed -E 's/; ([^{}]*\{[^}]*\}[^;]*)?/;\n\1/g; s/\};/&\n/g'
}

symbols() {
    nm -D --defined-only "$prefix/lib/libkv.so" | awk '$2 != "A" { print "symbol " $3 }'
}

# A field's number is its place, so one can be added only at the end.
fields() {
    declarations | tr -d '\n' | grep -oE 'struct kv_[a-z0-9_]+ \{[^}]*' |
        awk -F ' ?[{;] ?' '{ for (i = 2; i < NF; i++) printf "%s %02d: %s\n", $1, i - 1, $i }'
}

# The names of parameters are free to change.
functions() {
    declarations | tr ';' '\n' | grep -E '\bkv_[a-z0-9_]+\(' |
        sed -E 's/^ *//; s/([ *])[a-z_0-9]+([,)])/\1\2/g; s/ ([,)])/\1/g; s/^/function /'
}

constants() {
    {
        printf '#include <kv/kv.h>\n#include <stdio.h>\nint main(void) {\n'
        cat "$prefix"/include/kv/*.h | sed -nE 's/^#define (KV_\w+) .*/\1 =/p; /^#/!p' | grep -oE '\bKV_\w+ =' | sort -u |
            sed -E 's/(\w+) =/printf("constant \1 %llu\\n", (unsigned long long)\1);/'
        echo '}'
    } | cc -I"$prefix/include" -x c - -o "$work/constants"
    "$work/constants"
}

flags() {
    local tool
    for tool in "$prefix"/bin/*; do
        "$tool" --help | sed -nE "s/^  ((-., )?--[a-z-]+) ([^ ]?).*/flag ${tool##*/} \\1 \\3/p" |
            sed -E 's/ [^ ]$/ VALUE/; s/ $//'
    done
}

{ symbols && fields && functions && constants && flags; } | sort
