/* Shares a job among the threads. A task is a range of one group's ranks, or of its outputs, so no sum is
 * ever split and the bits do not depend on the threads. Both kinds are in one run, since waking the threads
 * again would take as long as a small call. The first kind is taken first, so a task only waits for running
 * ones. */
#include "device/lora/host.h"

#define TURNS_OF_A_THREAD 16

/* Work counts the products of a weight and a row's value. Fetching a weight takes as long as so many rows. */
#define ROWS_IN_A_FETCH 8
#define LEAST_TURN (1 << 17)
#define LEAST_SHARED (1 << 21) /* for less, waking a thread does not pay */

#define SPINS 100000 /* before a wait goes to sleep: some tens of microseconds */

struct team {
    const struct kv_lora_kernels *kernels;
    const struct kv_lora_job *job;
    struct kv_lora_share *shares;
    size_t groups;
    size_t tasks;

    pthread_mutex_t lock;
    pthread_cond_t group_shrunk;
};

static uint32_t length_of(const struct team *team, const struct kv_lora_group *group,
                          enum kv_lora_phase phase)
{
    return phase == KV_SHRINK ? group->rank : team->job->out;
}

static uint64_t work_of(const struct team *team, const struct kv_lora_group *group, enum kv_lora_phase phase)
{
    return (uint64_t)(group->count + ROWS_IN_A_FETCH) * group->rank *
           (phase == KV_SHRINK ? team->job->in : team->job->out);
}

static uint64_t all_work(const struct team *team)
{
    uint64_t work = 0;
    for (size_t i = 0; i < team->groups; i++)
        for (enum kv_lora_phase phase = 0; phase < KV_LORA_PHASES; phase++)
            work = kv_add(work, work_of(team, &team->shares[i].group, phase));
    return work;
}

static void cut_into_tasks(struct team *team, enum kv_lora_phase phase, uint64_t turn)
{
    for (struct kv_lora_share *share = team->shares; share < team->shares + team->groups; share++) {
        uint32_t length = length_of(team, &share->group, phase);
        uint64_t parts = kv_divide_up(work_of(team, &share->group, phase), turn);
        share->first_task[phase] = team->tasks;
        share->task_length[phase] = (uint32_t)kv_round_up(
            kv_divide_up(length, parts), phase == KV_SHRINK ? KV_LORA_RANK_STEP : KV_LORA_OUTPUT_STEP);
        team->tasks += kv_divide_up(length, share->task_length[phase]);
        atomic_init(&share->unshrunk, share->group.rank);
    }
}

static struct kv_lora_share *share_with(const struct team *team, enum kv_lora_phase phase, size_t task)
{
    size_t first = 0;
    for (size_t end = team->groups; end - first > 1;) {
        size_t middle = (first + end) / 2;
        *(team->shares[middle].first_task[phase] <= task ? &first : &end) = middle;
    }
    return &team->shares[first];
}

static void count_as_shrunk(struct team *team, struct kv_lora_share *share, uint32_t ranks)
{
    if (atomic_fetch_sub(&share->unshrunk, ranks) > ranks)
        return;
    pthread_mutex_lock(&team->lock);
    pthread_cond_broadcast(&team->group_shrunk);
    pthread_mutex_unlock(&team->lock);
}

static void wait_until_shrunk(struct team *team, struct kv_lora_share *share)
{
    for (unsigned spin = 0; spin < SPINS; spin++)
        if (!atomic_load(&share->unshrunk))
            return;
    pthread_mutex_lock(&team->lock);
    while (atomic_load(&share->unshrunk))
        pthread_cond_wait(&team->group_shrunk, &team->lock);
    pthread_mutex_unlock(&team->lock);
}

static kv_status do_task(void *context, size_t task)
{
    struct team *team = context;
    enum kv_lora_phase phase = task < team->shares->first_task[KV_EXPAND] ? KV_SHRINK : KV_EXPAND;
    struct kv_lora_share *share = share_with(team, phase, task);
    uint64_t first = (task - share->first_task[phase]) * share->task_length[phase];
    struct kv_range range = {
        first, kv_min(first + share->task_length[phase], length_of(team, &share->group, phase))};
    if (phase == KV_SHRINK) {
        team->kernels->shrink(team->job, &share->group, range);
        count_as_shrunk(team, share, (uint32_t)kv_range_length(range));
    } else {
        wait_until_shrunk(team, share);
        team->kernels->expand(team->job, &share->group, range);
    }
    return KV_OK;
}

static kv_status work_alone(const struct team *team)
{
    for (size_t i = 0; i < team->groups; i++) {
        const struct kv_lora_group *group = &team->shares[i].group;
        team->kernels->shrink(team->job, group, (struct kv_range){0, group->rank});
        team->kernels->expand(team->job, group, (struct kv_range){0, team->job->out});
    }
    return KV_OK;
}

kv_status kv_host_adapt(struct kv_device *device, void *stream, const struct kv_lora_job *job)
{
    (void)stream;
    struct team team = {kv_lora_kernels_beside(device->attention), job, .lock = PTHREAD_MUTEX_INITIALIZER,
                        .group_shrunk = PTHREAD_COND_INITIALIZER};
    team.groups = kv_lora_gather(job, &team.shares);
    uint64_t total = all_work(&team);
    uint64_t threads = kv_workers_count(device->workers);
    if (threads == 1 || total < LEAST_SHARED)
        return work_alone(&team);

    for (enum kv_lora_phase phase = 0; phase < KV_LORA_PHASES; phase++)
        cut_into_tasks(&team, phase, kv_max(LEAST_TURN, total / (threads * TURNS_OF_A_THREAD)));
    kv_status status = kv_workers_run(device->workers, do_task, &team, team.tasks);
    pthread_cond_destroy(&team.group_shrunk);
    pthread_mutex_destroy(&team.lock);
    return status;
}
