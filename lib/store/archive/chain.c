#include "base/json_fields.h"
#include "cpu/kernels.h"
#include "store/archive/format.h"

#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#define ALGORITHM "xxh3-128:"
#define BLANK ALGORITHM "00000000000000000000000000000000"
#define DIGITS_AT (sizeof ALGORITHM - 1)
#define TEXT_BYTES (sizeof BLANK - 1)

static struct kv_chain spelled(const unsigned char sum[sizeof(XXH128_canonical_t)])
{
    static const char digits[] = "0123456789abcdef";
    struct kv_chain text = {BLANK};
    for (size_t i = 0; i < sizeof(XXH128_canonical_t); i++) {
        text.latest[DIGITS_AT + 2 * i] = digits[sum[i] >> 4];
        text.latest[DIGITS_AT + 2 * i + 1] = digits[sum[i] & 15];
    }
    return text;
}

json_t *kv_chain_fields(const struct kv_chain *chain)
{
    return kv_json_with_label(kv_json_with_label(json_object(), "checksum", BLANK), "previous",
                              chain->latest);
}

void kv_chain_seal(struct kv_chain *chain, char *member, size_t bytes)
{
    XXH128_canonical_t sum;
    kv_cpu_kernels()->long_checksum(member, bytes, sum.digest);
    *chain = spelled(sum.digest);
    char *place = memmem(member, bytes, BLANK, TEXT_BYTES);
    if (place)
        memcpy(place, chain->latest, TEXT_BYTES);
}

static kv_status read_and_hash(struct kv_member *member, char *bytes, struct kv_chain *found)
{
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    XXH3_128bits_reset(&state);
    kv_cpu_kernels()->add_to_checksum(&state, bytes, member->done);
    while (member->done < member->size) {
        struct kv_block step;
        KV_TRY(kv_untar_read_step(member, bytes, &step));
        kv_cpu_kernels()->add_to_checksum(&state, step.bytes, step.count);
    }
    XXH128_canonical_t sum;
    XXH128_canonicalFromHash(&sum, XXH3_128bits_digest(&state));
    *found = spelled(sum.digest);
    return KV_OK;
}

kv_status kv_chain_read(struct kv_chain *chain, const json_t *fields, struct kv_member *member, char *bytes)
{
    const char *recorded = json_string_value(json_object_get(fields, "checksum"));
    const char *previous = json_string_value(json_object_get(fields, "previous"));
    char *place = recorded && strlen(recorded) == TEXT_BYTES && strncmp(recorded, ALGORITHM, DIGITS_AT) == 0
                      ? memmem(bytes, member->done, recorded, TEXT_BYTES)
                      : NULL;
    if (!place)
        return kv_fail(KV_DAMAGED,
                       "it is damaged: its checksum is %s, and must be " ALGORITHM " and 32 digits",
                       kv_json_text(json_object_get(fields, "checksum")).text);

    memset(place + DIGITS_AT, '0', TEXT_BYTES - DIGITS_AT);
    struct kv_chain found;
    KV_TRY(read_and_hash(member, bytes, &found));
    if (strcmp(found.latest, recorded) != 0)
        return kv_fail(KV_DAMAGED, "it is damaged: its bytes have the checksum %s, but it records %s",
                       found.latest, recorded);
    if (strcmp(previous ? previous : "", chain->latest) != 0)
        return kv_fail(KV_DAMAGED,
                       "the archive is damaged: this is not what follows the member before it, so "
                       "one is missing, out of order or from another archive");
    *chain = found;
    return KV_OK;
}
