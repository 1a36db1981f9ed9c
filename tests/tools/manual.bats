load helpers

ROOT=$BATS_TEST_DIRNAME/../..
STRICT=(-std=c11 -Wall -Wextra -Werror -pedantic)

require_installation() {
    [[ -n ${KV_TEST_PREFIX:-} ]] || skip "KV_TEST_PREFIX names no installation"
}

compiles() {
    cc "${STRICT[@]}" -I"$ROOT/lib/include" -fsyntax-only "$@"
}

# Usage: section NAME PAGE...
section() {
    awk -v name=".Sh $1" 'FNR == 1 || $1 == ".Sh" { inside = $0 == name; next } inside' "${@:2}"
}

# Usage: pages_of HEADER. Prints those of section 3 whose SYNOPSIS includes it.
pages_of() {
    grep -lFx ".In kv/${1##*/}" "$ROOT"/man/*.3 || {
        echo "no page includes $1" >&2
        return 1
    }
}

literal_blocks() {
    awk '$1 == ".Ed" { inside = 0 } inside; $1 == ".Bd" { inside = 1 }' "$@"
}

without_comments() {
    cc -fpreprocessed -dD -E -P -x c "$@"
}

exported_functions() {
    grep -oE '\bkv_[a-z0-9_]+' "$ROOT/lib/libkv.sym" | sort
}

named_functions() {
    section NAME "$@" | awk '$1 == ".Nm" && $2 ~ /^kv_/ { print $2 }' | sort
}

# Prints "STRUCT: DECLARATION" for each field in the C on standard input, in each struct's own order.
fields() {
    without_comments - | tr -s ' \n' ' ' | { grep -oE 'struct kv_[a-z0-9_]+ \{[^}]*' || true; } |
        awk -F ' ?[{;] ?' '{ for (i = 2; i < NF; i++) print $1 ": " $i }' | sort -s -k 2,2
}

# Prints the page's SYNOPSIS as C. Naming a function before its prototype fails unless a header declares it.
synopsis_in_c() {
    section SYNOPSIS "$1" | awk '
        function declare(name, parameters) {
            gsub(/" "/, ", ", parameters)
            gsub(/"/, "", parameters)
            print "_Static_assert(sizeof(" (type ~ /^typedef/ ? name " *" : "&" name) "), \"\");"
            print type " " name "(" parameters ");"
        }
        { rest = substr($0, 5) }
        $1 == ".In" { print "#include <" rest ">" }
        $1 == ".Ft" { type = rest }
        $1 == ".Fn" { declare($2, substr(rest, length($2) + 2)) }
        $1 == ".Fo" { open = rest; listed = "" }
        $1 == ".Fa" { listed = listed (listed ? " " : "") rest }
        $1 == ".Fc" { declare(open, listed) }'
}

# Usage: build_example NAME [ARGUMENT...]
build_example() {
    local flags extra
    read -ra flags < <(PKG_CONFIG_PATH=$KV_TEST_PREFIX/lib/pkgconfig pkg-config --define-prefix --cflags --libs libkv)
    read -ra extra <<<"${KV_TEST_CFLAGS:-}"
    cc "${STRICT[@]}" "${extra[@]}" "$KV_TEST_PREFIX/share/kv-tools/examples/$1.c" "${@:2}" "${flags[@]}" -o "$1"
}

# Usage: build_engine_with STATEMENTS, which run before each sequence is published.
build_engine_with() {
    cat >meddle.c <<END
#include <kv/kv.h>
#include <string.h>
kv_status __real_kv_seq_publish(kv_pool *pool, const char *id, void *stream);
kv_status __wrap_kv_seq_publish(kv_pool *pool, const char *id, void *stream)
{
    $1
    return __real_kv_seq_publish(pool, id, stream);
}
END
    build_example engine meddle.c -Wl,--wrap=kv_seq_publish
}

no_socket_is_left() {
    [[ -d $KV_RUNTIME_DIR && -z $(find "$KV_RUNTIME_DIR" -type s) ]]
}

@test "every exported function is in the NAME and the SYNOPSIS of one page" {
    diff <(exported_functions) <(named_functions "$ROOT"/man/*.3)
    for page in "$ROOT"/man/*.3; do
        diff <(named_functions "$page") <(synopsis_in_c "$page" | sed -n 's/.*(&\([a-z0-9_]*\)).*/\1/p' | sort)
    done
}

@test "every SYNOPSIS agrees with the headers that it includes" {
    grep -lE '^\.Ft ' "$ROOT"/man/*.[37] >pages
    while read -r page; do
        synopsis_in_c "$page" >"${page##*/}.c"
    done <pages
    compiles ./*.c
}

@test "a header's pages show each of its structs, field for field" {
    for header in "$ROOT"/lib/include/kv/*.h; do
        pages_of "$header" >>pages
    done
    cat "$ROOT"/lib/include/kv/*.h | fields >declared
    [[ -s declared ]]
    sort -u pages | while read -r page; do literal_blocks "$page"; done | fields | diff declared -
}

@test "a header's pages name each of its constants" {
    for header in "$ROOT"/lib/include/kv/*.h; do
        pages_of "$header" | xargs -d '\n' cat >text
        for constant in $(without_comments "$header" | grep -oE '\bKV_[A-Z0-9_]+' | grep -v '_H$' | sort -u); do
            grep -qw "$constant" text || echo "$constant of ${header##*/}"
        done
    done >missing
    diff /dev/null missing
}

@test "the manual refers only to pages, functions and constants that exist" {
    cat "$ROOT"/man/*.[1-9] >text
    grep -oE '\bXr (kv|libkv|lora)[^ ]* [1-9]' text | awk '{ print $2 "." $3 }' | sort -u >wanted
    { ls "$ROOT/man" && exported_functions | sed 's/$/.3/'; } | sort | comm -23 wanted - | diff /dev/null -

    grep -oE '\b(Fn|Vt|Dv) (kv|KV)_\w+' text | cut -d ' ' -f 2 | sort -u >wanted
    cat "$ROOT"/lib/include/kv/*.h | without_comments - | grep -oE '\w+' | sort -u | comm -23 wanted - | diff /dev/null -
}

@test "the C in the pages' EXAMPLES compiles" {
    for page in "$ROOT"/man/*.3; do
        section EXAMPLES "$page" | literal_blocks >"${page##*/}.c"
    done
    grep -q kv_ ./*.c
    compiles -include kv/kv.h ./*.c
}

@test "installing gives every page, and a link for each function; uninstalling takes all away" {
    require_installation
    build=${KV_TEST_PREFIX%/staged/*}
    [[ -f $build/Makefile ]] || skip "the installation is not one that a build folder has staged"
    MAKEFLAGS='' make -C "$build" install DESTDIR="$PWD/root" mandir=/man >/dev/null
    for page in "$ROOT"/man/*.[1-9]; do
        cmp "$page" "root/man/man${page##*.}/${page##*/}"
    done
    for name in $(exported_functions); do
        grep -qE "^\.Nm $name( ,)?\$" "root/man/man3/$name.3"
    done
    MAKEFLAGS='' make -C "$build" uninstall DESTDIR="$PWD/root" mandir=/man >/dev/null
    find root/man ! -type d | diff /dev/null -
}

@test "every example is installed, and builds with pkg-config" {
    require_installation
    for example in "$ROOT"/share/examples/*.c; do
        build_example "$(basename "$example" .c)"
    done
}

@test "the example engine has the same tokens with and without a handoff" {
    require_installation
    build_example engine
    ./engine >tokens
    [[ $(grep -cE '^req-[0-5]:( [0-9]+){12}$' tokens) == 6 ]]
    (($(cut -d ' ' -f 2- tokens | tr ' ' '\n' | sort -u | wc -l) > 20))
    no_socket_is_left
}

@test "the example engine notices when one head's values are wrong in one block" {
    require_installation
    build_engine_with '
        uint32_t page;
        kv_plane_info plane = {.size = sizeof plane};
        kv_seq_get_pages(pool, id, 1, &page, 1, &(kv_pages_info){.size = sizeof(kv_pages_info)});
        kv_pool_get_plane(pool, 1, KV_VALUE, &plane);
        memset((char *)plane.base + page * plane.page_stride, 0, plane.head_stride);'
    refused 1 "has other tokens without the handoff" ./engine
}

@test "the example engine reports a failed handoff, and cleans up" {
    require_installation
    build_engine_with 'if (strcmp(id, "req-3") == 0) return KV_OK;'
    refused 1 "the handoff of req-3 has failed: " ./engine
    no_socket_is_left
}
