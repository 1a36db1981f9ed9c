/* The requests that clients, ranks and pools send each other. Unless it says otherwise, a request gets one
 * reply, which is a status with either the listed fields or a sentence. */
#ifndef KV_WIRE_PROTOCOL_H
#define KV_WIRE_PROTOCOL_H

#define KV_PROTOCOL_VERSION 6

/* A flag of KV_OP_OFFER. The claimant will map no rank, so a paused sequence can stay in the host tier. */
#define KV_IN_PLACE (1U << 31)

/* Another. The request ends with a shape and the engine's block tables, and names no sequence. */
#define KV_OF_BLOCKS (1U << 30)

#define KV_MOST_AWAITED 2 /* layers in one KV_OP_AWAIT */

enum kv_revision { KV_SET_WINDOW, KV_POP, KV_PAUSE, KV_RESUME };

enum kv_op {
    /* The first on a connection. */
    KV_OP_HELLO = 1, /* version -> instance, rank */
    KV_OP_JOIN, /* version, rank, status, pages, layout, GPU, pid, endpoint, `lora` -> descriptor, `lora` */

    /* To any rank. */
    KV_OP_ROSTER = 10,  /* -> the pool's descriptor */
    KV_OP_MAP,          /* -> floor plan; and the memory's file descriptor */
    KV_OP_OPEN_RING,    /* -> bytes; and the file descriptor of the sender's staging */
    KV_OP_OPEN_UCX,     /* on a GPU, TCP only, UCX address -> the same */
    KV_OP_OPEN_CUSTOM,  /* name, address -> the same */
    KV_OP_READ,         /* offer, share, scope, lane, to a GPU, units, asker -> slots; then the segments */
    KV_OP_AWAIT,        /* offer, briefly, layers with tokens -> each layer's tokens, once one has them */
    KV_OP_WRITE,        /* id, origin, share, scope -> nothing; then the segments -> nothing */
    KV_OP_SUM_OFFER,    /* offer, share, scope -> sum */
    KV_OP_TROUBLE,      /* -> the status and sentence of what has just broken a stream */
    KV_OP_WRITE_SHARE,  /* load, offset, bytes; a share is the rank's rows of an adapter, one after another */
    KV_OP_GET_MANIFEST, /* task -> manifest, which is a hash and rows */
    KV_OP_READ_ROW,     /* task, hash, layer, module -> bytes */

    /* From a client on the rank's host, whose slabs it keeps mapped for as long as the connection lasts. */
    KV_OP_MAP_SLABS, /* bytes; and their file descriptor */
    KV_OP_FILL_SLAB, /* offer, part, the client's core */
    KV_OP_TAKE_SLAB, /* id, origin, part, the client's core */

    /* From the rank that leads a convoy. A leg is a peer's place, its share, and the reused tokens. */
    KV_OP_NCCL_PREPARE,
    KV_OP_NCCL_JOIN,      /* id, size, place, staging bytes */
    KV_OP_NCCL_TAKE_TURN, /* to rank 0; a turn ends with its connection too */
    KV_OP_NCCL_END_TURN,
    KV_OP_NCCL_SEND,    /* offer, chunk size, legs */
    KV_OP_NCCL_RECEIVE, /* id, origin, chunk size, legs */

    /* From an engine on the rank's host, which is its tenant for as long as the connection lasts. */
    KV_OP_ATTACH, /* with a pidfd, if it can -> layout, room; and the file descriptor of its news */
    KV_OP_TENANT, /* for each shelf the pages that it returns, and a kv_errand */

    /* From rank 0 to the other ranks. A staged change waits on its connection for COMMIT or ABORT. A name is
       an id, an origin, tokens, a revision and a DP rank. */
    KV_OP_LOCATE = 35, /* id, unpublished -> origin, serial, revision, paused and shape, or nothing */
    KV_OP_PIN, /* offer, lease, in place, of blocks; and streaming and a name, or id, shape, tables -> pages
                */
    KV_OP_EXTEND, /* offer, lease */
    KV_OP_UNPIN,  /* offers */

    KV_OP_STAGE_FILL,      /* id, origin, shape, reuses, seed */
    KV_OP_STAGE_PULL,      /* id, origin, shape, reuses, and any supply -> outcome */
    KV_OP_STAGE_PULL_INTO, /* the same, with a generation and whether ranks may lag before the supply */
    KV_OP_STAGE_IMPORT,    /* id, origin, shape, reuses -> reused tokens */
    KV_OP_CHECK_IMPORT,    /* verify -> sums */
    KV_OP_STAGE_REMOVE,    /* names */
    KV_OP_STAGE_FORK,      /* name, child, tokens, origin, DP rank -> shape */
    KV_OP_STAGE_REVISE,    /* name, revision, tokens, sinks -> shape */
    KV_OP_STAGE_LOAD,      /* load, tasks to spare, task, flags, manifest -> standing, bytes, victims */
    KV_OP_STAGE_VICTIMS,   /* tasks -> whether each must stay */
    KV_OP_CHECK_LOAD,
    KV_OP_STAGE_TASK,   /* task, verb -> standing */
    KV_OP_STAGE_SETTLE, /* id, DP rank, key */
    KV_OP_STAGE_CLEAR,  /* sequences too */
    KV_OP_COMMIT,
    KV_OP_ABORT,      /* status, sentence */
    KV_OP_SUM,        /* name -> sum */
    KV_OP_SPOIL,      /* id, generation, DP rank, status, sentence */
    KV_OP_USAGE,      /* with sequences, ids -> its entry of `ranks`, bytes done of each id */
    KV_OP_LORA_USAGE, /* with tasks -> its `lora` */

    /* To rank 0. A claim, an import or a load lasts no longer than its connection. */
    KV_OP_DESCRIBE = 70, /* with sequences -> descriptor */
    KV_OP_DESCRIBE_SEQ,  /* id -> shape, sum, paused */
    KV_OP_OFFER,    /* id, generation, DP rank, lease, flags, tied, first token, watch, tag -> offer, shape */
    KV_OP_RENEW,    /* offer, lease */
    KV_OP_WATCH,    /* watch -> nothing; and then, as its offers end, tags with statuses and sentences */
    KV_OP_WITHDRAW, /* offer */
    KV_OP_CLAIM,    /* offer, claimant -> id, shape, move, streaming, first token, every rank's pages */
    KV_OP_CONFIRM,
    KV_OP_FINISH,         /* bytes */
    KV_OP_FINISH_QUIETLY, /* without a reply; not for a move */
    KV_OP_GIVE_UP,        /* offer, status, sentence; fails if the offer has ended */
    KV_OP_RECEIVE,        /* ticket, id, renamed, transport, DP rank, flags, first token, generation
                             -> id, shape, first token, transport, move, moved, outcome */
    KV_OP_DECLINE,        /* the same, and a status and a sentence -> that failure */
    KV_OP_BEGIN_IMPORT,   /* id, shape -> origin; after a seal, for one more sequence of the same import */
    KV_OP_SEAL_IMPORT,    /* sum, verify, kin, paused -> sum */
    KV_OP_END_IMPORT,     /* complete */
    KV_OP_FILL,           /* id, shape, seed */
    KV_OP_FORK,           /* parent, child, tokens -> shape */
    KV_OP_REVISE,         /* id, revision, tokens to lose or to keep, sinks -> shape */
    KV_OP_REMOVE,         /* ids */
    KV_OP_CANCEL,         /* id */
    KV_OP_CLEAR,          /* sequences too, and not only the prefix cache */
    KV_OP_STOP,
    KV_OP_LORA_MODEL,    /* -> `lora.model` */
    KV_OP_DESCRIBE_LORA, /* -> `lora` */
    KV_OP_BEGIN_LOAD,    /* task, flags, manifest -> load, the bytes that each rank awaits */
    KV_OP_END_LOAD,      /* complete -> `task` */
    KV_OP_CHANGE_TASK,   /* task, verb -> `task` */
    KV_OP_SETTLE,        /* id, DP rank, key of a proposal */

    KV_OP_END
};

/* A copy is a shape, an origin, a revision, whether it may be indexed, and block tables. */
enum kv_errand {
    KV_ONLY_RETURN,
    KV_MAP_MEMORY, /* -> floor plan; and the memory's file descriptor */
    KV_BORROW,     /* shelf, least, most, id -> pages */
    KV_GET_NEWS, /* -> how often the cache has been emptied; ids with tags, of the sequences that have gone */
    KV_CHECK_ID, /* id */
    KV_FETCH,    /* id, tag -> copy */
    KV_PROPOSE,  /* id, tag, key, emptyings; and to publish, a copy */
    KV_CLAIM_PREFIX, /* claims, most tokens, shape, ids -> tokens, host blocks; and for a claim, a copy */
    KV_FORGET_PREFIXES,
    KV_SURVEY, /* -> occupancy */
    KV_DETACH,
    KV_ERRAND_END
};

#endif
