/* --watch: a pool again and again, with the rates between two looks. */
#include "inspect/inspect.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define KEEP_WATCHING (-1)
#define HOME_AND_CLEAR "\033[H\033[J"
#define SEQUENCES_ON_SCREEN 4
#define TRANSFERS_ON_SCREEN 8
#define TASKS_ON_SCREEN 4

struct watch {
    const char *name;
    kv_client *client;
    json_t *before; /* the pool part of the latest answer */
    double answered_at;
};

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static bool reader_leaves_within(double seconds)
{
    struct pollfd output = {.fd = STDOUT_FILENO};
    long long nanoseconds = seconds > 0 ? (long long)(seconds * 1e9) : 0;
    struct timespec pause = {nanoseconds / 1000000000, nanoseconds % 1000000000};
    return ppoll(&output, 1, &pause, NULL) > 0;
}

static void add_rate(json_t *rates, const char *key, const json_t *before, const json_t *after)
{
    char name[64];
    snprintf(name, sizeof name, "%s_per_second", key);
    double change = number_at(after, key) - number_at(before, key);
    if (json_object_get(before, key) && json_object_get(after, key))
        json_object_set_new(rates, name, json_real(change / number_at(rates, "seconds")));
}

static json_t *rates_between(const json_t *before, const json_t *after, double seconds)
{
    json_t *rates = json_pack("{sf}", "seconds", seconds);
    json_t *counters = json_object_get(after, "counters");
    add_rate(rates, "pages_used", before, after);
    for (void *at = json_object_iter(counters); at; at = json_object_iter_next(counters, at))
        add_rate(rates, json_object_iter_key(at), json_object_get(before, "counters"), counters);
    return rates;
}

/* Gives the number of entries cut off. */
static size_t shorten(json_t *list, size_t most)
{
    size_t count = json_array_size(list);
    while (json_array_size(list) > most)
        json_array_remove(list, json_array_size(list) - 1);
    return count - json_array_size(list);
}

/* Long lists would push the top off the screen. */
static void redraw(json_t *root)
{
    json_t *pool = json_object_get(root, "pool");
    size_t sequences = shorten(json_object_get(pool, "sequences"), SEQUENCES_ON_SCREEN);
    size_t transfers = shorten(json_object_get(pool, "transfers"), TRANSFERS_ON_SCREEN);
    size_t tasks = shorten(json_object_get(json_object_get(root, "lora"), "tasks"), TASKS_ON_SCREEN);
    json_object_del(root, "cache");
    json_object_del(root, "sizes");
    fputs(HOME_AND_CLEAR, stdout);
    print_parts(root);
    if (sequences || transfers)
        print_row("not shown", "%zu sequence(s) and %zu transfer(s)", sequences, transfers);
    if (tasks)
        print_row(sequences || transfers ? "" : "not shown", "%zu task(s)", tasks);
}

static int show(json_t *root)
{
    bool on_screen = prints_tables() && isatty(STDOUT_FILENO);
    if (on_screen)
        redraw(root);
    int code = on_screen ? finish_output() : print_tree(root);
    json_decref(root);
    return !code ? KEEP_WATCHING : reader_leaves_within(0) ? EXIT_SUCCESS : code;
}

static int say_gone(const struct watch *watch, const char *how)
{
    complain("pool %s has gone%s", watch->name, how);
    return EXIT_TRY_AGAIN;
}

static int look(struct watch *watch)
{
    kv_descriptor *descriptor = NULL;
    kv_status status = kv_client_describe(watch->client, &descriptor);
    /* Only a new connection tells a pool that has gone from one that has hung up. */
    if (status == KV_PEER_LOST)
        status = kv_client_describe(watch->client, &descriptor);
    if (status == KV_PEER_LOST || status == KV_NOT_FOUND)
        return say_gone(watch, "");
    if (kv_status_is_temporary(status))
        return show(
            json_pack("{sis{ssss}}", "kv", 1, "pool", "name", watch->name, "problem", kv_last_error()));
    if (status)
        return report(status);

    double time = now();
    json_t *root = take_tree(descriptor);
    json_t *pool = json_object_get(root, "pool");
    if (watch->before && strcmp(text_at(pool, "instance"), text_at(watch->before, "instance")) != 0) {
        json_decref(root);
        return say_gone(watch, ", and another has taken its place");
    }
    if (watch->before)
        json_object_set_new(root, "rates", rates_between(watch->before, pool, time - watch->answered_at));
    json_decref(watch->before);
    watch->before = json_incref(pool);
    watch->answered_at = time;
    return show(root);
}

int watch_pool(const char *name, double interval)
{
    /* A screen that is written at once does not flicker. */
    static char buffer[1 << 16];
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);

    struct watch watch = {.name = name, .client = open_pool(name)};
    int code = KEEP_WATCHING;
    while (code == KEEP_WATCHING) {
        double next = now() + interval;
        code = look(&watch);
        if (code == KEEP_WATCHING && reader_leaves_within(next - now()))
            code = EXIT_SUCCESS;
    }
    json_decref(watch.before);
    kv_client_close(watch.client);
    return code;
}
