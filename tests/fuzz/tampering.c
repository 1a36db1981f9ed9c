#include "fuzz/tampering.h"

#include "wire/channel.h"
#include "wire/socket.h"

#include <stdlib.h>
#include <string.h>

#define FIELD sizeof(uint64_t)
#define WRAP(name) __typeof__(name) __real_##name, __wrap_##name

WRAP(kv_channel_await);
WRAP(kv_channel_next_request);
WRAP(kv_connect_tcp);
WRAP(kv_connect_unix);
WRAP(kv_listen_tcp);

enum way { SET, NUDGE, SET_TO_EDGE, SET_BYTE, CUT_OFF, INSERT, REMOVE, CHANGE_KIND, WAYS };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct input planned;
static unsigned received;
static _Atomic bool is_listened_on[UINT16_MAX + 1];

unsigned tamper(struct input edits)
{
    pthread_mutex_lock(&lock);
    planned = edits;
    unsigned before = received;
    received = 0;
    pthread_mutex_unlock(&lock);
    return before;
}

/* Most fields are small numbers. */
struct edit random_edit(unsigned messages, unsigned *seed)
{
    struct edit edit;
    for (size_t i = 0; i < sizeof edit; i++)
        ((uint8_t *)&edit)[i] = (uint8_t)(rand_r(seed) >> 8);
    edit.message = (uint8_t)((unsigned)rand_r(seed) % messages);
    if (edit.way % WAYS != SET_TO_EDGE && rand_r(seed) % 4)
        memset(edit.value + 1, 0, sizeof edit.value - 1);
    if (edit.way % WAYS <= NUDGE && rand_r(seed) % 4)
        edit.value[0] = (uint8_t)(rand_r(seed) % 7 - 3 * (edit.way % WAYS == NUDGE));
    return edit;
}

static void edit_field(char *at, enum way way, uint64_t value)
{
    uint64_t field;
    memcpy(&field, at, FIELD);
    uint64_t edge = ((uint64_t)1 << value % 64) + (value >> 8) % 3 - 1;
    field = way == SET ? value : way == NUDGE ? field + (uint64_t)(int8_t)value : edge;
    memcpy(at, &field, FIELD);
}

static void apply(const struct edit *edit, struct kv_message *message, unsigned *kind)
{
    uint64_t value;
    memcpy(&value, edit->value, sizeof value);
    enum way way = edit->way % WAYS;
    if (way == CHANGE_KIND)
        *kind = (uint8_t)value;
    if (way == INSERT)
        kv_put(message, 0);
    if (way == CHANGE_KIND || message->size < FIELD)
        return;

    size_t place = edit->place[0] | (size_t)edit->place[1] << 8;
    char *at = message->data + place % (message->size / FIELD) * FIELD;
    size_t after = (size_t)(message->data + message->size - at) - FIELD;
    if (way == SET_BYTE) {
        message->data[place % message->size] = (char)value;
    } else if (way == CUT_OFF || way == REMOVE) {
        memmove(at, at + FIELD, after);
        message->size -= way == REMOVE ? FIELD : FIELD + after;
    } else if (way == INSERT) {
        memcpy((char *)memmove(at + FIELD, at, after) - FIELD, &value, FIELD);
    } else {
        edit_field(at, way, value);
    }
}

/* `kind` is the request's op, or the reply's status. */
static unsigned edit_message(struct kv_message *message, unsigned kind)
{
    pthread_mutex_lock(&lock);
    const struct edit *edits = (const struct edit *)planned.at;
    for (size_t i = 0; i < planned.count / sizeof *edits; i++)
        if (edits[i].message == received)
            apply(&edits[i], message, &kind);
    received++;
    pthread_mutex_unlock(&lock);
    return kind;
}

kv_status __wrap_kv_channel_await(struct kv_channel *channel, struct kv_message *reply,
                                  struct kv_deadline deadline)
{
    KV_TRY(__real_kv_channel_await(channel, reply, deadline));
    kv_status status = edit_message(reply, KV_OK);
    return status ? kv_fail(status, "a failure that the peer never sent") : KV_OK;
}

kv_status __wrap_kv_channel_next_request(struct kv_channel *channel, struct kv_deadline deadline,
                                         enum kv_op *op, int64_t *allowed, struct kv_message *request)
{
    KV_TRY(__real_kv_channel_next_request(channel, deadline, op, allowed, request));
    *op = (enum kv_op)kv_min(edit_message(request, *op), KV_OP_END);
    return KV_OK;
}

void forget_listeners(void)
{
    memset((void *)is_listened_on, 0, sizeof is_listened_on);
}

kv_status __wrap_kv_listen_tcp(struct kv_endpoint *endpoint, char device[IF_NAMESIZE], int *fd)
{
    if (strcmp(endpoint->host, "127.0.0.1") != 0)
        return kv_fail(KV_DENIED, "the fuzzer listens only on loopback");
    KV_TRY(__real_kv_listen_tcp(endpoint, device, fd));
    is_listened_on[endpoint->port] = true;
    return KV_OK;
}

kv_status __wrap_kv_connect_tcp(const struct kv_endpoint *endpoint, struct kv_deadline deadline, int *fd)
{
    if (strcmp(endpoint->host, "127.0.0.1") != 0 || !is_listened_on[endpoint->port])
        return kv_fail(KV_PEER_LOST, "the fuzzer calls only its own ports");
    return __real_kv_connect_tcp(endpoint, deadline, fd);
}

kv_status __wrap_kv_connect_unix(const char *path, struct kv_deadline deadline, int *fd)
{
    const char *folder = getenv("KV_RUNTIME_DIR");
    if (!folder || strncmp(path, folder, strlen(folder)) != 0 || strrchr(path, '/') != path + strlen(folder))
        return kv_fail(KV_PEER_LOST, "the fuzzer calls only its own sockets");
    return __real_kv_connect_unix(path, deadline, fd);
}
