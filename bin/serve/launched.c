/* One rank of a job, whose processes form a pool for each name that they give. */
#include "serve/serve.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct name {
    char text[72];
};

static kv_status find_namesakes(kv_group *job, kv_group **pool)
{
    struct name own = {""};
    struct name *all = allocate(kv_group_size(job), sizeof *all);
    snprintf(own.text, sizeof own.text, "%s", self.server_options.name);
    kv_status status = kv_group_allgather(job, &own, sizeof own, all);
    int64_t first = 0;
    while (!status && memcmp(&all[first], &own, sizeof own) != 0)
        first++;
    free(all);
    return status ? status : kv_group_split(job, first, 0, pool);
}

static int join_pool(kv_group *job, kv_group *pool)
{
    if (kv_group_size(pool) != kv_layout_ranks(self.layout)) {
        complain("the layout of %s has %u ranks, but %u processes were started for it; --local ignores the "
                 "launcher",
                 self.server_options.name, kv_layout_ranks(self.layout), kv_group_size(pool));
        return EXIT_USAGE;
    }
    self.pool_options.rank = kv_group_rank(pool);
    self.server_options.group = pool;
    self.server_options.job = job;
    int code = report(allocate_rank());
    return code ? code : report(start_server());
}

int serve_one_rank(const kv_group_options *options)
{
    kv_group *job = NULL;
    kv_group *pool = NULL;
    int code = report(kv_group_create(options, &job));
    if (!code)
        code = report(find_namesakes(job, &pool));
    if (!code)
        code = join_pool(job, pool);
    kv_group_free(pool);
    kv_group_free(job);

    if (!code && self.pool_options.rank == 0)
        code = announce_pool();
    if (!code)
        serve_in_public();
    code = worse_exit_code(code, report(stop_server()));
    release_all();
    return code;
}
