/* Everything that the tools ask of a running pool. A client belongs to one thread at a time; open several
 * for concurrent calls. Every call has a deadline, and after a failure the next call reconnects. */
#ifndef KV_CLIENT_H
#define KV_CLIENT_H

#include <kv/lora.h>
#include <kv/pool.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kv_client kv_client;

typedef struct kv_client_options {
    size_t size;
    const char *key_file; /* for HOST:PORT; default: "key" in the runtime folder */
    double timeout;       /* seconds for each call; default 60, 10 to describe, an hour for a file */

    /* Called from within a receive, an import, a load or an export, a few times a second. */
    void (*progress)(void *context, uint64_t bytes_done, uint64_t bytes);
    void *context;
} kv_client_options;

/* Flags, beside KV_ALLOW_LOSSY. */
#define KV_VERIFY 2U        /* compare the pages of both ends before the sequence appears */
#define KV_MOVE 4U          /* remove the source once the receiver has it */
#define KV_STREAM 8U        /* offer a sequence that its engine is still writing; see kv/layers.h */
#define KV_REQUIRE_RDMA 32U /* fail unless RDMA carries the data */
#define KV_NO_REUSE 64U     /* pull even the blocks that the pool has cached */

/* Receive into the sequence that the engine has created, on every rank, with the sender's length, salt and
 * adapter. The engine publishes it afterwards, if it likes. After a failure it can only be removed. */
#define KV_INTO 16U

/* With KV_INTO, waits for ranks that have not created the sequence yet. It suits an engine's scheduler, which
 * must tell such ranks of a failure itself. */
#define KV_AWAIT_RANKS 128U

typedef struct kv_offer_options {
    size_t size;
    double lease;         /* seconds; default 60 */
    uint64_t flags;       /* KV_MOVE or KV_STREAM */
    uint64_t first_token; /* leaves out those before it, which the receiver must have */
    uint64_t generation;  /* that of kv_seq_options; default: whichever sequence has the id */
    kv_numbers dp_rank;   /* one value: the attention DP group; needed if several use the id */
} kv_offer_options;

typedef struct kv_receive_options {
    size_t size;
    const char *as;        /* default: the sender's id */
    const char *transport; /* default "auto"; any other is used or the call fails */
    kv_numbers dp_rank;    /* one value: the attention DP group; default: the layout's */
    uint64_t flags;        /* KV_ALLOW_LOSSY, KV_VERIFY, KV_INTO, KV_REQUIRE_RDMA, KV_NO_REUSE */
    double timeout;        /* default: the client's */

    /* With KV_INTO. */
    uint64_t first_token; /* the engine has written those before it */
    uint64_t generation;  /* that of kv_seq_options; default: whichever sequence has the id */
} kv_receive_options;

typedef struct kv_import_options {
    size_t size;
    const char *as;   /* default: the id that the file records, else its name without the extension */
    const char *salt; /* must agree with the one that the file records, if any */
    kv_numbers
        dp_rank;    /* default: the group that an archive records, modulo their number; else the layout's */
    uint64_t flags; /* KV_ALLOW_LOSSY, KV_VERIFY */
} kv_import_options;

typedef struct kv_export_options {
    size_t size;
    kv_numbers rank; /* one value: write only what that rank holds, to an exchange file */
    uint64_t flags;  /* KV_MOVE */
} kv_export_options;

typedef struct kv_save_options {
    size_t size;
    uint64_t flags; /* none yet */
} kv_save_options;

/* Where a sequence is: in a pool or in a file. */
typedef struct kv_seq_place {
    size_t size;
    const char *pool; /* as for kv_client_open */
    const char *path; /* in place of that; "-" is standard input */
    const char *id;   /* not needed for a file that holds one sequence */
} kv_seq_place;

/* `pool` is a name or "HOST:PORT". KV_NOT_FOUND if no pool of that name is running. */
kv_status kv_client_open(const char *pool, const kv_client_options *options, kv_client **client);

/* Opens the pool that a descriptor tells of: by its socket on this host, else by its address, else by its
 * name. KV_EXPIRED if another pool has taken its place. */
kv_status kv_client_open_descriptor(const kv_descriptor *pool, const kv_client_options *options,
                                    kv_client **client);
void kv_client_close(kv_client *client);

/* A descriptor whose `pools` lists the names in the runtime folder that a pool answers to. */
kv_status kv_list_pools(kv_descriptor **descriptor);

/* The pool with its occupancy, sequences, transfers and adapters. If a rank does not answer, `pool.problem`
 * says so and the occupancy is left out. */
kv_status kv_client_describe(kv_client *client, kv_descriptor **descriptor);

/* A sequence with its digest, for which every page is read. */
kv_status kv_client_describe_seq(kv_client *client, const char *id, kv_descriptor **descriptor);

/* Pins a snapshot of the sequence under a lease, and returns a single-use ticket for it. */
kv_status kv_client_offer(kv_client *client, const char *id, const kv_offer_options *options,
                          kv_descriptor **ticket);

/* Ends one of this pool's offers early. */
kv_status kv_client_withdraw(kv_client *client, const kv_descriptor *ticket);

/* Makes the offer's lease last at least this many seconds from now, also while it is being pulled. */
kv_status kv_client_renew(kv_client *client, const kv_descriptor *ticket, double lease);

/* Has the pool pull a ticket's sequence. After a temporary failure the ticket is still good.
 * Here and below, `result` may be NULL. */
kv_status kv_client_receive(kv_client *client, const kv_descriptor *ticket, const kv_receive_options *options,
                            kv_descriptor **result);

/* Reads an exchange file or an archive, told apart by content; "-" is standard input. Of an archive that
 * holds a pool, all sequences appear or none, and the result lists them in `file.sequences`. */
kv_status kv_client_import(kv_client *client, const char *path, const kv_import_options *options,
                           kv_descriptor **result);

/* Writes an exchange file if the name ends in .safetensors, and else an archive, compressed as its name says.
 * A file appears only when it is complete and synced, and KV_MOVE waits for that. An archive can also go to a
 * pipe or to "-", which is standard output; KV_MOVE then waits until the reader has taken the last byte. */
kv_status kv_client_export(kv_client *client, const char *id, const char *path,
                           const kv_export_options *options, kv_descriptor **result);

/* Writes all published sequences to one archive. Each is pinned only while it is being written, so one that
 * is added meanwhile, or removed before its turn, is left out. */
kv_status kv_client_save(kv_client *client, const char *path, const kv_save_options *options,
                         kv_descriptor **result);

/* Compares two sequences value by value, whatever their layouts and dtypes. That they differ is no failure:
 * the result's `diff` says where. KV_MISMATCH if their geometries do. Thread-safe. */
kv_status kv_diff_sequences(const kv_seq_place *a, const kv_seq_place *b, const kv_client_options *options,
                            kv_descriptor **result);

/* Creates a sequence of pseudo-random values that depend on the seed and the dtype, not on the split. With no
 * tokens, it has the initial recurrent state. */
kv_status kv_client_fill(kv_client *client, const char *id, uint64_t tokens, uint64_t seed,
                         const kv_seq_options *options, kv_descriptor **result);

/* As the calls of kv/sequence.h, on all ranks or on none. The child is published. The others refuse a
 * sequence that an engine has changed, with KV_DENIED. */
kv_status kv_client_fork(kv_client *client, const char *parent, const char *child, uint64_t tokens,
                         kv_descriptor **result);
kv_status kv_client_pop(kv_client *client, const char *id, uint64_t tokens, kv_descriptor **result);
kv_status kv_client_set_window(kv_client *client, const char *id, uint64_t size, uint64_t sinks,
                               kv_descriptor **result);
kv_status kv_client_pause(kv_client *client, const char *id, kv_descriptor **result);
kv_status kv_client_resume(kv_client *client, const char *id, kv_descriptor **result);

/* Removes all of the sequences, or none. */
kv_status kv_client_remove(kv_client *client, const char *const *ids, size_t count);

/* Ends the sequence's offers, and fails any transfer that is bringing in that id. */
kv_status kv_client_cancel(kv_client *client, const char *id);

/* Removes every sequence and cached block, and cancels every offer and transfer. Adapters stay. */
kv_status kv_client_clear(kv_client *client);

/* As kv_prefix_forget_all, on all ranks. */
kv_status kv_client_forget_prefixes(kv_client *client);

/* Returns once the pool has gone and its name is free. */
kv_status kv_client_stop(kv_client *client);

/* The calls below give KV_DISABLED if the pool has no adapter cache. Those that change it do so on all ranks
 * or on none, and their `result` has a `task`. */

/* The model against which to open adapters for this pool. The caller frees it. */
kv_status kv_client_lora_get_model(kv_client *client, kv_lora_model **model);

/* A descriptor whose `lora` has the model, both tiers and the tasks of all ranks. */
kv_status kv_client_lora_describe(kv_client *client, kv_descriptor **descriptor);

/* As kv_lora_load, but the source must have weights. What one rank evicts for it, all do. Only the ranks that
 * lack these weights are sent their share, so it also repairs a task that some ranks have lost. */
kv_status kv_client_lora_load(kv_client *client, const char *task, const kv_lora_source *source,
                              kv_descriptor **result);

/* As kv_lora_pin and kv_lora_evict. Only pinning needs the task to be on every rank. */
kv_status kv_client_lora_pin(kv_client *client, const char *task, bool pinned, kv_descriptor **result);
kv_status kv_client_lora_evict(kv_client *client, const char *task, kv_descriptor **result);

/* Gathers the task from all ranks into a safetensors file, which appears only when it is complete and synced.
 * "-" is standard output. KV_MISMATCH if the ranks have different weights under the id. */
kv_status kv_client_lora_export(kv_client *client, const char *task, const char *path,
                                kv_descriptor **result);

#ifdef __cplusplus
}
#endif

#endif
