/* The parts of kv-serve. A process is one rank, and these are its settings and its life. */
#ifndef KV_BIN_SERVE_H
#define KV_BIN_SERVE_H

#include "common/cli.h"

struct rank {
    kv_layout *layout;
    kv_pool_options pool_options;
    kv_server_options server_options;
    bool as_daemon;
    kv_pool *pool;
    kv_lora_model *lora_model; /* NULL without an adapter cache */
};

extern struct rank self;

/* rank.c. Those with an int return an exit code. */
kv_status allocate_rank(void);
kv_status start_server(void);
int announce_pool(void);
void serve_until_told_to_stop(void);
void serve_in_public(void); /* the same, for the process that the user has started */
kv_status stop_server(void);
void release_all(void);

/* local.c: forks the other ranks. */
int serve_all_ranks(void);

/* launched.c: the other ranks were started by a launcher, or by hand. */
int serve_one_rank(const kv_group_options *job);

/* lora.c. The first refuses bad flags, and comes before the ranks are forked. */
extern const struct flag lora_size_flags[];
void plan_lora_cache(void);
void check_lora_memory(void); /* for all ranks on this host */
kv_status create_lora_cache(void);

/* log.c */
extern const struct flag log_flags[];
void open_log(void);
void log_line(kv_log_level level, const char *line);

/* Tells systemd, if it is listening. */
void notify(const char *state);

#endif
