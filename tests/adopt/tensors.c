#include "adopt/tensors.h"

#include "cpu/kernels.h"
#include "layout/dtype.h"

void choose_plain_split(struct stepper *stepper, const struct story_model *model)
{
    *stepper = (struct stepper){.model = model};
    stepper->served.pool = (struct naive_pool){.dtype = KV_F32,
                                               4,
                                               "blkhn",
                                               .tp = 2,
                                               .pp = 1,
                                               .cp = 1,
                                               .interleave = 4,
                                               .dp_size = 1,
                                               .stages = {model->depth}};
}

static void shuffle(uint32_t *items, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        uint32_t other = random_below(i + 1);
        items[i] = items[other];
        items[other] = i;
    }
}

/* Its base is an offset for now. */
static void add_array(struct rank_tensors *rank, kv_adopted_array array, struct shape_of_array shape,
                      uint32_t rows)
{
    int64_t width = kv_dtype_bytes(shape.dtype);
    int64_t *strides[] = {&array.block_stride, &array.head_stride, &array.token_stride};
    const uint32_t counts[] = {BLOCKS, shape.heads, rows};
    uint32_t order[3] = {0};
    shuffle(order, 3);
    int64_t span = shape.dim * width;
    for (int i = 0; i < 3; i++) {
        *strides[order[i]] = span + width * PICK(0, 0, 1, 8);
        span = *strides[order[i]] * counts[order[i]];
    }
    rank->bytes += -rank->bytes % 16 + (uint64_t)width * PICK(0, 0, 1, 3);
    array.base = (void *)(uintptr_t)rank->bytes;
    rank->bytes += (uint64_t)span;
    assert_true(rank->count < MOST_ARRAYS);
    rank->arrays[rank->count] = array;
    rank->shapes[rank->count++] = shape;
}

/* The small pool through which the memory is reached also tells what the rank holds. An allocator may give
 * each array a lower address than the last. */
static void allocate_rank(struct tensors *tensors, struct rank_tensors *rank)
{
    const struct story_model *model = tensors->stepper.model;
    bool descends = random_below(2);
    for (uint32_t turn = 0; turn < 2 * model->count; turn++) {
        uint32_t place = descends ? 2 * model->count - 1 - turn : turn;
        uint32_t index = place / 2;
        kv_role role = place % 2 ? KV_VALUE : KV_KEY;
        const struct cache *cache = &model->caches[index];
        kv_plane_info plane = {.size = sizeof plane};
        if (kv_pool_get_plane(rank->device, cache->name, role, &plane) == KV_OK)
            add_array(rank,
                      (kv_adopted_array){sizeof(kv_adopted_array), cache->name, role, .blocks = BLOCKS,
                                         .table = index % tensors->table_count},
                      (struct shape_of_array){cache, plane.dtype, plane.first_head, plane.heads, plane.dim},
                      (uint32_t)plane.page_tokens);
    }
    rank->memory = borrow_memory(rank->device, ++rank->bytes);
    char *poison = memset(zeroed(rank->bytes), POISON, rank->bytes);
    write_memory(rank->device, rank->memory, poison, rank->bytes);
    free(poison);
    for (size_t i = 0; i < rank->count; i++)
        rank->arrays[i].base = rank->memory + (uintptr_t)rank->arrays[i].base;
}

void tensors_start(struct tensors *tensors, const char *name)
{
    struct naive_pool *split = &tensors->stepper.served.pool;
    split->layout = stepper_layout(&tensors->stepper);
    split->rank_count = kv_layout_ranks(split->layout);
    for (uint32_t table = 0; table < tensors->table_count; table++) {
        shuffle(tensors->blocks[table], BLOCKS);
        tensors->tables[table] = (kv_block_table){tensors->blocks[table], BLOCKS};
    }
    for (uint32_t number = 0; number < split->rank_count; number++) {
        struct rank_tensors *rank = memset(&tensors->ranks[number], 0, sizeof *rank);
        kv_capacity capacity = {sizeof capacity, .tokens = 1, .staging_bytes = 4 << 20};
        kv_pool_options options = {sizeof options, &capacity, split->device ? split->device : test_device(),
                                   number, .threads = 1};
        assert_ok(kv_pool_create(split->layout, &options, &rank->device));
        allocate_rank(tensors, rank);
        capacity.tokens = 0;
        kv_adoption adoption = {sizeof adoption, tensors->flags, rank->arrays, rank->count};
        assert_ok(kv_pool_adopt(split->layout, &adoption, &options, &split->ranks[number]));
    }
    start_servers(&tensors->stepper.served, (kv_server_options){.name = name});
    stepper_hire(&tensors->stepper, name);
}

void tensors_stop(struct tensors *tensors)
{
    uint32_t ranks = tensors->stepper.served.pool.rank_count;
    stepper_stop(&tensors->stepper);
    for (const struct rank_tensors *rank = tensors->ranks; rank < tensors->ranks + ranks; rank++) {
        return_memory(rank->device, rank->memory);
        kv_pool_destroy(rank->device);
    }
}

void tensors_bind(const struct tensors *tensors, const char *id, const struct story *story, void *stream)
{
    kv_seq_blocks blocks = tensors_blocks(tensors, story);
    kv_seq_options options = options_of(story);
    EACH_ENGINE (engine, &tensors->stepper)
        assert_ok(kv_seq_bind(engine->pool, id, &blocks, &options, stream));
}

static bool is_retained(const struct story *story, const struct cache *cache, uint32_t position)
{
    return cache->kind != SELF_CACHE || position < story->sinks ||
           (position >= story->sinks + story->evicted &&
            (!cache->window || position + cache->window >= story->tokens));
}

struct painting {
    const struct tensors *tensors;
    const struct story *story;
    uint32_t rank;
    uint32_t first_token;
    char *image;
};

static void paint_array(const struct painting *painting, const kv_adopted_array *array,
                        struct shape_of_array shape)
{
    const struct naive_pool *split = &painting->tensors->stepper.served.pool;
    const struct cache *cache = shape.cache;
    uint32_t block = cache->kind == STATE_CACHE ? cache->rows : split->block;
    char *base = painting->image + ((char *)array->base - painting->tensors->ranks[painting->rank].memory);
    for (uint32_t position = 0, slots = 0; position < story_length(painting->story, cache); position++) {
        if (cache->kind != STATE_CACHE &&
            position / split->interleave % split->cp != painting->rank / split->tp % split->cp)
            continue;
        uint32_t slot = slots++;
        if (!is_retained(painting->story, cache, position) ||
            (cache->kind == SELF_CACHE && position < painting->first_token))
            continue;
        char *rows = base + painting->tensors->blocks[array->table][slot / block] * array->block_stride +
                     slot % block * array->token_stride;
        uint64_t word = story_word(painting->story, cache, position);
        for (uint32_t head = 0; head < shape.heads; head++) {
            float values[64];
            for (uint32_t dim = 0; dim < shape.dim; dim++)
                values[dim] = value_of(word, cache, array->role, shape.first_head + head, dim);
            kv_cpu_portable.narrow(shape.dtype, values, rows + head * array->head_stride, shape.dim, 1);
        }
    }
}

static char *paint(const struct tensors *tensors, uint32_t number, const struct story *story,
                   uint32_t first_token)
{
    const struct rank_tensors *rank = &tensors->ranks[number];
    struct painting painting = {tensors, story, number, first_token,
                                memset(zeroed(rank->bytes), POISON, rank->bytes)};
    for (size_t i = 0; naive_is_in_group(&tensors->stepper.served.pool, number) && i < rank->count; i++)
        paint_array(&painting, &rank->arrays[i], rank->shapes[i]);
    return painting.image;
}

void tensors_write(const struct tensors *tensors, const struct story *story)
{
    for (uint32_t number = 0; number < tensors->stepper.served.pool.rank_count; number++) {
        const struct rank_tensors *rank = &tensors->ranks[number];
        char *image = paint(tensors, number, story, 0);
        write_memory(rank->device, rank->memory, image, rank->bytes);
        free(image);
    }
}

void tensors_check(const struct tensors *tensors, const struct story *story, uint32_t first_token)
{
    for (uint32_t number = 0; number < tensors->stepper.served.pool.rank_count; number++) {
        const struct rank_tensors *rank = &tensors->ranks[number];
        char *wanted = paint(tensors, number, story, first_token);
        char *found = zeroed(rank->bytes);
        read_memory(rank->device, found, rank->memory, rank->bytes);
        bool same = memcmp(found, wanted, rank->bytes) == 0;
        free(wanted);
        free(found);
        if (!same)
            fail_msg("rank %u has wrong bytes", number);
    }
}

void tensors_await_release(const struct tensors *tensors, const char *id)
{
    const struct naive_pool *split = &tensors->stepper.served.pool;
    for (uint32_t rank = 0; rank < split->rank_count; rank++)
        assert_ok(kv_seq_wait_released(split->ranks[rank], id, 30));
}
