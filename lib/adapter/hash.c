/* An adapter's hash is that of its leaves, each of which says where a piece belongs and has its digest. */
#include "adapter/contents.h"

#include "base/numbers.h"
#include "base/text.h"
#include "cpu/kernels.h"

#include <openssl/evp.h>
#include <string.h>

_Static_assert(sizeof(struct kv_leaf) == 44 + KV_DIGEST_BYTES, "hashes must stay the same between releases");

static kv_status xxh3_128(const void *bytes, size_t count, unsigned char digest[KV_DIGEST_BYTES])
{
    kv_cpu_kernels()->long_checksum(bytes, count, digest);
    return KV_OK;
}

static kv_status sha256(const void *bytes, size_t count, unsigned char digest[KV_DIGEST_BYTES])
{
    if (!EVP_Digest(bytes, count, digest, NULL, EVP_sha256(), NULL))
        return kv_fail(KV_SYSTEM, "OpenSSL cannot compute SHA-256");
    return KV_OK;
}

kv_status kv_hasher_find(const char *name, const struct kv_hasher **hasher)
{
    static const struct kv_hasher hashers[] = {{"xxh3-128", 16, xxh3_128}, {"sha256", 32, sha256}};
    for (*hasher = hashers; *hasher < hashers + KV_COUNT(hashers); ++*hasher)
        if (!name || !*name || strcmp(name, (*hasher)->name) == 0)
            return KV_OK;
    return kv_fail(KV_INVALID, "the hash is \"%.40s\", and must be xxh3-128 or sha256", name);
}

kv_status kv_adapter_settle_hash(kv_adapter *adapter)
{
    unsigned char digest[KV_DIGEST_BYTES];
    KV_TRY(adapter->hasher->digest(adapter->leaves, adapter->leaf_count * sizeof *adapter->leaves, digest));

    char hash[sizeof adapter->hash] = "";
    kv_append(hash, sizeof hash, "%s:", adapter->hasher->name);
    for (unsigned i = 0; i < adapter->hasher->bytes; i++)
        kv_append(hash, sizeof hash, "%02x", digest[i]);
    if (*adapter->hash && strcmp(hash, adapter->hash) != 0)
        return kv_fail(KV_DAMAGED, "the file changed while it was being read");
    memcpy(adapter->hash, hash, sizeof hash);
    return KV_OK;
}

const char *kv_adapter_hash(const kv_adapter *adapter)
{
    return adapter ? adapter->hash : "";
}
