/* Tiles suit a GPU. The host joins those of a task again, and parts their rows by expert. */
#include "device/lora/host.h"

#include <string.h>

#define DIGIT_BITS 8
#define DIGIT_VALUES (1 << DIGIT_BITS)

/* What is still free of each array in the scratch. At worst, every row is a group. */
struct room {
    struct kv_lora_share *shares;
    struct kv_lora_row *rows;
    struct kv_lora_row *spare_rows;
    float *shrunk;
};

uint64_t kv_host_adapt_scratch(struct kv_device *device, uint64_t rows, uint32_t max_rank)
{
    (void)device;
    return kv_multiply(rows, sizeof(struct kv_lora_share) + 2 * sizeof(struct kv_lora_row) +
                                 kv_shrunk_stride(max_rank) * sizeof(float));
}

/* The operands may have more tokens than the scratch was made for, so it goes by the rows that there are. */
static struct room room_in_scratch(const struct kv_lora_job *job)
{
    size_t rows = 0;
    for (const struct kv_lora_tile *tile = job->tiles; tile < job->tiles + *job->tile_count; tile++)
        for (uint32_t i = 0; i < tile->count; i++)
            rows += job->rows[tile->first + i] < job->tokens ? job->heads : 0;

    struct room room = {.shares = (void *)job->scratch};
    room.rows = (void *)(room.shares + rows);
    room.spare_rows = room.rows + rows;
    room.shrunk = (void *)(room.spare_rows + rows);
    return room;
}

static size_t list_rows(const struct kv_lora_job *job, const struct kv_lora_tile *tile,
                        struct kv_lora_row *rows)
{
    size_t count = 0;
    for (uint32_t i = 0; i < tile->count; i++) {
        uint32_t token = job->rows[tile->first + i];
        for (uint32_t head = 0; token < job->tokens && head < job->heads; head++) {
            uint32_t expert = job->chosen ? (uint32_t)job->chosen[(size_t)token * job->heads + head] : 0;
            if (!job->chosen || expert < job->experts)
                rows[count++] = (struct kv_lora_row){kv_row_at(&job->x, 0, head, token),
                                                     kv_row_at(&job->y, 0, head, token), expert};
        }
    }
    return count;
}

/* A radix sort, since qsort allocates. */
static void sort_by_expert(struct room *room, size_t count, uint32_t experts)
{
    for (unsigned shift = 0; (uint64_t)1 << shift < experts; shift += DIGIT_BITS) {
        size_t starts[DIGIT_VALUES + 1] = {0};
        memcpy(room->spare_rows, room->rows, count * sizeof *room->rows);
        for (size_t i = 0; i < count; i++)
            starts[(room->spare_rows[i].expert >> shift) % DIGIT_VALUES + 1]++;
        for (size_t digit = 1; digit < DIGIT_VALUES; digit++)
            starts[digit] += starts[digit - 1];
        for (size_t i = 0; i < count; i++)
            room->rows[starts[(room->spare_rows[i].expert >> shift) % DIGIT_VALUES]++] = room->spare_rows[i];
    }
}

static void cut_into_groups(const struct kv_lora_job *job, const kv_lora_weights *weights, size_t count,
                            struct room *room)
{
    for (const struct kv_lora_row *end = room->rows + count; room->rows < end;) {
        uint32_t expert = room->rows->expert;
        size_t skipped = (size_t)expert * weights->rank * kv_dtype_bytes(job->dtype);
        struct kv_lora_group group = {(const char *)weights->a + skipped * job->in,
                                      (const char *)weights->b + skipped * job->out, room->rows, room->shrunk,
                                      .rank = weights->rank};
        for (; room->rows < end && room->rows->expert == expert && group.count < KV_LORA_GROUP_ROWS;
             room->rows++)
            group.count++;
        room->shrunk += group.count * kv_shrunk_stride(group.rank);
        room->shares++->group = group;
    }
}

size_t kv_lora_gather(const struct kv_lora_job *job, struct kv_lora_share **shares)
{
    struct room room = room_in_scratch(job);
    *shares = room.shares;
    for (const struct kv_lora_tile *tile = job->tiles, *end = tile + *job->tile_count; tile < end;) {
        const kv_lora_weights *table = tile->table;
        size_t count = 0;
        for (; tile < end && tile->table == table; tile++)
            if (table[job->entry].rank)
                count += list_rows(job, tile, room.rows + count);
        if (job->chosen && count > 1)
            sort_by_expert(&room, count, job->experts);
        cut_into_groups(job, &table[job->entry], count, &room);
    }
    return (size_t)(room.shares - *shares);
}
