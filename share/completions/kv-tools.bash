# Completion for all of kv-tools in bash. Candidates are names that users have chosen, so none is ever expanded.

_kv_tools() {
    local tool words=() word candidates candidate
    tool=$(readlink -f "$(command -v "${COMP_WORDS[0]}")") || return
    # bash parts words at colons and equals signs too.
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        if [[ ${#words[@]} -gt 0 && ($word == : || ${words[-1]} == *:) ]]; then
            words[-1]+=$word
        elif [[ $word != = ]]; then
            words+=("$word")
        fi
    done
    candidates=$("${tool%/*}/../share/kv-tools/complete" "$tool" "${words[@]}")
    (($? != 3)) || compopt -o default 2>/dev/null

    COMPREPLY=()
    while IFS=$'\t' read -r candidate _; do
        printf -v word %q "$candidate"
        [[ -z $candidate || $word != "$2"* || ($word == --* && -z $2) ]] || COMPREPLY+=("$word")
    done <<<"$candidates"
}

complete -F _kv_tools kv-serve kv-send kv-recv kv-inspect kv-ctl kv-bench lora-load
