/* Makes a pool's `lora` from those of its ranks. Memory adds up. Tasks, requests and events are the same ones
 * on every rank, so the highest count stands for all. */
#include "base/json_fields.h"
#include "transfer/tasks.h"

enum rule { SUM, HIGHEST, ANY, ALL, UNION };

struct field {
    const char *key;
    enum rule rule;
};

static const char *const tiers[] = {"host", "device"};

static const struct field tier_fields[] = {
    {"bytes", SUM},      {"pages", SUM},         {"free_pages", SUM},
    {"idle_pages", SUM}, {"tasks", HIGHEST},     {"hits", HIGHEST},
    {"loads", HIGHEST},  {"evictions", HIGHEST}, {0},
};

static const struct field task_fields[] = {
    {"pages", SUM},
    {"bytes", SUM},
    {"rank", HIGHEST},
    {"modules", UNION},
    {"pinned", ANY},
    {"loading", ANY},
    {"on_device", ALL},
    {"active_requests", HIGHEST},
    {"paused_requests", HIGHEST},
    {0},
};

static bool contains(const json_t *list, const json_t *value)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_equal(json_array_get(list, i), value))
            return true;
    return false;
}

static json_t *united(json_t *first, const json_t *second)
{
    json_t *both = json_copy(first);
    for (size_t i = 0; i < json_array_size(second); i++)
        if (!contains(first, json_array_get(second, i)))
            both = kv_json_pushed(both, json_incref(json_array_get(second, i)));
    return both;
}

static json_t *combined(enum rule rule, json_t *first, const json_t *second)
{
    uint64_t a = (uint64_t)json_integer_value(first);
    uint64_t b = (uint64_t)json_integer_value(second);
    switch (rule) {
    case SUM:
        return json_integer((json_int_t)kv_min(kv_add(a, b), INT64_MAX));
    case HIGHEST:
        return json_integer((json_int_t)kv_max(a, b));
    case ANY:
        return json_boolean(json_is_true(first) || json_is_true(second));
    case ALL:
        return json_boolean(json_is_true(first) && json_is_true(second));
    default:
        return united(first, second);
    }
}

/* Consumes `sum`, and leaves `part` alone. */
static json_t *added(json_t *sum, const json_t *part, const struct field *fields)
{
    for (; fields->key; fields++) {
        json_t *so_far = json_object_get(sum, fields->key);
        const json_t *more = json_object_get(part, fields->key);
        if (so_far && more)
            sum = kv_json_with(sum, fields->key, combined(fields->rule, so_far, more));
    }
    return sum;
}

static json_t *with_tier(json_t *lora, const json_t *ranks, const char *name)
{
    json_t *first = json_object_get(json_array_get(ranks, 0), name);
    if (!first)
        return lora;
    json_t *sum = json_copy(first);
    for (size_t rank = 1; rank < json_array_size(ranks); rank++)
        sum = added(sum, json_object_get(json_array_get(ranks, rank), name), tier_fields);
    return kv_json_with(lora, name, sum);
}

static json_t *tiers_of_each(const json_t *ranks)
{
    json_t *list = json_array();
    for (size_t rank = 0; rank < json_array_size(ranks); rank++) {
        const json_t *part = json_array_get(ranks, rank);
        list = kv_json_pushed(list, json_pack("{sO*sO*}", tiers[0], json_object_get(part, tiers[0]), tiers[1],
                                              json_object_get(part, tiers[1])));
    }
    return list;
}

static json_t *with_rank_among(json_t *task, const char *key, size_t rank)
{
    json_t *list = json_object_get(task, key);
    return kv_json_with(
        task, key, kv_json_pushed(list ? json_incref(list) : json_array(), json_integer((json_int_t)rank)));
}

/* `entries` has each rank's entry for the task, or null. */
static json_t *sum_task(const json_t *entries)
{
    size_t first = 0;
    while (json_is_null(json_array_get(entries, first)))
        first++;
    json_t *task = json_copy(json_array_get(entries, first));
    for (size_t rank = 0; rank < json_array_size(entries); rank++) {
        const json_t *entry = json_array_get(entries, rank);
        const json_t *hash = kv_json_field(entry, "hash");
        const json_t *ours = kv_json_field(task, "hash");
        if (json_is_null(entry))
            task = kv_json_with(with_rank_among(task, "missing_ranks", rank), "on_device", json_false());
        else if (json_string_length(hash) && json_string_length(ours) && !json_equal(hash, ours))
            task = with_rank_among(task, "differing_ranks", rank);
        if (rank > first)
            task = added(task, entry, task_fields);
    }
    return task;
}

/* Gives an object that has for each id the entries that sum_task takes. */
static json_t *group_by_id(const json_t *ranks)
{
    json_t *nobody = json_array();
    for (size_t rank = 0; rank < json_array_size(ranks); rank++)
        nobody = kv_json_pushed(nobody, json_null());
    json_t *by_id = json_object();
    for (size_t rank = 0; rank < json_array_size(ranks); rank++) {
        size_t i;
        json_t *entry;
        json_array_foreach (json_object_get(json_array_get(ranks, rank), "tasks"), i, entry) {
            const char *id = json_string_value(json_object_get(entry, "id"));
            if (!json_object_get(by_id, id))
                by_id = kv_json_with(by_id, id, json_copy(nobody));
            json_array_set(json_object_get(by_id, id), rank, entry);
        }
    }
    json_decref(nobody);
    return by_id;
}

static json_t *sum_tasks(const json_t *ranks)
{
    json_t *by_id = group_by_id(ranks);
    json_t *tasks = by_id ? json_array() : NULL;
    for (void *at = json_object_iter(by_id); at; at = json_object_iter_next(by_id, at))
        tasks = kv_json_pushed(tasks, sum_task(json_object_iter_value(at)));
    json_decref(by_id);
    return tasks;
}

json_t *kv_lora_sum(const json_t *ranks)
{
    const json_t *first = json_array_get(ranks, 0);
    json_t *lora = kv_json_with(json_object(), "model", json_incref(json_object_get(first, "model")));
    for (size_t i = 0; i < KV_COUNT(tiers); i++)
        lora = with_tier(lora, ranks, tiers[i]);
    lora = kv_json_with(lora, "ranks", tiers_of_each(ranks));
    return json_object_get(first, "tasks") ? kv_json_with(lora, "tasks", sum_tasks(ranks)) : lora;
}
