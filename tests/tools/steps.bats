# A fault at every step of a transfer, a step being any send on a socket by any process that takes part.
# tests/faults/one-fault.sh runs one case and has the checks; a failure prints the arguments that replay it.
load helpers
load tripwire

POOLS=(sender sender-rank receiver receiver-rank)

one_fault() {
    xargs -r -P "$1" -L 1 "$BATS_TEST_DIRNAME/../faults/one-fault.sh"
}

# Usage: sample COUNT. Passes all lines on, or with KV_TEST_BRIEF a seeded choice of them.
sample() {
    local lines
    lines=$(cat)
    if [[ ${KV_TEST_BRIEF:-} ]]; then
        shuf -n "$1" --random-source <(sha512sum <<<"${KV_TEST_SEED:-1} $BATS_TEST_NAME $lines") <<<"$lines"
    else
        echo "$lines"
    fi
}

# Usage: cases TRANSPORT MANNER FAULTS VICTIM... A transfer without a fault shows how many steps there are.
cases() {
    local victim steps fault
    for victim in $(printf '%s\n' "${@:4}" | sample 2); do
        steps=$(one_fault 1 <<<"$1 $2 flip $victim 0") && ((steps > 0)) || return
        for fault in $3; do
            seq -f "$1 $2 $fault $victim %g" "$steps" | sample 2
        done
    done
}

# Stopped processes are mostly waited for, so their cases go first, and many share a core.
sweep() {
    require_fault_programs
    cases "$@" | sort -s -r -k 3,3 >list
    one_fault $((6 * $(nproc))) <list >seen

    # Timing adds or saves a send now and then, so a last step may not come. Most must.
    (($(wc -l <seen) == $(wc -l <list) && 4 * $(grep -c tripped seen) >= 3 * $(wc -l <list)))
}

@test "SIGKILL and SIGSTOP at every step of an offer and a move over shm" {
    sweep shm move "KILL STOP" "${POOLS[@]}" waiting-client kv-send kv-recv
}

@test "SIGKILL and SIGSTOP at every step of a move over tls" {
    sweep tls move "KILL STOP" "${POOLS[@]}" waiting-client
}

@test "SIGKILL and SIGSTOP at every step of a move over tcp" {
    sweep tcp move "KILL STOP" "${POOLS[@]}" waiting-client
}

@test "SIGKILL and SIGSTOP at every step of a move over ucx" {
    require_ucx
    sweep ucx move "KILL STOP" "${POOLS[@]}" waiting-client
}

@test "a copy keeps its source, at whichever step the receiver dies" {
    skip_if_brief
    sweep shm copy KILL receiver
}

@test "a flipped byte in any message on the Unix sockets" {
    sweep shm move flip "${POOLS[@]}" kv-send kv-recv
}

is_stopped() {
    [[ $(ps -o stat= -p "$1") == T* ]]
}

@test "data that comes after the timeout does not touch the pages' next owner" {
    skip_if_brief
    require_fault_programs
    require_ucx
    wired two_pools "${LISTEN[@]}"
    rank=$(jq '.pool.pids[1]' a.pool)
    for transport in tcp tls ucx; do
        kv-send a s >ticket
        arm "$rank" 12000 1 "$(kill -l STOP)" "$rank"
        for timeout in 1 5 25; do
            refused 75 "timed out" kv-recv b --transport $transport --timeout $timeout <ticket
            ! is_stopped "$rank" || break
        done
        disarm
        is_stopped "$rank"

        eventually kv-ctl b fill owner --tokens 512 --seed 2
        before=$(digest b owner)
        kill -CONT "$rank"
        kv-ctl a cancel s
        eventually eval 'kv-inspect a | holds ".pool.transfers == []"'
        [[ $(digest b owner) == "$before" ]]
        kv-ctl b rm owner
    done
}

@test "a receiver that reads after the lease, from pages that have a new owner, keeps nothing" {
    two_pools
    kv-recv b --from a s --as first # so that the stopped rank has the sender mapped, and need not ask it
    kv-ctl b rm first
    signal STOP b 1
    kv-send a s --lease 1.5 >ticket
    kv-recv b <ticket 2>messages 3>&- &
    kv-ctl a rm s
    eventually kv-ctl a fill owner --tokens 512 --seed 2
    signal CONT b 1
    code=0
    wait $! || code=$?
    [[ $code == 1 ]]
    grep -q expired messages
    eventually pages_used_is b 0
}
