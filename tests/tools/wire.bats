# What a network and its other users can do to a pool: damage, restarts, wrong keys, garbage and stalls.
# shellcheck disable=SC2154 # disarm sets `sends`
load helpers
load tripwire

GREETING_SECONDS=10
MOST_HANDSHAKES=256

# Usage: nuisance NAME ADDRESS STAGE MANNER COUNT SECONDS, in the background. Its output goes to NAME.log.
nuisance() {
    "$KV_TEST_FAULTS/nuisance" "${@:2}" >"$1.log" 2>&1 3>&- &
}

# The time limit takes long to come, so its callers wait while the other tests run.
setup_file() {
    [[ ${KV_TEST_FAULTS:-} ]] || return 0
    export KV_RUNTIME_DIR=$BATS_FILE_TMPDIR/run
    cd "$BATS_FILE_TMPDIR" || return
    kv-serve --name patient --device cpu "${SMALL[@]}" --tokens 32 "${LISTEN[@]}" --daemon >patient.pool
    local tcp unix=$KV_RUNTIME_DIR/patient.sock call number=0
    tcp=$(address_of patient)
    for call in "$tcp connected silent" "$tcp connected drip-tls" "$tcp secured drip" "$unix connected silent" \
        "$unix connected drip"; do
        number=$((number + 1))
        (
            began=$SECONDS
            read -ra words <<<"$call"
            "$KV_TEST_FAULTS/nuisance" "${words[@]}" 4 $((3 * GREETING_SECONDS)) && status=0 || status=$?
            echo "$status $((SECONDS - began)) $call" >"$number.waited"
        ) >/dev/null 2>&1 3>&- &
    done
}

teardown_file() {
    [[ -z ${KV_TEST_FAULTS:-} ]] || KV_RUNTIME_DIR=$BATS_FILE_TMPDIR/run kv-ctl patient stop
}

# Usage: still_works [FLAG...] for kv-recv
still_works() {
    kv-recv b --from a s --as proof --verify "$@" | holds ".seq.digest == \"$(digest a s)\""
    kv-ctl b rm proof
}

open_files() {
    find "/proc/$(jq '.pool.pids[0]' "$1.pool")/fd" -mindepth 1 | wc -l
}

open_files_are_at_most() {
    (($(open_files "$1") <= $2))
}

# Usage: flip_in_data TRANSPORT TEXT. Only data leaves in pieces as large as these.
flip_in_data() {
    local rank
    require_fault_programs
    wired two_pools "${LISTEN[@]}"
    for rank in 0 3; do
        kv-send a s --move >ticket
        arm "$(jq ".pool.pids[$rank]" a.pool)" 12000 1 0
        refused 1 "$2" kv-recv b --transport "$1" <ticket
        disarm
        eventually pages_used_is b 0
        refused 1 "no sequence" kv-inspect b s

        before=$(digest a s)
        eventually eval "kv-recv b --transport $1 <ticket"
        [[ $(digest b s) == "$before" ]]
        eventually pages_used_is a 0
        kv-recv a --from b s --move
    done
}

@test "a flipped byte in tls data fails the transfer, and the ticket is still good" {
    flip_in_data tls damaged
}

@test "a flipped byte in tcp data fails the transfer, and the ticket is still good" {
    KV_TRIPWIRE_FORBIDS_VMSPLICE=yes flip_in_data tcp checksum
}

@test "a flipped byte in ucx data fails the transfer, and the ticket is still good" {
    require_ucx
    flip_in_data ucx checksum
}

@test "after a restart on the same port, old tickets fail and new ones work" {
    transports=(shm tcp tls)
    [[ ${KV_TEST_UCX:-yes} != yes ]] || transports+=(ucx)
    two_pools "${LISTEN[@]}"
    address=$(address_of a)
    for ending in "signal KILL a" "kv-ctl a stop"; do
        for transport in "${transports[@]}"; do
            still_works --transport "$transport"
        done
        kv-send a s >old
        $ending
        eventually all_ranks_gone a
        refused 75 "pool a" kv-recv b --transport tls <old

        serve a "${SMALL[@]}" --tp 2 --tokens 512 --listen "$address"
        kv-ctl a fill s --tokens 200 --seed ${#ending}
        for transport in "${transports[@]}"; do
            refused 1 restarted kv-recv b --transport "$transport" <old
        done
        pages_used_is b 0
    done
    for transport in "${transports[@]}"; do
        still_works --transport "$transport"
    done
}

@test "a receiver with the wrong key gets nothing, by any transport that leaves the host" {
    (umask 077 && seq 20 >wrong)
    two_pools "${LISTEN[@]}"
    serve c "${SMALL[@]}" --tokens 512 "${LISTEN[@]}" --key wrong
    kv-send a s --move | jq '.ticket.machine = "another"' >ticket
    for transport in auto tls; do
        refused 1 "same key" kv-recv c --transport $transport <ticket
    done
    refused 1 "same key" kv-ctl "$(address_of a)" stop --key wrong
    pages_used_is c 0
    kv-recv b <ticket | holds .transfer.source_removed
}

@test "a receiver whose key is missing or open to all says so, and works once that is mended" {
    serve a "${SMALL[@]}" "${LISTEN[@]}"
    kv-ctl a fill s --tokens 9
    kv-send a s >ticket
    mv run/key kept
    serve b "${SMALL[@]}"
    refused 1 "run/key: it does not exist" kv-recv b --transport tls <ticket
    [[ ! -e run/key ]]
    install -m 644 kept run/key
    refused 1 "chmod 600" kv-recv b --transport tls <ticket
    chmod 600 run/key
    kv-recv b --transport tls <ticket
}

@test "a pool does not start on a key that is missing, open to all, short or no file" {
    (umask 077 && seq 20 | tee readable >writable && echo short >short && mkfifo pipe)
    chmod 604 readable
    chmod 602 writable
    for case in "1 missing exist" "1 readable chmod" "1 writable chmod" "2 short fewer" "2 pipe file"; do
        read -r wanted key text <<<"$case"
        refused "$wanted" "$text" serve a "${SMALL[@]}" --tp 2 "${LISTEN[@]}" --key "$key"
        refused "$wanted" "/$key: " serve a "${SMALL[@]}" --key "$key"
    done
    [[ ! -e run/a.sock && ! -e run/key ]]
}

@test "TLS is 1.3 with an ephemeral key exchange, and needs the key" {
    command -v openssl >/dev/null || skip "the openssl program is not installed"
    serve a "${SMALL[@]}" "${LISTEN[@]}"
    key=$(tr -d '\n' <run/key | sha256sum | cut -d ' ' -f 1)
    call() {
        timeout 30 openssl s_client -brief -connect "$(address_of a)" "$@" </dev/null 2>&1
    }
    call -psk_identity kv-tools -psk "$key" -allow_no_dhe_kex >session
    grep -q 'TLSv1\.3' session
    grep -q TLS_AES_128_GCM_SHA256 session
    grep -qE 'Temp Key|Negotiated TLS1.3 group' session
    run ! call -psk_identity kv-tools -psk "$key" -tls1_2
    run ! call -psk_identity other -psk "$key"
    run ! call
}

@test "a guessed ticket gets nothing, and spoils nothing" {
    two_pools "${LISTEN[@]}"
    kv-send a s s s >tickets
    jq -s 'map(.ticket.id)' tickets | holds 'all(test("^[0-9a-f]{32}$")) and ([.[] | .[:16], .[16:]] | unique | length) == 6'
    head -n 1 tickets >ticket
    for guess in '"0" * 32' '(if .[:1] == "0" then "1" else "0" end) + .[1:]' '.[:31] + (if .[31:] == "0" then "1" else "0" end)'; do
        jq ".ticket.id |= ($guess)" ticket >guessed
        refused 1 ticket kv-recv b --transport shm <guessed
        refused 1 ticket kv-recv b --transport tls <guessed
    done
    pages_used_is b 0
    kv-recv b <ticket
}

@test "garbage and oversized messages are dropped at once, at any stage, on both sockets" {
    require_fault_programs
    two_pools "${LISTEN[@]}"
    still_works --transport tls
    files=$(open_files a)
    tcp=$(address_of a)
    callers=()
    for manner in garbage oversized; do
        for call in "$tcp connected" "$tcp secured" "$tcp greeted" "run/a.sock connected" "run/a.sock greeted"; do
            read -r address stage <<<"$call"
            nuisance "$manner-${#callers[@]}" "$address" "$stage" $manner 20 $((GREETING_SECONDS - 1))
            callers+=($!)
        done
    done
    still_works --transport tls
    for caller in "${callers[@]}"; do
        wait "$caller" || { grep -c dropped ./*.log && false; }
    done
    for address in "$tcp" run/a.sock; do
        "$KV_TEST_FAULTS/nuisance" "$address" secured long-greeting 1 $((GREETING_SECONDS - 1)) >answer
        run ! grep accepted answer
    done
    still_works
    eventually open_files_are_at_most a $((files + 16))
}

@test "stalled callers on both sockets hold up neither kv-inspect, nor a transfer, nor the pool's end" {
    require_fault_programs
    two_pools "${LISTEN[@]}"
    tcp=$(address_of a)
    callers=()
    for call in "$tcp connected silent" "$tcp connected drip-tls" "$tcp secured silent" "$tcp greeted drip" \
        "run/a.sock connected silent" "run/a.sock greeted drip"; do
        read -r address stage manner <<<"$call"
        nuisance ${#callers[@]} "$address" "$stage" "$manner" 50 60
        callers+=($!)
    done
    for number in "${!callers[@]}"; do
        eventually grep ready "$number.log"
    done
    kv-inspect "$tcp" | holds '.pool.sequences[0].id == "s"'
    still_works --transport tls
    still_works --transport shm
    (($(open_files a) > 100))

    kv-ctl a stop
    for caller in "${callers[@]}"; do
        wait "$caller"
    done
}

@test "too many handshakes push out the oldest, and a key holder still gets in" {
    require_fault_programs
    two_pools "${LISTEN[@]}"
    # They give up before the time limit could be what drops them.
    nuisance crowd "$(address_of a)" connected silent $((MOST_HANDSHAKES + 40)) $((GREETING_SECONDS - 1))
    crowd=$!
    eventually grep -x "dropped 39" crowd.log
    still_works --transport tls
    run ! grep -x "dropped $((MOST_HANDSHAKES + 39))" crowd.log
    kv-ctl a stop
    wait $crowd || true
}

@test "a peer of another protocol version is told both versions, and dropped" {
    require_fault_programs
    two_pools "${LISTEN[@]}"
    for address in "$(address_of a)" run/a.sock; do
        "$KV_TEST_FAULTS/nuisance" "$address" secured newer 1 $((GREETING_SECONDS - 1)) >answer
        [[ $(<answer) =~ version\ ([0-9]+)[^0-9]+([0-9]+) ]]
        [[ ${BASH_REMATCH[1]} != "${BASH_REMATCH[2]}" ]]
    done
    still_works
}

@test "sends follow the bytes, however small the pages" {
    skip_if_brief
    require_fault_programs
    require_ucx
    for block in 256 1; do
        wired serve a "${SMALL[@]}" --block $block --order lkbnh --tokens 2048 "${LISTEN[@]}"
        serve b "${SMALL[@]}" --block $block --order lkbnh --tokens 2048 "${LISTEN[@]}"
        kv-ctl a fill s --tokens 1024
        for transport in shm tcp tls ucx; do
            arm "$(jq '.pool.pids[0]' a.pool)" 0 0 0
            kv-recv b --from a s --transport $transport
            disarm
            echo "$transport ${#sends[@]}" >>"block-$block"
            kv-ctl b rm s
        done
        kv-ctl a stop
        kv-ctl b stop
    done
    # Pages of 1 token against pages of 256.
    join block-256 block-1 | tee /dev/stderr | awk '$2 == 0 || $3 > 1.5 * $2 + 30 { exit 1 }'
}

@test "a caller that has not greeted in time is dropped, even if it keeps sending" {
    require_fault_programs
    cd "$BATS_FILE_TMPDIR"
    for number in 1 2 3 4 5; do
        timeout $((4 * GREETING_SECONDS)) bash -c "until [[ -s $number.waited ]]; do sleep 0.1; done"
        read -r status seconds call <"$number.waited"
        echo "$call: status $status after $seconds s"
        ((status == 0 && seconds >= GREETING_SECONDS - 1))
    done
}
