/* What a pool knows of the engines that have attached to it; landlord.h has their side. A tenant has one
 * reference to each page that it may touch, so its end gives back exactly those.
 *
 * A tenant changes the pool's sequences only by proposals, which take effect once every rank has the same.
 * So an engine that dies between its ranks' calls leaves no sequence half published or half removed. */
#ifndef KV_POOL_TENANT_H
#define KV_POOL_TENANT_H

#include "pool/pool.h"

struct kv_tenant {
    struct kv_list in_pool;
    _Atomic uint64_t *news; /* which the engine sees; it counts what there is to catch up with */
    bool *has[KV_SHELVES];  /* for each page */
    struct kv_list holds;
    struct kv_list ended; /* holds whose sequences have gone */
};

/* Says that a tenant has a copy of a listed sequence. The tag tells that from its others of the same id. */
struct kv_hold {
    struct kv_list in_tenant;
    struct kv_list in_sequence;
    struct kv_tenant *tenant;
    uint64_t tag;
    char id[KV_LABEL_BYTES];
};

/* The same for the ranks' proposals of one change. For a removal, only the origin is set. */
struct kv_proposal_key {
    struct kv_nonce origin;
    uint64_t publication; /* counts from 1 in each revision, so ranks that have lost count agree again */
    uint64_t revision;
    uint64_t tokens;
};

struct kv_proposal {
    struct kv_list in_pool;
    unsigned references;
    struct kv_tenant *tenant; /* NULL once it is no longer pending */
    struct kv_proposal_key key;
    struct kv_hold *hold;      /* has the id and the tag; made in advance, since a commit cannot fail */
    struct kv_sequence *draft; /* NULL for a removal */
    uint64_t forgettings;      /* that the engine knew of */
};

/* A proposal that one rank is ready to commit. */
struct kv_settlement {
    struct kv_proposal *proposal;
    struct kv_sequence *old; /* or NULL */
};

/* tenant.c. Unless its name says otherwise, a function takes the pool's lock. */

/* The tenant is to be ended even after a failure. */
kv_status kv_tenant_begin(kv_pool *pool, struct kv_tenant *tenant, _Atomic uint64_t *news);

/* The pages of one that `may_be_writing` are never used again. */
void kv_tenant_end(kv_pool *pool, struct kv_tenant *tenant, bool may_be_writing);

/* Lends from `least` to *count free pages, and says how many. */
kv_status kv_tenant_lend(kv_pool *pool, struct kv_tenant *tenant, uint32_t shelf, uint64_t least,
                         const char *id, uint32_t *pages, uint32_t *count);
kv_status kv_tenant_take_back(kv_pool *pool, struct kv_tenant *tenant, uint32_t shelf, const uint32_t *pages,
                              size_t count);

/* Lets the tenant have a snapshot's pages too. */
void kv_tenant_share(kv_pool *pool, struct kv_tenant *tenant, const struct kv_sequence *snapshot);

/* KV_BUSY unless the sequence is listed, and still as the snapshot has it. */
kv_status kv_tenant_hold(kv_pool *pool, struct kv_tenant *tenant, struct kv_sequence *sequence,
                         const struct kv_sequence *snapshot, uint64_t tag);

/* Takes the next of its ended holds, for the caller to free; or NULL. */
struct kv_hold *kv_tenant_next_ended(kv_pool *pool, struct kv_tenant *tenant);

struct kv_hold *kv_hold_create(struct kv_tenant *tenant, const char *id, uint64_t tag);
void kv_hold_place_locked(struct kv_hold *hold, struct kv_sequence *sequence);
struct kv_hold *kv_hold_find_locked(const struct kv_sequence *sequence, const struct kv_tenant *tenant);

/* Accepts NULL. */
void kv_hold_destroy_locked(struct kv_hold *hold);

void kv_holds_end_locked(kv_pool *pool, struct kv_sequence *sequence);
void kv_tenants_tell_locked(kv_pool *pool);
uint64_t kv_tenants_count(kv_pool *pool);

/* proposal.c */

/* Takes over any draft, which comes from kv_sequence_from_tables. */
kv_status kv_proposal_make(kv_pool *pool, struct kv_tenant *tenant, const char *id, uint64_t tag,
                           const struct kv_proposal *terms);

/* For that id, or with NULL for any. */
bool kv_proposal_is_pending(kv_pool *pool, const struct kv_tenant *tenant, const char *id);

/* Those for the sequence of a hold, or with NULL all of the tenant's. */
void kv_proposals_drop_locked(kv_pool *pool, const struct kv_tenant *tenant, const struct kv_hold *hold);

/* KV_NOT_FOUND if this rank has no such proposal yet. It is to be ended even after a failure. */
kv_status kv_settlement_begin(kv_pool *pool, const char *id, struct kv_proposal_key key,
                              struct kv_settlement *settlement);
void kv_settlement_end(kv_pool *pool, struct kv_settlement *settlement, bool commits);

#endif
