/* Mutates a tree and not its text, of which most changes would end in the JSON library. Coverage cannot lead
 * to keys that are looked up by their hashes, so this learns the ones that the code asks for. */
#include "fuzz/fuzz.h"

#include <stdlib.h>
#include <string.h>

#define MOST_PLACES 4096
#define KEY_SLOTS 1024
#define KEY_BYTES 48

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);
json_t *__real_json_object_get(const json_t *object, const char *key);
json_t *__wrap_json_object_get(const json_t *object, const char *key);

/* For each thread, of which only libFuzzer's own mutates. */
static _Thread_local char asked_keys[KEY_SLOTS][KEY_BYTES];

struct place {
    json_t *parent;
    const char *key; /* NULL in an array */
    size_t index;
    json_t *value;
};

static struct place places[MOST_PLACES];
static size_t place_count;
static unsigned state;

json_t *__wrap_json_object_get(const json_t *object, const char *key)
{
    size_t hash = 0;
    for (const char *at = key; at && *at; at++)
        hash = hash * 131 + (unsigned char)*at;
    if (key)
        strncpy(asked_keys[hash % KEY_SLOTS], key, KEY_BYTES - 1);
    return __real_json_object_get(object, key);
}

static size_t below(size_t limit)
{
    return (size_t)rand_r(&state) % limit;
}

static const char *asked_key(void)
{
    size_t slot = below(KEY_SLOTS);
    for (size_t tries = 0; tries < KEY_SLOTS && !*asked_keys[slot]; tries++)
        slot = (slot + 1) % KEY_SLOTS;
    return asked_keys[slot];
}

static void add_places(json_t *parent)
{
    const char *key;
    json_t *value;
    json_object_foreach (parent, key, value)
        if (place_count < MOST_PLACES)
            places[place_count++] = (struct place){parent, key, 0, value};
    for (size_t i = 0; i < json_array_size(parent) && place_count < MOST_PLACES; i++)
        places[place_count++] = (struct place){parent, NULL, i, json_array_get(parent, i)};
}

static json_t *edge_number(void)
{
    uint64_t power = (uint64_t)1 << below(64);
    return json_integer((json_int_t)(below(2) ? below(10) - 1 : power + below(3) - 1));
}

static json_t *changed_string(const char *text)
{
    char changed[320] = "";
    strncpy(changed, text ? text : "", sizeof changed - 1);
    changed[LLVMFuzzerMutate((uint8_t *)changed, strlen(changed), sizeof changed - 1)] = '\0';
    json_t *string = json_string(changed);
    return string ? string : json_string("\033[2J\xc2\x9b\xe2\x80\xae\"\\\n<&");
}

static json_t *new_value(const json_t *old)
{
    static const char *const constants[] = {"null", "true",   "false", "{}",  "[]",
                                            "0.5",  "-1e308", "1e308", "\"\""};
    switch (below(8)) {
    case 0:
        return json_loads(constants[below(COUNT(constants))], JSON_DECODE_ANY, NULL);
    case 1:
        return json_deep_copy(places[below(place_count)].value);
    case 2:
        return json_pack("[o]", json_deep_copy(old));
    case 3:
        return json_string(asked_key());
    default:
        return json_is_string(old) ? changed_string(json_string_value(old)) : edge_number();
    }
}

static void put_beside(struct place place)
{
    json_t *value = below(2) ? json_deep_copy(place.value) : new_value(NULL);
    json_t *key = below(4) ? json_string(asked_key()) : changed_string(place.key);
    if (place.key)
        json_object_set_new(place.parent, json_string_value(key), value);
    else
        json_array_insert_new(place.parent, place.index, value);
    json_decref(key);
}

static void mutate_tree(json_t *root)
{
    place_count = 0;
    add_places(root);
    for (size_t i = 0; i < place_count; i++)
        add_places(places[i].value);
    if (!place_count)
        return;

    struct place place = places[below(place_count)];
    size_t way = below(8);
    if (way == 0)
        (void)(place.key ? json_object_del(place.parent, place.key)
                         : json_array_remove(place.parent, place.index));
    else if (way < 4)
        put_beside(place);
    else if (place.key)
        json_object_set_new(place.parent, place.key, new_value(place.value));
    else
        json_array_set_new(place.parent, place.index, new_value(place.value));
}

static struct input choose_member(struct input rest)
{
    struct input chosen = rest;
    struct member member;
    for (size_t seen = 1; take_member(&rest, &member); seen++)
        chosen = below(seen) ? chosen : member.contents;
    return chosen;
}

size_t mutate_json(uint8_t *data, size_t size, size_t most, unsigned seed)
{
    state = seed;
    struct input old = choose_member((struct input){(const char *)data, size});
    json_error_t end;
    json_t *root = json_loadb(old.at, old.count, JSON_DISABLE_EOF_CHECK, &end);
    if (!root)
        return 0;
    mutate_tree(root);

    size_t first = (size_t)(old.at - (const char *)data);
    size_t after = size - first - (size_t)end.position;
    size_t length = json_dumpb(root, NULL, 0, JSON_COMPACT);
    bool fits = first + length + after <= most;
    if (fits) {
        memmove(data + first + length, data + size - after, after);
        json_dumpb(root, (char *)data + first, length, JSON_COMPACT);
    }
    json_decref(root);
    return fits ? first + length + after : 0;
}
