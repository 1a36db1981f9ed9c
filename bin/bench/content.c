#include "bench/content.h"

#include "common/cli.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A row is a stretch of one long random sequence, which starts where a hash of the row's address says. */
#define STARTS 65521
#define LONGEST_ROW 8192
#define ID_BYTES 32

struct walk {
    const struct content *content;
    bool writes;
    uint64_t block;
    uint64_t hands;
    uint64_t hand;
    uint64_t run;
    uint64_t wrong;
};

uint64_t scramble(uint64_t bits)
{
    for (int round = 0; round < 2; round++)
        bits = (bits ^ bits >> 32) * 0xD6E8FEB86659FD93U;
    return bits ^ bits >> 32;
}

size_t width_of(kv_dtype dtype)
{
    return dtype == KV_F32 ? 4 : dtype == KV_F16 || dtype == KV_BF16 ? 2 : 1;
}

/* Five random bits choose a sign, one of four exponents around 0, and two bits of mantissa. */
static uint64_t convertible_value(kv_dtype dtype, uint64_t bits)
{
    static const int mantissa_bits[] = {
        [KV_F32] = 23, [KV_F16] = 10, [KV_BF16] = 7, [KV_FP8_E4M3] = 3, [KV_FP8_E5M2] = 2, [KV_INT8] = 2};
    int sign_bit = 8 * (int)width_of(dtype) - 1;
    int mantissa = mantissa_bits[dtype];
    uint64_t bias = (1U << (sign_bit - mantissa - 1)) - 1;
    return (bits & 1) << sign_bit | (bias - 2 + (bits >> 1 & 3)) << mantissa |
           (bits >> 3 & 3) << (mantissa - 2);
}

static const char *random_values(kv_dtype dtype, bool convertible)
{
    static char *made[KV_INT8 + 1][2];
    char **values = &made[dtype][convertible];
    if (*values)
        return *values;
    *values = allocate(STARTS + LONGEST_ROW, width_of(dtype));
    for (size_t i = 0; i < STARTS + LONGEST_ROW; i++) {
        uint64_t value = convertible ? convertible_value(dtype, scramble(i + 1)) : scramble(i + 1);
        memcpy(*values + i * width_of(dtype), &value, width_of(dtype));
    }
    return *values;
}

static const char *expected_row(const struct content *content, kv_dtype dtype, kv_role role, uint64_t address)
{
    static float ones[LONGEST_ROW];
    for (size_t i = 0; !ones[LONGEST_ROW - 1]; i++)
        ones[i] = 1;
    if (role >= KV_KEY_SCALE && content->convertible)
        return (const char *)ones;
    return random_values(dtype, content->convertible) +
           scramble(address ^ scramble(content->seed)) % STARTS * width_of(dtype);
}

static void visit_row(struct walk *walk, const kv_plane_info *plane, char *row, const char *expected)
{
    size_t width = width_of(plane->dtype);
    if (walk->writes)
        memcpy(row, expected, plane->dim * width);
    else if (memcmp(row, expected, plane->dim * width) != 0)
        for (size_t i = 0; i < plane->dim; i++)
            walk->wrong += memcmp(row + i * width, expected + i * width, width) != 0;
}

/* Page by page and head by head, which is the order in memory more often than not. */
static void visit_page(struct walk *walk, const kv_plane_info *plane, kv_role role, uint64_t address,
                       const kv_pages_info *table, uint64_t index, const uint32_t *pages)
{
    char *page = (char *)plane->base + pages[index] * plane->page_stride;
    char *next_page = (char *)plane->base + pages[index + (index + 1 < table->count)] * plane->page_stride;
    for (uint64_t head = 0; head < plane->heads; head++)
        for (uint64_t n = 0, slot = (table->first_block + index) * walk->block; n < walk->block;
             n++, slot++) {
            int64_t offset = (int64_t)head * plane->head_stride + (int64_t)n * plane->token_stride;
            uint64_t token = walk->hands == 1 ? slot
                                              : (slot / walk->run * walk->hands + walk->hand) * walk->run +
                                                    slot % walk->run;
            for (size_t ahead = 0; ahead < plane->dim * width_of(plane->dtype); ahead += 64)
                __builtin_prefetch(next_page + offset + ahead, 0, 2);
            if (token >= table->first_token && token < table->tokens)
                visit_row(walk, plane, page + offset,
                          expected_row(walk->content, plane->dtype, role,
                                       address | (plane->first_head + head) << 32 | token));
        }
}

static void visit_plane(struct walk *walk, uint64_t layer, kv_role role, const kv_pages_info *table,
                        const uint32_t *pages)
{
    kv_plane_info plane = {.size = sizeof plane};
    if (kv_pool_get_plane(walk->content->pool, (uint32_t)layer, role, &plane) == KV_NOT_FOUND)
        return;
    if (walk->content->mirror)
        plane.base = walk->content->mirror + ((char *)plane.base - (char *)walk->content->memory.base);
    for (uint64_t index = 0; index < table->count; index++)
        visit_page(walk, &plane, role, layer << 48 | (uint64_t)role << 44, table, index, pages);
}

static void visit_layer(struct walk *walk, uint32_t layer)
{
    const struct content *content = walk->content;
    kv_plane_info held = {.size = sizeof held};
    kv_pages_info table = {.size = sizeof table};
    if (kv_pool_get_plane(content->pool, layer, KV_KEY, &held) == KV_NOT_FOUND)
        return;
    exit_on_failure(kv_seq_get_pages(content->pool, content->id, layer, NULL, 0, &table));
    uint32_t *pages = allocate(table.count, sizeof *pages);
    exit_on_failure(kv_seq_get_pages(content->pool, content->id, layer, pages, table.count, &table));
    for (kv_role role = KV_KEY; role <= KV_INDEXER_SCALE; role++)
        visit_plane(walk, layer, role, &table, pages);
    free(pages);
}

kv_layout *copy_of_layout(const kv_layout *layout)
{
    kv_layout *copy = NULL;
    exit_on_failure(kv_layout_create(&(kv_layout_options){sizeof(kv_layout_options), .base = layout}, &copy));
    return copy;
}

int64_t layout_field(const kv_layout *layout, const char *path, int64_t fallback)
{
    kv_descriptor *descriptor = NULL;
    exit_on_failure(kv_layout_describe(layout, NULL, &descriptor));
    kv_descriptor_get_integer(descriptor, path, &fallback);
    kv_descriptor_free(descriptor);
    return fallback;
}

static uint64_t visit_all(const struct content *content, bool writes)
{
    const kv_layout *layout = content->layout;
    struct walk walk = {.content = content, .writes = writes};
    walk.block = layout_field(layout, "cache.tokens_per_block", 1);
    walk.hands = layout_field(layout, "cache.parallel.cp", 1);
    walk.hand = content->rank / layout_field(layout, "cache.parallel.tp", 1) % walk.hands;
    walk.run = layout_field(layout, "cache.parallel.cp_interleave", (int64_t)walk.block);
    for (uint32_t layer = 0; layer < kv_layout_layers(layout); layer++)
        visit_layer(&walk, layer);
    return walk.wrong;
}

void write_content(const struct content *content)
{
    visit_all(content, true);
}

uint64_t check_content(const struct content *content)
{
    return visit_all(content, false);
}

static const char *filler_id(char id[ID_BYTES], uint64_t index)
{
    snprintf(id, ID_BYTES, "filler-%" PRIu64, index);
    return id;
}

/* Takes the pages one by one, each with a sequence of its own, and gives them back in random order. */
void shuffle_pages(kv_pool *pool, const kv_layout *layout, uint64_t seed)
{
    uint64_t total;
    uint64_t used;
    kv_pool_get_usage(pool, &total, &used);
    uint64_t round =
        layout_field(layout, "cache.parallel.cp", 1) * layout_field(layout, "cache.tokens_per_block", 1);

    char id[ID_BYTES];
    uint64_t *order = allocate(total, sizeof *order);
    uint64_t count = 0;
    for (; count < total && kv_seq_create(pool, filler_id(id, count), round, NULL) == KV_OK; count++) {
        uint64_t place = scramble(scramble(seed) + count) % (count + 1);
        order[count] = order[place];
        order[place] = count;
    }
    for (uint64_t i = 0; i < count; i++)
        exit_on_failure(kv_seq_remove(pool, filler_id(id, order[i]), NULL));
    free(order);
}
