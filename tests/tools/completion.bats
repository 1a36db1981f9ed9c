load helpers

setup_file() {
    [[ -n ${KV_TEST_PREFIX:-} ]] || skip "KV_TEST_PREFIX names no installation"
}

# Usage: in_bash WORD... Prints the candidates for the last.
in_bash() {
    # shellcheck disable=SC2016 # for the inner shell
    bash -c 'source "$0/share/bash-completion/completions/$1"; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _kv_tools "$1" "${!#}"; echo "${COMPREPLY[*]}"' "$KV_TEST_PREFIX" "$@"
}

# Usage: in_zsh LINE. Types it and a tab at a real prompt, and prints the words that the line then has.
in_zsh() {
    cat >.zshrc <<END
fpath=($KV_TEST_PREFIX/share/zsh/site-functions \$fpath)
autoload -U compinit && compinit -u -D
show() { print -rl -- "\${(@Q)\${(z)BUFFER}}" >$PWD/words; exit }
zle -N show && bindkey '^X' show
zle-line-init() { print ready } && zle -N zle-line-init
END
    rm -f words
    # shellcheck disable=SC2016 # for zsh
    ZDOTDIR=$PWD TERM=vt100 zsh -fc 'zmodload zsh/zpty; zpty shell zsh -di; zpty -r -m shell _ "*ready*"
        zpty -wn shell "$1"$'"'\t\030'"'; zpty -r shell >/dev/null' zsh "$1" || true
    paste -sd '|' words
}

# shellcheck disable=SC2016 # it must not be expanded
AWKWARD='a "b" \ $(touch ran)'

pool_with_sequences() {
    serve prefill "${SMALL[@]}" --tp 2 --tokens 128
    kv-ctl prefill add req-7
    kv-ctl prefill add "$AWKWARD"
}

@test "bash completes flags, values, verbs, pools and sequences" {
    pool_with_sequences
    [[ $(in_bash kv-serve --lora-m) == "--lora-modules --lora-max-rank" ]]
    [[ $(in_bash kv-serve --model llama) == "llama-3.1-70b llama-3.1-8b" ]]
    [[ $(in_bash kv-recv --transport = t) == "tcp tls" ]]
    [[ $(in_bash kv-serve --tp '') == "" ]]
    [[ $(in_bash kv-bench '') == "transfer soak pool attention lora tier replay" ]]
    [[ $(in_bash kv-send --lease 5 '') == prefill ]]
    [[ $(in_bash kv-ctl 127.0.0.1 : 7000 f) == "fill fork forget" ]]
    [[ $(in_bash kv-ctl prefill rm r) == req-7 && $(in_bash kv-inspect prefill r) == req-7 ]]
    [[ $(in_bash kv-recv decode --from prefill r) == req-7 ]]
    [[ $(in_bash kv-send prefill a) == "$(printf %q "$AWKWARD")" && ! -e ran ]]
}

@test "zsh completes them too, and files" {
    command -v zsh || skip "zsh is not installed"
    pool_with_sequences
    touch prompt.safetensors
    [[ $(in_zsh 'kv-recv p') == 'kv-recv|prefill' ]]
    [[ $(in_zsh 'kv-recv prefill --veri') == 'kv-recv|prefill|--verify' ]]
    [[ $(in_zsh 'kv-serve --order=sg') == 'kv-serve|--order=sglang' ]]
    [[ $(in_zsh 'kv-recv prefill -i pro') == 'kv-recv|prefill|-i|prompt.safetensors' ]]
    [[ $(in_zsh 'kv-send prefill a') == "kv-send|prefill|$AWKWARD" && ! -e ran ]]
}

@test "every value that is offered for a flag of kv-serve is one that it takes" {
    for flag in dtype state-dtype order keys eviction log-level; do
        values=$(in_bash kv-serve "--$flag" '')
        [[ -n $values ]]
        for value in $values; do
            serve a --model mamba-340m --sequences 1 "--$flag" "$value"
            kv-ctl a stop
        done
    done
}
