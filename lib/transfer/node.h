/* A node is one rank at work: its pool, its offers and its connections. A session is one connection to it,
 * with all that is held on that connection's behalf and let go when it closes. */
#ifndef KV_TRANSFER_NODE_H
#define KV_TRANSFER_NODE_H

#include "pool/tenant.h"
#include "transfer/lifelines.h"
#include "transfer/offers.h"
#include "transport/nccl.h"
#include "transport/transport.h"

#include <kv/lora.h>

/* How much longer each waiter waits than the one it waits for, so that the most exact error gets through. */
#define KV_GRACE (400 * KV_MILLISECOND)

#define KV_KNOWN_AGENTS 64

struct kv_known_rank {
    struct kv_nonce instance;
    struct kv_endpoint endpoint;
};

struct kv_node {
    kv_pool *pool;
    struct kv_roster *roster;
    struct kv_peers peers;
    struct kv_offers offers;
    unsigned transports; /* by which it may receive */
    bool prefers_ucx;    /* to tcp */
    int stop_fd;
    _Atomic uint32_t lost_rank; /* plus one; 0 while all is well */

    struct kv_tally tally;
    struct kv_lifelines lifelines;
    uint32_t rank_count;

    kv_lora_cache *lora; /* NULL if there is none */
    pthread_mutex_t shares_lock;
    struct kv_list awaited_shares; /* staged loads, into which clients write */

    /* For rank 0. */
    _Atomic bool draining;
    struct kv_known_rank *job; /* what MPI addresses stand for */
    uint32_t job_size;
    pthread_mutex_t agents_lock;
    struct kv_known_rank
        agents[KV_KNOWN_AGENTS]; /* what their addresses stand for, by a hash of the instance */
    pthread_mutex_t commit_lock; /* makes all ranks see commits in one order */
    struct kv_list lagging;      /* links whose ranks have yet to acknowledge the latest commit */
    pthread_mutex_t arrivals_lock;
    struct kv_list arrivals;
    pthread_mutex_t convoys_lock;
    struct kv_list convoys;
    _Atomic bool nccl_in_use;
    pthread_mutex_t staging_lock; /* makes all ranks choose their victims for loads in one order */
    _Atomic size_t open_loads;
    pthread_mutex_t settling_lock; /* the last two ranks to make a proposal may both find it complete */
};

/* A change that one rank has prepared, so that committing it cannot fail. */
struct kv_change {
    struct kv_sequence *added;
    struct kv_sequence **sealed; /* those that an import has completed so far */
    size_t sealed_count;
    struct kv_sequence *filled; /* an engine's, which a receive is writing into */
    struct kv_sequence *revised;
    struct kv_extent extent;       /* that it is to have */
    struct kv_sequence *relocated; /* or else its copy in the other tier */
    struct kv_sequence **removed;
    size_t removed_count;
    bool clears;
    bool forgets; /* the prefix cache */
    struct kv_task_change *tasks;
    struct kv_settlement settlement;
};

struct kv_arrival;
struct kv_task_load;
struct kv_tenancy;

struct kv_session {
    struct kv_node *node;
    struct kv_channel *channel; /* NULL where rank 0 asks itself */
    struct kv_message request;
    struct kv_message reply;
    struct kv_deadline deadline; /* of the current request */
    int passed_fd;               /* to go with the reply, or -1 */
    bool answered;               /* the handler has sent the reply itself, or none is due */

    struct kv_change change;
    struct kv_lane *lanes[KV_LANE_KINDS];
    struct kv_staging slabs; /* a client's */
    struct kv_nccl *nccl;
    bool has_nccl_turn;

    struct kv_claimed claimed; /* its offer is unset if there is none */
    bool confirmed;
    struct kv_nonce tied_offer;
    struct kv_arrival *import;
    struct kv_task_load *load;
    struct kv_tenancy *tenancy;
};

/* Reads session->request, and writes session->reply. */
typedef kv_status kv_handler(struct kv_session *session);

/* Sends the reply, for a handler that has more to do afterwards. */
kv_status kv_session_answer(struct kv_session *session, kv_status status);

/* Fails once the pool takes no new transfers. */
kv_status kv_node_check_serving(const struct kv_node *node);

/* Stops the pool, which cannot work without the rank. */
void kv_node_lose_rank(struct kv_node *node, uint32_t rank);

/* member.c: what rank 0 asks of every rank, itself included. NULL for any other op. */
kv_handler *kv_member_handler(enum kv_op op);
kv_handler kv_handle_stage_sequence;

/* sealing.c: sequences that wait, complete and hidden, to be committed together. */

/* Reserves change->added. */
kv_status kv_change_reserve(kv_pool *pool, struct kv_change *change, const char *id,
                            const struct kv_shape *shape, struct kv_nonce origin, bool reuses,
                            struct kv_deadline deadline);

/* Lets that share what it can with the sealed sequence of this id, if there is one. */
kv_status kv_change_share_prefix(kv_pool *pool, struct kv_change *change, const char *kin,
                                 struct kv_deadline deadline);

/* Sets it aside, so that another can be added; if it `pauses`, in any host tier that the pool has. */
kv_status kv_change_seal(kv_pool *pool, struct kv_change *change, bool pauses, struct kv_deadline deadline);
void kv_change_end_sealed(kv_pool *pool, struct kv_change *change, bool commits);

/* member_pull.c */
kv_handler kv_handle_stage_pull, kv_handle_stage_pull_into, kv_handle_spoil;
/* An engine that waits for the change hears `why`, and the thread's sentence. */
void kv_change_abort(kv_pool *pool, struct kv_change *change, kv_status why);

/* revisions.c: forks, pops, windows and pauses, on rank 0 and on every rank. */
kv_handler kv_handle_fork, kv_handle_revise, kv_handle_stage_fork, kv_handle_stage_revise;
void kv_revision_end(kv_pool *pool, struct kv_change *change, bool commits);

/* data.c: what receivers and clients ask of any rank. */
kv_handler kv_handle_map, kv_handle_open_ring, kv_handle_open_ucx, kv_handle_open_custom, kv_handle_read,
    kv_handle_await, kv_handle_write, kv_handle_sum_offer, kv_handle_trouble;

/* Lets `put` write to the hidden sequence that the request names. */
kv_status kv_write_reserved(struct kv_session *session,
                            kv_status (*put)(struct kv_session *, struct kv_sequence *));

/* tenancy.c: an attached engine's connection. */
kv_handler kv_handle_attach, kv_handle_tenant;

/* Waits for the next request; false if the engine has died instead, or the pool is stopping. */
bool kv_tenancy_await(struct kv_session *session);
void kv_tenancy_end(struct kv_session *session);

/* errands.c: what such an engine asks, but for the end of its tenancy. */
kv_status kv_errand_run(struct kv_session *session, struct kv_tenant *tenant, enum kv_errand errand);

/* settle.c. The first has rank 0 commit a proposal if all ranks have made it, and does nothing otherwise. */
kv_status kv_settle(struct kv_node *node, const char *id, struct kv_proposal_key key,
                    struct kv_deadline deadline);
kv_handler kv_handle_settle, kv_handle_stage_settle;

/* slab_data.c */
kv_handler kv_handle_map_slabs, kv_handle_fill_slab, kv_handle_take_slab;

/* convoy_member.c: what the leader of a convoy asks of any rank. */
kv_handler kv_handle_nccl_prepare, kv_handle_nccl_join, kv_handle_nccl_take_turn, kv_handle_nccl_end_turn,
    kv_handle_nccl_send, kv_handle_nccl_receive;
void kv_convoy_leave(struct kv_session *session);

/* sender.c, receiver.c, intake.c and admin.c: what is asked of rank 0. */
kv_handler kv_handle_offer, kv_handle_renew, kv_handle_watch, kv_handle_withdraw, kv_handle_claim,
    kv_handle_confirm, kv_handle_finish, kv_handle_finish_quietly, kv_handle_give_up;
kv_handler kv_handle_receive, kv_handle_decline, kv_handle_fill, kv_handle_begin_import,
    kv_handle_seal_import, kv_handle_end_import;
kv_handler kv_handle_describe, kv_handle_describe_seq, kv_handle_remove, kv_handle_cancel, kv_handle_clear;

/* Lets go of the session's claim and of the offer that is tied to it. */
void kv_sender_disconnect(struct kv_session *session);

/* Ends offers on all ranks. They do end even if the wait fails. `nonces` holds `count` of them. */
kv_status kv_unpin_and_wait(struct kv_node *node, struct kv_message *nonces, size_t count,
                            struct kv_deadline deadline);

/* Removes the sequence on all ranks, unless the id has passed to a later one. */
kv_status kv_remove_if_same(struct kv_node *node, const char *id, uint32_t dp_rank, uint64_t serial,
                            struct kv_deadline deadline);

#endif
