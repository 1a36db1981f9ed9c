# Transfers between two hosts, and what a cut link does to them.
load helpers
load namespaces
load tripwire

UNDER_WAY=100000 # bytes, far more than any handshake takes

teardown() {
    local file
    cd "$BATS_TEST_TMPDIR" || return
    for file in *.pool; do
        [[ ! -s $file ]] || on "${file%.pool}" kv-ctl pool stop || signal KILL "${file%.pool}" || true
    done
    remove_hosts
}

# Usage: pools LEFT-ADDRESS RIGHT-ADDRESS. The left one gets a sequence s of 4 MiB.
pools() {
    local common=(--name pool --device "$DEVICE" "${SMALL[@]}" --tokens 2048 --daemon)
    on left kv-serve "${common[@]}" --tp 2 --listen "$1:7000" >left.pool
    mkdir -m 700 right
    cp -p left/key right/key
    on right kv-serve "${common[@]}" --pp 2 --block 64 --order vllm --listen "$2:7000" >right.pool
    on left kv-ctl pool fill s --tokens 1024 --seed 1
    before=$(digest_on left)
}

digest_on() {
    on "$1" kv-inspect pool s | jq -er .seq.digest
}

is_empty() {
    on "$1" kv-inspect pool | holds '.pool | .pages_used == 0 and .sequences == [] and .transfers == []'
}

# The hosts share a kernel and a file system, which real ones would not.
offer() {
    on left kv-send pool s "$@" | jq '.ticket.machine = "left"' >ticket
}

has_received() {
    on right cat /proc/net/dev | awk -v bytes="$1" '$1 == "right:" && $2 > bytes { found = 1 } END { exit !found }'
}

# Usage: crosses TRANSPORT [FLAG...] for kv-recv
crosses() {
    offer
    on right kv-recv pool --verify "${@:2}" <ticket | holds ".transfer.transport == \"$1\" and .seq.digest == \"$before\""
    on right kv-ctl pool rm s
}

slow_the_link() {
    on left tc qdisc replace dev left root tbf rate 1mbit burst 128k latency 100ms || skip "this kernel has no tbf"
}

# A queue of no packets loses all of them, and tells neither end.
cut_the_link() {
    on left tc qdisc replace dev left root pfifo limit 0
    on right tc qdisc replace dev right root pfifo limit 0
}

heal_the_link() {
    on left tc qdisc delete dev left root
    on right tc qdisc delete dev right root
}

# The link is slow enough that the transfer cannot end, and it is cut once data flows. A busy machine may use
# up the timeout before then, and gets another try with a longer one.
partition() {
    local timeout code
    for timeout in 1 4 16; do
        slow_the_link
        timeout $((timeout + 15)) bash -c "$(declare -f on); on right kv-recv pool --transport $1 --timeout $timeout" \
            <ticket 2>messages 3>&- &
        while kill -0 $! 2>/dev/null && ! has_received $UNDER_WAY; do
            sleep 0.02
        done
        cut_the_link
        code=0
        wait $! || code=$?
        ! has_received $UNDER_WAY || break
        heal_the_link
    done
    cat messages
    [[ $code == 75 ]]
    has_received $UNDER_WAY
}

survives_a_partition() {
    two_hosts
    pools 192.0.2.1 192.0.2.2
    offer --move
    partition "$1"
    eventually is_empty right
    [[ $(digest_on left) == "$before" ]]
    refused 75 "timed out" on right kv-recv pool --transport "$1" --timeout 0.3 <ticket

    # The sender holds the claim until TCP has brought it the news.
    heal_the_link
    eventually eval "on right kv-recv pool --transport $1 <ticket" ||
        eventually eval "on right kv-recv pool --transport $1 <ticket"
    [[ $(digest_on right) == "$before" ]]
    eventually is_empty left
}

@test "two hosts exchange a sequence by ucx, tcp and tls, and through a pool's address" {
    require_ucx
    two_hosts
    pools 0.0.0.0 192.0.2.2
    crosses tcp
    crosses ucx --transport ucx
    crosses tls --transport tls
    on right kv-recv pool --from 192.0.2.1:7000 s --transport ucx | holds '.transfer.lane == "tcp/right"'
    has_received $((4 * 1024 * 4096))
}

@test "two hosts exchange a sequence over IPv6" {
    two_hosts
    on left ip address add 2001:db8::1/64 dev left nodad || skip "this kernel has no IPv6"
    on right ip address add 2001:db8::2/64 dev right nodad
    on left ip -4 address flush dev left
    on right ip -4 address flush dev right
    pools '[2001:db8::1]' '[2001:db8::2]'
    crosses tls --transport tls
    offer
    on right kv-recv pool --verify <ticket | holds ".seq.digest == \"$before\""
    on right kv-inspect '[2001:db8::1]:7000' s | holds ".seq.digest == \"$before\""
}

@test "a partition in the middle of a move over tls loses nothing, and the ticket works once it heals" {
    skip_if_brief
    survives_a_partition tls
}

@test "a partition in the middle of a move over tcp loses nothing, and the ticket works once it heals" {
    skip_if_brief
    survives_a_partition tcp
}

@test "a partition in the middle of a move over ucx loses nothing, and the ticket works once it heals" {
    require_ucx
    survives_a_partition ucx
}

@test "a sender that stays cut off gets its pages back when the lease ends" {
    skip_if_brief
    two_hosts
    pools 192.0.2.1 192.0.2.2
    offer --lease 4
    slow_the_link
    on right kv-recv pool --transport tls --timeout 4 <ticket 3>&- &
    eventually has_received $UNDER_WAY
    cut_the_link
    code=0
    wait $! || code=$?
    [[ $code == 1 || $code == 75 ]] # the lease and the timeout end together
    on left kv-ctl pool rm s
    eventually is_empty left
    eventually is_empty right
}
