/* The targets that read one text: descriptors, model configs, traces and TensorRT-LLM's state. */
#include "bench/replay_trace.h"
#include "fuzz/fuzz.h"
#include "inspect/inspect.h"
#include "layout/descriptor.h"
#include "transfer/ticket.h"
#include "transport/roster.h"

#include <fcntl.h>
#include <unistd.h>

#define FILE_NAME "./input.json"

static void use_lora_model(kv_status status, kv_lora_model *const *model)
{
    kv_lora_geometry geometry = {.size = sizeof geometry};
    if (!succeeds(status))
        return;
    REQUIRE(kv_lora_model_get_geometry(*model, 0, &geometry) == KV_OK);
    kv_lora_model_free(*model);
}

static void use_as_peer(const kv_descriptor *descriptor)
{
    struct kv_ticket ticket;
    struct kv_roster *roster;
    succeeds(kv_ticket_from_json(descriptor->root, &ticket));
    if (succeeds(kv_roster_create(json_deep_copy(descriptor->root), &roster))) {
        json_decref(kv_roster_describe(roster));
        kv_roster_free(roster);
    }
}

static void use_descriptor(const kv_descriptor *descriptor, const kv_descriptor *earlier)
{
    kv_layout *layout;
    kv_lora_model *model;
    kv_descriptor *report;
    print_descriptor(descriptor);
    show(kv_descriptor_compare(earlier ? earlier : descriptor, descriptor, &report), &report);
    use_as_peer(descriptor);
    use_lora_model(kv_lora_model_from_descriptor(descriptor, &model), &model);
    if (succeeds(kv_layout_from_descriptor(descriptor, &layout))) {
        use_layout(layout);
        kv_layout_free(layout);
    }
}

void fuzz_descriptor(struct input input)
{
    write_file(FILE_NAME, input);
    int fd = open(FILE_NAME, O_RDONLY | O_CLOEXEC);
    kv_reader *reader;
    kv_descriptor *earlier = NULL;
    REQUIRE(kv_reader_open(fd, FILE_NAME, &reader) == KV_OK);
    for (kv_descriptor *next; succeeds(kv_reader_next(reader, &next)) && next; earlier = next) {
        use_descriptor(next, earlier);
        kv_descriptor_free(earlier);
    }
    if (earlier && json_object_get(earlier->root, "pool"))
        print_metrics((struct operands){(char *[]){FILE_NAME}, 1});
    kv_descriptor_free(earlier);
    kv_reader_close(reader);
    close(fd);
}

void fuzz_config(struct input input)
{
    write_file(FILE_NAME, input);
    kv_layout *layout;
    kv_layout_options options = {sizeof options, .model = FILE_NAME, .tp = 1 + input.count % 2};
    if (!succeeds(kv_layout_create(&options, &layout)))
        return;
    use_layout(layout);

    kv_lora_model *model;
    kv_lora_model_options lora = {sizeof lora, .model = FILE_NAME};
    use_lora_model(kv_lora_model_create(layout, &lora, &model), &model);
    kv_layout_free(layout);
}

void fuzz_trace(struct input input)
{
    write_file(FILE_NAME, input);
    struct trace trace;
    if (!trace_read(FILE_NAME, 4, &trace))
        return;
    REQUIRE(trace.ends[trace.requests - 1] == trace.count && trace.count <= trace.tokens / 4);
    for (size_t i = 0; i < trace.count; i++)
        REQUIRE((uint32_t)trace.blocks[i] < trace.distinct);
    trace_free(&trace);
}

void fuzz_trtllm(struct input input)
{
    kv_descriptor *state;
    show(kv_trtllm_describe(input.at, input.count, &state), &state);
}
