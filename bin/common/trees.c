#include "common/trees.h"

#include "common/cli.h"
#include "common/output.h"

#include <stdlib.h>
#include <string.h>

static void *or_out_of_memory(void *made)
{
    if (!made) {
        complain("out of memory");
        exit(EXIT_CANNOT);
    }
    return made;
}

json_t *tree_of(const kv_descriptor *descriptor)
{
    char *text = NULL;
    exit_on_failure(kv_descriptor_format(descriptor, &text));
    json_t *tree = json_loads(text, 0, NULL);
    free(text);
    return or_out_of_memory(tree);
}

json_t *take_tree(kv_descriptor *descriptor)
{
    json_t *tree = tree_of(descriptor);
    kv_descriptor_free(descriptor);
    return tree;
}

kv_descriptor *descriptor_of(const json_t *tree)
{
    kv_descriptor *descriptor = NULL;
    char *text = or_out_of_memory(json_dumps(tree, 0));
    kv_status status = kv_descriptor_parse(text, strlen(text), &descriptor);
    free(text);
    exit_on_failure(status);
    return descriptor;
}

int print_tree(const json_t *tree)
{
    kv_descriptor *descriptor = descriptor_of(tree);
    return print_result(KV_OK, &descriptor);
}
