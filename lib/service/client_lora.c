/* The calls that describe and manage a pool's adapter cache. */
#include "base/json_fields.h"
#include "layout/descriptor.h"
#include "service/client.h"
#include "transfer/tasks.h"

/* It tells enough of the pool for the next tool in a pipe to find that one, and not a namesake. */
json_t *kv_client_describe_part(const kv_client *client, const char *key, json_t *part)
{
    const struct kv_roster *roster = client->link->roster;
    json_t *pool = kv_json_with_label(json_object(), "name", roster->name);
    pool = kv_json_with_label(pool, "instance", kv_nonce_text(roster->instance).text);
    pool = kv_json_with_label(pool, "machine", roster->machine);
    json_t *root =
        kv_json_with(kv_descriptor_root(), "comm", json_incref(json_object_get(roster->root, "comm")));
    return kv_json_with(kv_json_with(root, "pool", pool), key, part);
}

static json_t *describe_lora(const kv_client *client, json_t *lora)
{
    json_t *cache = json_incref(json_object_get(client->link->roster->root, "cache"));
    return kv_json_with(kv_client_describe_part(client, "cache", cache), "lora", lora);
}

static kv_status call_for_json(kv_client *client, enum kv_op op, struct kv_deadline deadline, json_t **reply)
{
    KV_TRY(kv_client_call(client, op, deadline));
    return kv_get_json(&client->link->message, reply);
}

kv_status kv_client_learn_lora_model(kv_client *client, struct kv_deadline deadline)
{
    struct kv_nonce instance = client->link->roster->instance;
    if (client->lora_model && kv_nonce_equal(client->lora_instance, instance))
        return KV_OK;
    kv_lora_model_free(client->lora_model);
    client->lora_model = NULL;
    client->lora_instance = instance;

    json_t *model;
    kv_descriptor *descriptor;
    kv_link_request(client->link);
    KV_TRY(call_for_json(client, KV_OP_LORA_MODEL, kv_deadline_within(deadline, KV_DEFAULT_TIMEOUT), &model));
    KV_TRY(
        kv_descriptor_wrap(describe_lora(client, kv_json_with(json_object(), "model", model)), &descriptor));
    kv_status status = kv_lora_model_from_descriptor(descriptor, &client->lora_model);
    kv_descriptor_free(descriptor);
    return status;
}

kv_status kv_client_lora_get_model(kv_client *client, kv_lora_model **model)
{
    KV_REQUIRE(model);
    struct kv_deadline deadline;
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline));
    KV_TRY(kv_client_learn_lora_model(client, deadline));
    return kv_lora_model_copy(client->lora_model, model);
}

kv_status kv_client_lora_describe(kv_client *client, kv_descriptor **descriptor)
{
    KV_REQUIRE(descriptor);
    struct kv_deadline deadline;
    json_t *lora;
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline));
    KV_TRY(call_for_json(client, KV_OP_DESCRIBE_LORA, deadline, &lora));
    return kv_descriptor_wrap(describe_lora(client, lora), descriptor);
}

static kv_status change_task(kv_client *client, const char *task, enum kv_task_verb verb,
                             kv_descriptor **result)
{
    struct kv_deadline deadline;
    json_t *about;
    KV_TRY(kv_label_check("task id", task));
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline));
    kv_put_text(&client->link->message, task);
    kv_put(&client->link->message, verb);
    KV_TRY(call_for_json(client, KV_OP_CHANGE_TASK, deadline, &about));
    return kv_descriptor_wrap(kv_client_describe_part(client, "task", about), result);
}

kv_status kv_client_lora_pin(kv_client *client, const char *task, bool pinned, kv_descriptor **result)
{
    return change_task(client, task, pinned ? KV_PIN_TASK : KV_UNPIN_TASK, result);
}

kv_status kv_client_lora_evict(kv_client *client, const char *task, kv_descriptor **result)
{
    return change_task(client, task, KV_EVICT_TASK, result);
}
