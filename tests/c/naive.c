#include "naive.h"

#include "cpu/kernels.h"
#include "formats.h"
#include "pool/pool.h"

#include <stdio.h>

#define POISON 0xA5
#define LONGEST_ROW 1024

static const char *const dtype_names[] = {"", "f32", "f16", "bf16", "fp8_e4m3", "fp8_e5m2", "int8"};
static const uint32_t widths[] = {0, 4, 2, 2, 1, 1, 1};

static struct naive_layer random_layer(void)
{
    struct naive_layer layer = {.heads = PICK(1, 2, 3, 4, 6, 8, 12), .key_dim = PICK(1, 8, 20, 64, 96, 256)};
    layer.value_dim = PICK(layer.key_dim, layer.key_dim, layer.key_dim, 0, 24);
    layer.window = PICK(0, 0, 0, 1, 7, 32, 100);
    if (random_below(4) == 0) {
        layer = (struct naive_layer){true, 1, PICK(40, 576), 0, layer.window, PICK(0, 32, 128), 0};
        layer.quant_block = layer.indexer_dim ? PICK(0, 16, 32) : 0;
    }
    return layer;
}

struct naive_model naive_random_model(void)
{
    struct naive_model model = {.layer_count = 1 + random_below(7), .seed = random_bits()};
    model.tokens = PICK(0, 1, 2, 64, 1 + random_below(200), 1 + random_below(200), 1 + random_below(200));
    model.dtype = 1 + random_below(KV_INT8);

    const struct naive_layer kinds[] = {random_layer(), random_layer(), {0}};
    uint32_t variety = 1 + random_below(COUNT(kinds));
    for (uint32_t i = 0; i < model.layer_count; i++)
        model.layers[i] = kinds[random_below(variety)];
    model.layers[random_below(model.layer_count)] = kinds[0];
    return model;
}

static bool heads_divide(const struct naive_model *model, uint32_t ranks)
{
    for (uint32_t i = 0; i < model->layer_count; i++) {
        uint32_t heads = model->layers[i].heads;
        if (heads && heads % ranks && ranks % heads)
            return false;
    }
    return true;
}

struct naive_pool naive_random_split(const struct naive_model *model, kv_dtype dtype, uint32_t most_ranks)
{
    struct naive_pool pool = {
        .model = model, .dtype = dtype, .block = PICK(1, 3, 4, 16, 24, 64, 1000), .order = "blkhn"};
    do {
        pool.dp_size = PICK(1, 1, 1, 2, 3);
        pool.tp = pool.dp_size * PICK(1, 2, 3, 4, 6, 8, 12);
        pool.pp = PICK(1, 1, 2, 3);
        pool.cp = PICK(1, 1, 2, 3, 4);
    } while (pool.tp * pool.pp * pool.cp > most_ranks || !heads_divide(model, pool.tp / pool.dp_size));
    pool.dp_rank = random_below(pool.dp_size);
    pool.interleave = PICK(pool.block, pool.block, 1, 2, 5, 48);

    for (uint32_t i = 0; i < model->layer_count; i++)
        pool.stages[random_below(pool.pp)]++;
    for (uint32_t i = random_below(3) ? 4 : 0; i > 0; i--) {
        uint32_t other = random_below(i + 1);
        char axis = pool.order[i];
        pool.order[i] = pool.order[other];
        pool.order[other] = axis;
    }
    return pool;
}

static void write_layout(struct naive_pool *pool)
{
    FILE *text = fmemopen(pool->text, sizeof pool->text, "w");
    fprintf(text, "{'dtype': '%s', 'tokens_per_block': %u, 'order': '%s', 'layers': [",
            dtype_names[pool->dtype], pool->block, pool->order);
    for (uint32_t i = 0; i < pool->model->layer_count; i++) {
        const struct naive_layer *layer = &pool->model->layers[i];
        fprintf(text,
                "%s{'kind': '%s', 'kv_heads': %u, 'head_dim': %u, 'value_dim': %u, 'window': %u, "
                "'indexer_dim': %u, "
                "'indexer_quant_block': %u}",
                i ? ", " : "",
                !layer->heads ? "none"
                : layer->mla  ? "mla"
                              : "attention",
                layer->heads, layer->key_dim, layer->value_dim, layer->window, layer->indexer_dim,
                layer->quant_block);
    }
    fprintf(text,
            "], 'parallel': {'tp': %u, 'cp': %u, 'cp_interleave': %u, 'attention_dp': %s, 'dp_size': %u, "
            "'dp_rank': %u, "
            "'layers_per_pp': [",
            pool->tp, pool->cp, pool->interleave, pool->dp_size > 1 ? "true" : "false", pool->dp_size,
            pool->dp_rank);
    for (uint32_t stage = 0; stage < pool->pp; stage++)
        fprintf(text, "%s%u", stage ? ", " : "", pool->stages[stage]);
    fprintf(text, "]}}");
    fclose(text);
}

static void shuffle_free_pages(struct kv_pages *pages)
{
    for (uint32_t i = pages->free_count; i > 1; i--) {
        uint32_t other = random_below(i);
        uint32_t page = pages->free[i - 1];
        pages->free[i - 1] = pages->free[other];
        pages->free[other] = page;
    }
}

void naive_create(struct naive_pool *pool, uint32_t copies)
{
    write_layout(pool);
    pool->layout = layout_of("%s", pool->text);
    pool->rank_count = pool->tp * pool->pp * pool->cp;
    uint32_t rounds = pool->model->tokens / (pool->cp * pool->interleave) + 1;
    pool->pages = copies * (rounds * pool->interleave / pool->block + 1);

    /* The number of tokens at which the first CP rank needs its last slot. */
    uint64_t last = (uint64_t)pool->pages * pool->block - 1;
    kv_capacity capacity = {sizeof capacity, .tokens = last / pool->interleave * pool->interleave * pool->cp +
                                                       last % pool->interleave + 1};
    capacity.staging_bytes = pool->staging_bytes;
    for (uint32_t rank = 0; rank < pool->rank_count; rank++) {
        kv_pool_options options = {sizeof options, &capacity,     pool->device ? pool->device : test_device(),
                                   rank,           PICK(1, 1, 3), .multiprocessors = PICK(0, UINT32_MAX)};
        assert_ok(kv_pool_create(pool->layout, &options, &pool->ranks[rank]));
        kv_pool *created = pool->ranks[rank];
        fill_memory(created, POISON);
        for (uint32_t group = 0; group < KV_MAX_GROUPS; group++)
            shuffle_free_pages(&created->pages[group]);
    }
}

void naive_destroy(struct naive_pool *pool)
{
    for (uint32_t rank = 0; rank < pool->rank_count; rank++)
        kv_pool_destroy(pool->ranks[rank]);
    kv_layout_free(pool->layout);
}

/* The parts of a layer are 0 for keys, 1 for values and 2 for the indexer. Each has a row and its scales. */
static kv_dtype dtype_of_part(const struct naive_layer *layer, kv_dtype dtype, int part)
{
    return part == 2 && layer->quant_block ? KV_FP8_E4M3 : dtype;
}

static uint32_t dim_of_part(const struct naive_layer *layer, int part)
{
    return part == 0 ? layer->key_dim : part == 1 ? layer->value_dim : layer->indexer_dim;
}

static uint32_t bytes_of_part(const struct naive_layer *layer, kv_dtype dtype, int part, bool scales)
{
    uint32_t dim = dim_of_part(layer, part);
    if (!scales)
        return dim * widths[dtype_of_part(layer, dtype, part)];
    if (part == 2 && layer->quant_block)
        return 4 * dim / layer->quant_block;
    return dim && widths[dtype] == 1 ? 4 : 0;
}

struct place {
    uint32_t layer;
    int part;
    uint32_t head;
    uint32_t token;
};

struct row {
    char values[4 * LONGEST_ROW];
    float scales[LONGEST_ROW / 16];
};

/* Any bits at all, infinities and NaNs too; converted by the portable kernels, which have tests of their own.
 */
static void expected_row(const struct naive_pool *pool, struct place place, struct row *row)
{
    const struct naive_layer *layer = &pool->model->layers[place.layer];
    uint64_t state = scramble(pool->model->seed +
                              ((place.layer * 3ULL + place.part) * 64 + place.head) * 1000003 + place.token);
    for (uint32_t i = 0; i < bytes_of_part(layer, pool->model->dtype, place.part, false); i += sizeof state) {
        state = scramble(state);
        memcpy(row->values + i, &state, sizeof state);
    }
    for (uint32_t i = 0; i < 8; i++)
        row->scales[i] = (float)(1 + (state >> 8 * i & 255)) / 37;

    kv_dtype from = dtype_of_part(layer, pool->model->dtype, place.part);
    kv_dtype to = dtype_of_part(layer, pool->dtype, place.part);
    uint32_t dim = dim_of_part(layer, place.part);
    float wide[LONGEST_ROW];
    if (from == to)
        return;
    kv_cpu_portable.widen(from, row->values, wide, dim, row->scales[0]);
    if (widths[to] == 1)
        row->scales[0] = kv_scale_for(to, kv_cpu_portable.peak(wide, dim));
    kv_cpu_portable.narrow(to, wide, row->values, dim, row->scales[0]);
}

struct rank {
    const struct naive_pool *pool;
    uint32_t first_layer;
    uint32_t end_layer;
    uint32_t splitters; /* of a layer's heads */
    uint32_t splitter;
    uint32_t hand;
};

static struct rank rank_of(const struct naive_pool *pool, uint32_t number)
{
    struct rank rank = {pool, .splitters = pool->tp / pool->dp_size, .hand = number / pool->tp % pool->cp};
    for (uint32_t stage = 0; stage <= number / pool->tp / pool->cp; stage++) {
        rank.first_layer = rank.end_layer;
        rank.end_layer += pool->stages[stage];
    }
    rank.splitter = number % pool->tp % rank.splitters;
    return rank;
}

static uint32_t local_heads(const struct rank *rank, const struct naive_layer *layer)
{
    return layer->heads > rank->splitters ? layer->heads / rank->splitters : 1;
}

static uint32_t count_alike(const struct naive_model *model, uint32_t layer, uint32_t first, uint32_t end)
{
    uint32_t count = 0;
    for (uint32_t i = first; i < end; i++)
        count += memcmp(&model->layers[i], &model->layers[layer], sizeof *model->layers) == 0;
    return count;
}

/* The bytes of the rows that come before a given one in an array, which has two halves along k. */
static uint64_t bytes_before(const char *order, const uint64_t size[128], const uint64_t index[128],
                             const uint64_t halves[2])
{
    uint64_t bytes = 0;
    for (const char *axis = order; *axis; axis++) {
        uint64_t rows = 1;
        for (const char *inner = axis + 1; *inner; inner++)
            rows *= *inner == 'k' ? 1 : size[(int)*inner];
        uint64_t row = *axis == 'k'        ? halves[0]
                       : strchr(axis, 'k') ? halves[0] + halves[1]
                                           : halves[index['k']];
        bytes += index[(int)*axis] * rows * row;
    }
    return bytes;
}

/* A group's arrays are: keys with values, their scales, the indexer, its scales. */
static uint64_t array_start(const struct rank *rank, uint32_t layer, int wanted)
{
    const struct naive_pool *pool = rank->pool;
    const struct naive_model *model = pool->model;
    uint64_t start = 0;
    for (uint32_t first = 0;; first++) {
        const struct naive_layer *kind = &model->layers[first];
        if (!kind->heads || count_alike(model, first, 0, first))
            continue;
        uint64_t rows = (uint64_t)pool->pages * pool->block * local_heads(rank, kind) *
                        count_alike(model, first, rank->first_layer, rank->end_layer);
        for (int array = 0; array < 4; array++) {
            if (array == wanted && count_alike(model, layer, first, first + 1))
                return start;
            uint64_t row = bytes_of_part(kind, pool->dtype, array & 2, array & 1) +
                           (array < 2 ? bytes_of_part(kind, pool->dtype, 1, array & 1) : 0);
            start += (rows * row + 4095) / 4096 * 4096;
        }
    }
}

/* Stores all the rows of one token of a layer; `index` has its page and its position. */
static uint64_t store_token(const struct rank *rank, struct place place, uint64_t index[128], char *memory)
{
    const struct naive_pool *pool = rank->pool;
    const struct naive_layer *layer = &pool->model->layers[place.layer];
    const uint64_t size[128] = {
        ['b'] = pool->pages,
        ['n'] = pool->block,
        ['h'] = local_heads(rank, layer),
        ['l'] = count_alike(pool->model, place.layer, rank->first_layer, rank->end_layer)};
    uint64_t source_bytes = 0;
    for (index['h'] = 0; index['h'] < size['h']; index['h']++)
        for (place.part = 0; place.part < 3; place.part++) {
            struct row row;
            place.head = rank->splitter * layer->heads / rank->splitters + (uint32_t)index['h'];
            index['k'] = place.part == 1;
            expected_row(pool, place, &row);
            for (int scales = 0; scales < 2; scales++) {
                const uint64_t halves[2] = {bytes_of_part(layer, pool->dtype, place.part & 2, scales),
                                            place.part < 2 ? bytes_of_part(layer, pool->dtype, 1, scales)
                                                           : 0};
                uint64_t offset = array_start(rank, place.layer, (place.part & 2) + scales) +
                                  bytes_before(pool->order, size, index, halves);
                if (halves[index['k']])
                    memcpy(memory + offset, scales ? (const char *)row.scales : row.values,
                           halves[index['k']]);
                source_bytes += bytes_of_part(layer, pool->model->dtype, place.part, scales);
            }
        }
    return source_bytes;
}

static uint64_t store_layer(const struct rank *rank, kv_pool *held, const char *id, uint32_t layer,
                            char *memory)
{
    const struct naive_pool *pool = rank->pool;
    uint32_t pages[512];
    kv_pages_info table = {.size = sizeof table};
    assert_ok(kv_seq_get_pages(held, id, layer, pages, COUNT(pages), &table));

    uint32_t window = pool->model->layers[layer].window;
    uint64_t index[128] = {['l'] = count_alike(pool->model, layer, rank->first_layer, layer)};
    uint64_t bytes = 0;
    uint64_t blocks = 0;
    for (uint32_t token = 0, slot = 0; token < pool->model->tokens; token++) {
        if (token / pool->interleave % pool->cp != rank->hand)
            continue;
        index['n'] = slot++ % pool->block;
        if (window && token + window < pool->model->tokens)
            continue;
        blocks += blocks == 0 || index['n'] == 0;
        index['b'] = pages[blocks - 1];
        bytes += store_token(rank, (struct place){layer, .token = token}, index, memory);
    }
    assert_int_equal(table.count, blocks);
    return bytes;
}

static uint64_t store_rank(const struct naive_pool *pool, uint32_t number, const char *id, char *memory)
{
    struct rank rank = rank_of(pool, number);
    uint64_t bytes = 0;
    for (uint32_t layer = rank.first_layer; layer < rank.end_layer; layer++)
        if (pool->model->layers[layer].heads && naive_is_in_group(pool, number))
            bytes += store_layer(&rank, pool->ranks[number], id, layer, memory);
    return bytes;
}

void naive_store(const struct naive_pool *pool, const char *id)
{
    for (uint32_t rank = 0; rank < pool->rank_count; rank++) {
        assert_ok(kv_seq_create(pool->ranks[rank], id, pool->model->tokens, NULL));
        char *bytes = open_memory(pool->ranks[rank]);
        store_rank(pool, rank, id, bytes);
        close_memory(pool->ranks[rank], bytes, true);
    }
}

void naive_write(const struct naive_pool *pool, const char *id)
{
    naive_store(pool, id);
    for (uint32_t rank = 0; rank < pool->rank_count; rank++)
        assert_ok(kv_seq_publish(pool->ranks[rank], id, NULL));
}

bool naive_is_in_group(const struct naive_pool *pool, uint32_t rank)
{
    return rank % pool->tp / (pool->tp / pool->dp_size) == pool->dp_rank;
}

void naive_reserve(const struct naive_pool *pool, const char *id)
{
    for (uint32_t rank = 0; rank < pool->rank_count; rank++)
        if (naive_is_in_group(pool, rank))
            assert_ok(kv_seq_create(pool->ranks[rank], id, pool->model->tokens, NULL));
}

/* The arrays of one rank, as [role][token][head][bytes]. */
static size_t make_arrays(const struct rank *rank, struct place first, uint32_t end, char *bytes,
                          kv_array arrays[6])
{
    const struct naive_layer *layer = &rank->pool->model->layers[first.layer];
    uint32_t heads = local_heads(rank, layer);
    size_t size = 0;
    for (int role = 0; role < 6; role++) {
        uint32_t row_bytes = bytes_of_part(layer, rank->pool->dtype, role % 3, role >= 3);
        arrays[role] = (kv_array){(void *)size, row_bytes, (int64_t)heads * row_bytes};
        for (struct place place = {first.layer, role % 3, 0, first.token}; row_bytes && place.token < end;
             place.token++)
            for (uint32_t head = 0;
                 head < heads && place.token / rank->pool->interleave % rank->pool->cp == rank->hand;
                 head++) {
                struct row row;
                place.head = rank->splitter * layer->heads / rank->splitters + head;
                expected_row(rank->pool, place, &row);
                memcpy(bytes + size, role >= 3 ? (const char *)row.scales : row.values, row_bytes);
                size += row_bytes;
            }
    }
    return size;
}

void naive_append(const struct naive_pool *pool, const char *id, uint32_t layer, uint32_t first, uint32_t end)
{
    char *bytes =
        zeroed((size_t)(end - first + 1) * pool->model->layers[layer].heads * 3 * sizeof(struct row));
    for (uint32_t number = 0; number < pool->rank_count && pool->model->layers[layer].heads; number++) {
        struct rank rank = rank_of(pool, number);
        if (layer < rank.first_layer || layer >= rank.end_layer || !naive_is_in_group(pool, number))
            continue;
        kv_array arrays[6];
        size_t size = make_arrays(&rank, (struct place){layer, .token = first}, end, bytes, arrays);
        char *placed = borrow_memory(pool->ranks[number], size + 1);
        write_memory(pool->ranks[number], placed, bytes, size + 1);
        for (int role = 0; role < 6; role++)
            arrays[role].base = placed + (size_t)arrays[role].base;
        kv_layer_rows rows = {sizeof rows, end - first, arrays, .count = 6};
        assert_ok(kv_seq_append(pool->ranks[number], id, layer, &rows, NULL));
        return_memory(pool->ranks[number], placed);
    }
    free(bytes);
}

uint64_t naive_check(const struct naive_pool *pool, const char *id, bool alone)
{
    uint64_t bytes = 0;
    for (uint32_t rank = 0; rank < pool->rank_count; rank++) {
        const kv_pool *held = pool->ranks[rank];
        size_t size = memory_of(held).bytes;
        /* The pages of other sequences may change meanwhile. */
        char *found = alone ? open_memory(held) : copy_of_memory(held);
        char *expected = alone ? memset(zeroed(size), POISON, size) : memcpy(zeroed(size), found, size);
        bytes += store_rank(pool, rank, id, expected);
        bool same = memcmp(expected, found, size) == 0;
        free(expected);
        close_memory(held, found, false);
        if (!same)
            fail_msg("rank %u holds wrong bytes of %u tokens in %s", rank, pool->model->tokens, pool->text);
    }
    return bytes;
}
