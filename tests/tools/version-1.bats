# The files in v1/ were written by the first release, and every later one must open them. Neither they nor the
# values expected here may ever change; a new version of a format gets a folder of its own.
load helpers

V1=$BATS_TEST_DIRNAME/v1
CHAT='{id: "chat/7", tokens: 12, encoder_tokens: 3, window: 9, sinks: 2, evicted_tokens: 3, first_position: 5,
    model_id: "example/hybrid", keys: "rotated", salt: "tenant", adapter: "xxh3-128:00000000000000000000000000000000",
    token_ids: 11, extra_keys: 1, digest: "xxh64:d640a0c746b2bb02"}'

# Later releases may add fields.
is_the_chat() {
    holds "$1 | . == . + $CHAT"
}

@test "the fixtures are as they were written" {
    cd "$V1"
    sha256sum --quiet --check <<EOF
66854f1ccdad57e2883a83eedb32871f3322fd9b4bbb8c0255e49b8725ba920d  descriptor.json
473c1113dc9a86bc4690e200bca33a8411d473a854632951bdfc965152c15768  exchange.safetensors
0f4302801303b868c70c7f151952da656d33c2e5d089ae558b4bd6cf40b2d95b  pool.tar.gz
f2e9769b4acc4ba036de3bd3bd620fb09c920be02cd6a3220ab2e23d3c550c0a  sequence.tar
EOF
}

@test "a descriptor of version 1 still means the same" {
    kv-inspect "$V1/descriptor.json" | is_the_chat .seq
    kv-inspect --layout "$V1/descriptor.json" | holds ". == . * $(jq '{cache, sizes} | del(.cache.layers)' "$V1/descriptor.json") and
        (.cache.layers | map(.kind) == [\"attention\", \"recurrent\", \"none\", \"mla\"])"
}

@test "an archive and an exchange file of version 1 give a pool all that they hold" {
    serve a --layout "$V1/descriptor.json" --pp 1 --cp 1 --tokens 64 --staging 2MiB
    for file in sequence.tar exchange.safetensors; do
        kv-inspect "$V1/$file" | is_the_chat 'select(.file.verified).seq'
        kv-recv a -i "$V1/$file"
        kv-inspect a chat/7 | is_the_chat .seq
        kv-send a chat/7 -o out.safetensors --move
        same_tensors "$V1/exchange.safetensors" out.safetensors tokens extra_keys layers.0.{,cross_}{key,value}{,_scale} \
            layers.1.state.{ssm,conv} layers.3.{latent,indexer}{,_scale}
    done

    kv-recv a -i "$V1/pool.tar.gz"
    kv-inspect a chat/7 | is_the_chat .seq
    [[ $(digest a empty filled | xargs) == "xxh64:8c6e6013fc9c998d xxh64:83bd5247980d664b" ]]
}
