#include "prefix/transcript.h"

/* OpenSSL's newer interface allocates for every hash. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

#define IDS_AT_ONCE 64

static uint64_t common_divisor(uint64_t a, uint64_t b)
{
    while (b) {
        a %= b;
        KV_SWAP(a, b);
    }
    return a;
}

uint64_t kv_reuse_grain(const kv_layout *layout)
{
    struct kv_deal deal = kv_share_of(layout, 0).deal;
    uint64_t block = layout->tokens_per_block;
    if (deal.hands == 1 || deal.run % block == 0)
        return block;
    return kv_multiply(block / common_divisor(block, deal.run) * deal.run, deal.hands);
}

/* The label stands where a link has a hash, so no identity can pass for a link. */
static void hash_identity(const struct kv_identity *identity, struct kv_block_key *key)
{
    static const char label[sizeof *key] = "the start of a sequence";
    const uint64_t numbers[] = {identity->keys, identity->first_position};
    const char *const texts[] = {identity->model_id, identity->adapter, identity->salt};
    SHA256_CTX hash;
    SHA256_Init(&hash);
    SHA256_Update(&hash, label, sizeof label);
    SHA256_Update(&hash, numbers, sizeof numbers);
    for (size_t i = 0; i < KV_COUNT(texts); i++)
        SHA256_Update(&hash, texts[i], strlen(texts[i]) + 1);
    SHA256_Final((unsigned char *)key, &hash);
}

/* Ids count as 64 bits, whichever width they came in. */
static void hash_ids(SHA256_CTX *hash, const struct kv_ids *ids, uint64_t first, uint64_t end)
{
    int64_t wide[IDS_AT_ONCE];
    for (; first < end; first += IDS_AT_ONCE) {
        size_t count = kv_min(IDS_AT_ONCE, end - first);
        for (size_t i = 0; i < count; i++)
            wide[i] = kv_ids_at(ids, first + i);
        SHA256_Update(hash, wide, count * sizeof *wide);
    }
}

/* From the grain that has `first_token` on. */
static void forge_links(struct kv_transcript *transcript, uint64_t first_token)
{
    const struct kv_ids *ids = &transcript->ids;
    uint64_t grain = transcript->grain;
    uint32_t key = kv_ids_within(*ids, first_token / grain * grain).key_count;
    for (uint64_t link = first_token / grain; link < ids->count / grain; link++) {
        SHA256_CTX hash;
        SHA256_Init(&hash);
        SHA256_Update(&hash, &transcript->chain[link], sizeof *transcript->chain);
        hash_ids(&hash, ids, link * grain, (link + 1) * grain);
        for (; key < ids->key_count && ids->keys[key].token < (link + 1) * grain; key++)
            SHA256_Update(&hash, &ids->keys[key], sizeof *ids->keys);
        SHA256_Final((unsigned char *)&transcript->chain[link + 1], &hash);
    }
}

static size_t links_of(uint64_t tokens, uint32_t grain)
{
    return grain ? tokens / grain + 1 : 0;
}

/* The keys and the ids follow the chain. */
static struct kv_transcript *allocate(uint32_t width, uint32_t grain, uint32_t capacity,
                                      uint32_t key_capacity)
{
    size_t links = links_of(capacity, grain);
    struct kv_transcript *made = malloc(sizeof *made + links * sizeof *made->chain +
                                        key_capacity * sizeof(kv_extra_key) + (size_t)capacity * width);
    if (!made)
        return NULL;
    const kv_extra_key *keys = (const void *)(made->chain + links);
    *made = (struct kv_transcript){
        1, grain, capacity, key_capacity, {width, .values = keys + key_capacity, keys}};
    return made;
}

static void append(struct kv_transcript *transcript, const struct kv_ids *more)
{
    struct kv_ids *ids = &transcript->ids;
    void *end = (void *)((uintptr_t)ids->values + (size_t)ids->count * ids->width);
    if (more->width == ids->width)
        memcpy(end, more->values, (size_t)more->count * more->width);
    for (uint32_t i = 0; more->width != ids->width && i < more->count; i++)
        ((int64_t *)end)[i] = kv_ids_at(more, i);
    if (more->key_count)
        memcpy((void *)(uintptr_t)(ids->keys + ids->key_count), more->keys,
               more->key_count * sizeof *more->keys);
    ids->count += more->count;
    ids->key_count += more->key_count;
}

static bool has_room(const struct kv_transcript *transcript, const struct kv_ids *own,
                     const struct kv_ids *more)
{
    return transcript && (transcript->references == 1 || transcript->ids.count == own->count) &&
           more->width <= transcript->ids.width && more->count <= transcript->capacity - own->count &&
           more->key_count <= transcript->key_capacity - own->key_count;
}

/* One that has grown will grow again. */
static struct kv_transcript *copy_with_room(const struct kv_transcript *old, const struct kv_shape *shape,
                                            uint32_t grain, const struct kv_ids *more)
{
    const struct kv_ids *own = &shape->ids;
    struct kv_transcript *made = allocate((uint32_t)kv_max(own->width, more->width), grain,
                                          (uint32_t)kv_min(2ULL * own->count + more->count, KV_MAX_TOKENS),
                                          2 * own->key_count + more->key_count);
    if (made && own->count)
        append(made, own);
    if (made && grain && old)
        memcpy(made->chain, old->chain, links_of(own->count, grain) * sizeof *made->chain);
    else if (made && grain)
        hash_identity(&shape->identity, made->chain);
    return made;
}

kv_status kv_transcript_extend(struct kv_transcript **transcript, struct kv_shape *shape, uint32_t grain,
                               const struct kv_ids *more)
{
    uint32_t known = shape->ids.count;
    if (more->count == 0)
        return KV_OK;
    if (shape->ids.key_count + more->key_count > KV_MAX_EXTRA_KEYS)
        return kv_fail(KV_INVALID, "a sequence can have %u extra keys at most", KV_MAX_EXTRA_KEYS);
    if (has_room(*transcript, &shape->ids, more)) {
        (*transcript)->ids = shape->ids;
    } else {
        struct kv_transcript *made = copy_with_room(*transcript, shape, grain, more);
        if (!made)
            return kv_fail_memory();
        kv_transcript_release(*transcript);
        *transcript = made;
    }
    append(*transcript, more);
    if (grain)
        forge_links(*transcript, known);
    shape->ids = (*transcript)->ids;
    return KV_OK;
}

struct kv_transcript *kv_transcript_retain(struct kv_transcript *transcript)
{
    if (transcript)
        transcript->references++;
    return transcript;
}

void kv_transcript_release(struct kv_transcript *transcript)
{
    if (transcript && --transcript->references == 0)
        free(transcript);
}
