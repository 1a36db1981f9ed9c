# Whatever befalls an archive, the message names it and the pools stay as they were.
load helpers
load archive

# A pool a with the sequence s, which is also in s.tar and unpacked in s/.
one_archive() {
    serve a "${TINY[@]}" "$@"
    kv-ctl a fill s --tokens 50
    kv-send a s -o s.tar
    mkdir s
    tar -xf s.tar -C s
}

# Usage: both_refuse STATUS TEXT FILE
both_refuse() {
    refused "$1" "$2" kv-recv a -i "$3" --as t
    refused "$1" "$2" kv-inspect "$3"
    kv-inspect a | holds '.pool | .pages_used == 2 and (.sequences | length) == 1 and .transfers == []'
}

repack() {
    tar -c --sort=name -C s "$@" .
}

# A sequence "long" that no pipe can hold.
long_sequence() {
    serve a "${SMALL[@]}" --tokens 4096 --staging 2MiB
    kv-ctl a fill long --tokens 2000
}

@test "the name decides the compression, and the content tells of it" {
    one_archive
    for case in tar.zst:zstd:28b52ffd tgz:gzip:1f8b0800 tar.xz:xz:fd377a58 tar.bz2:bzip2:425a6831 lz4:lz4:04224d18; do
        IFS=: read -r ending codec magic <<<"$case"
        kv-send a s -o "s.$ending" | holds ".file.compression == \"$codec\""
        [[ $(od -An -tx1 -N4 "s.$ending" | tr -d ' ') == "$magic" ]]
        mv "s.$ending" nameless
        [[ $(digest - < <(cat nameless)) == "$(digest s.tar)" ]]
        head -c -5 nameless >short
        refused 1 "cut short" kv-inspect short
    done
    kv-send a s -o s.tar.gz
    gzip -dc s.tar.gz | cmp - s.tar
    flip s.tar.gz 3000
    both_refuse 1 damaged s.tar.gz
    refused 1 .tar.zst kv-send a s -o s.zip
}

@test "an archive that tar has packed again still opens, if its order is kept" {
    one_archive
    echo "a note" | tee s/README s/._manifest.json s/seq-00000000/notes.txt
    for format in gnu posix; do
        repack --format $format >again.tar
        [[ $(digest again.tar) == "$(digest s.tar)" ]]
    done
    tar -czf again.tgz --sort=name s
    kv-inspect --diff again.tgz a/s

    tar -cf bad.tar -C s seq-00000000 manifest.json trailer.json
    both_refuse 2 "comes before manifest.json" bad.tar
    repack --exclude 'layer-0000*' >bad.tar
    both_refuse 1 "one is missing" bad.tar
    repack --exclude 'layer-0001*' >bad.tar
    both_refuse 1 "missing before ./trailer.json" bad.tar
    repack --exclude trailer.json >bad.tar
    both_refuse 1 "cut short after ./seq-00000000/" bad.tar
    cat s.tar s.tar >bad.tar
    both_refuse 1 "more follows it" bad.tar
    tar -cf bad.tar -C s README
    both_refuse 2 "has no manifest.json" bad.tar
    kv-send a s -o s.safetensors
    gzip s.safetensors
    both_refuse 2 "decompress it first" s.safetensors.gz
}

@test "what comes through the standard streams by mistake is named" {
    one_archive
    refused 2 "add -i -" kv-recv a <s.tar
    refused 2 "tickets without -i" kv-recv a -i - < <(kv-inspect a)
    refused 2 "not an archive, and not a safetensors file" kv-recv a -i - < <(yes 2>/dev/null)
    refused 1 "standard output: cannot write" bash -c 'kv-send a s --move -o - >&-'
    refused 1 "standard input: cannot read" bash -c 'kv-recv a -i - <&-'
    still_has a s

    cat <(echo a banner) s.tar >late.tar
    { read -r && kv-recv a -i - --as t; } <late.tar
    kv-inspect --diff a/s a/t
}

@test "a newer version, or a feature that this one lacks, asks for an upgrade" {
    one_archive
    sed 's/"kv": 1/"kv": 2/' s.tar >new.tar
    both_refuse 1 "kv is 2, but this version reads formats up to 1; upgrade" new.tar
    sed -i 's/"requires": \[/&"shared-blocks"/' s/manifest.json
    repack >new.tar
    both_refuse 1 shared-blocks new.tar
}

@test "a decompression bomb is refused wherever it lies, and a cache of zeros is not" {
    one_archive
    for member in manifest.json seq-00000000/layer-0001.000000.safetensors; do
        cp "s/$member" kept
        truncate -s 4G "s/$member"
        head -c 1M < <(repack 2>/dev/null) | gzip -1 >bomb.tgz
        both_refuse 1 "$member: it has 4 GiB" bomb.tgz
        mv kept "s/$member"
    done
    head -c 8M /dev/zero | gzip >zeros.gz
    { gzip <s.tar && cat zeros.gz{,,,,,,,}; } >bomb.tgz
    both_refuse 1 "decompression bomb" bomb.tgz

    serve b --layers 1 --mla --head-dim 4096 --tokens 6000 --staging 2MiB
    header='{"layers.0.latent":{"dtype":"BF16","shape":[1,6000,4096],"data_offsets":[0,49152000]}}'
    printf '\x56\0\0\0\0\0\0\0%s' "$header" >zeros.safetensors
    truncate -s +49152000 zeros.safetensors
    kv-recv b -i zeros.safetensors
    kv-send b zeros -o zeros.tar.zst --move | holds '.file.bytes < 49152'
    kv-recv b -i zeros.tar.zst
}

@test "an archive is held to the pool's model, dtype and salt" {
    one_archive --model-id base
    serve b "${TINY[@]}" --model-id tuned
    serve c "${TINY[@]}" --dtype fp8_e4m3
    serve d "${TINY[@]}" --window 8
    refused 1 "model_id is 'base'" kv-recv b -i s.tar
    refused 1 window kv-recv d -i s.tar
    refused 1 --lossy kv-recv c -i s.tar
    kv-recv c -i s.tar --lossy --salt tenant
    kv-ctl c save pool.tar
    refused 1 "'tenant' in the file" kv-recv c -i pool.tar --salt other
    refused 2 "holds a pool" kv-recv c -i pool.tar --as t
    refused 2 "holds one sequence" kv-ctl c save pool.safetensors
    refused 2 "--rank needs an exchange file" kv-send a s -o part.tar --rank 0
    kv-ctl b save - | kv-recv b -i - | holds '.file.sequences == []'
}

@test "sequences return to their attention DP groups, or to those that there are" {
    serve a "${TINY[@]}" --tp 3 --attention-dp --dp-size 3
    serve b "${TINY[@]}" --tp 2 --attention-dp --dp-size 2 --dp-rank 1
    for group in 0 1 2; do
        kv-ctl a fill s$group --tokens 9 --dp-rank $group
    done
    kv-ctl a save - | kv-recv b -i -
    kv-inspect b s0 s1 s2 | jq -s . | holds 'map(.seq.dp_rank // 0) == [0, 1, 0]'
    kv-send a s0 -o - | kv-recv b -i - --as t --dp-rank 1 | holds '.seq.dp_rank == 1'
}

@test "a file appears only when it is complete, and only then does --move remove the source" {
    long_sequence
    mkdir out
    echo old >out/s.tar
    refused 1 "out/s.tar: cannot write: File too large" bash -c 'ulimit -f 5000; kv-send a long --move -o out/s.tar'
    refused 1 "too large" bash -c 'ulimit -f 100; kv-ctl a save out/pool.tar.zst'
    refused 1 missing kv-send a long --move -o missing/s.tar
    refused 1 "no sequence" kv-send a other -o out/s.tar

    kv-send a long --move -o out/s.tar.xz &
    eventually eval "ls -l /proc/$!/fd | grep -q /out/"
    kill -KILL $!
    wait $! || true
    [[ $(ls -A out) == s.tar && $(cat out/s.tar) == old ]]
    eventually still_has a long
}

# The first part is read in place, and the second is written past the caches.
@test "a flipped bit is found deep in a large part, whichever way that is read" {
    long_sequence
    kv-send a long -o long.tar
    for part in layer-0000 layer-0001; do
        cp long.tar bad.tar
        flip bad.tar $(($(offset_of bad.tar $part) + 1500000))
        refused 1 "$part.000000.safetensors: it is damaged" kv-recv a -i bad.tar --as t
    done
    kv-recv a -i long.tar --as t
    kv-inspect --diff a/long a/t
}

@test "a reader that refuses, goes or stalls costs no sequence" {
    long_sequence
    kv-ctl a fill short --tokens 1
    move_to() {
        kv-send a "$1" --move -o - --timeout "$2" | "${@:3}" >/dev/null 2>&1
        return "${PIPESTATUS[0]}"
    }
    refused 75 "its reader has gone" move_to long 60 head -c 100
    refused 75 "its reader has gone" move_to short 60 kv-recv a -i -
    refused 75 "waiting for its reader" move_to long 0.5 sleep 1
    still_has a long
    still_has a short
    move_to short 60 kv-recv a -i - --as moved
    kv-inspect a | holds '.pool.sequences | map(.id) == ["long", "moved"]'
}

@test "a pool shows nothing of a restore whose writer stalls, and lets go of it" {
    one_archive
    kv-ctl a fork s t
    kv-ctl a save pool.tar
    kv-ctl a clear
    mkfifo pipe
    exec 4<>pipe
    head -c "$(offset_of pool.tar layer-)" pool.tar >&4
    kv-recv a -i pipe 3>&- &
    eventually eval 'kv-inspect a | holds ".pool | .transfers[0].seq == \"t\" and .sequences == [] and .pages_used == 4"'
    kill -KILL $!
    wait $! || true
    eventually is_empty a

    dd if=pipe iflag=nonblock of=/dev/null bs=1M status=none || true
    head -c "$(offset_of pool.tar layer-)" pool.tar >&4
    refused 75 "waiting for input" kv-recv a -i pipe --timeout 0.5
    eventually is_empty a
}

@test "memory does not grow with the archive" {
    [[ $(ldd "$(command -v kv-bench)") != *libasan* ]] || skip "a sanitizer keeps freed memory"
    kv-bench transfer --layers 1 --mla --head-dim 4096 --tp 1 --tokens 8192 --rounds 1 --case archive-write,archive-read |
        holds '.wrong == 0 and .extra_mib < 32'
}
