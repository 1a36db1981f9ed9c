/* The adapter of an archive is the one whose folder contains every other, as a training run's folder does
 * its checkpoints. So whatever the members' order, only one folder's files are ever held. */
#include "adapter/files.h"

#include "base/files.h"
#include "base/machine.h"
#include "store/unpack.h"

#include <string.h>

#define HEADER_BYTES (32 * KV_MIB)
#define LONGEST_FOLDER_SHOWN 200

struct choice {
    struct kv_search *search;
    bool has_any;
    char common[PATH_MAX]; /* the folder that contains all adapters so far, with a final slash */
    char first[PATH_MAX];  /* two of those */
    char second[PATH_MAX];
    bool has_second;
    bool has_chosen; /* `common` itself has one */
    struct kv_failure flaw;
};

uint64_t kv_file_limit(const struct kv_search *search, enum kv_file_role role)
{
    if (role == KV_PEFT_CONFIG || role == KV_PEFT_INDEX || role == KV_NPY_CONFIG)
        return KV_MAX_CONFIG_BYTES;
    if (role == KV_PEFT_WEIGHTS && search->skip)
        return kv_available_memory() / 2; /* what is skipped can be of any size */

    const kv_lora_model *model = search->adapter->model;
    uint64_t rows = 0;
    uint64_t values = 0;
    uint64_t longest = 0;
    for (size_t i = 0; i < (size_t)model->layout.depth * model->columns; i++) {
        const struct kv_site *site = &model->sites[i];
        uint64_t row = (((uint64_t)site->in + site->out) * model->max_rank + site->out) * site->experts;
        rows += row > 0;
        values = kv_add(values, row);
        longest = kv_max(longest, row);
    }
    values = role == KV_NPY_WEIGHTS ? kv_multiply(rows, longest) : values;
    return kv_add(kv_multiply(values, sizeof(float)), HEADER_BYTES);
}

/* Returns the last part, and spells the others in one way, each followed by a slash. */
static const char *split_path(const char *path, char folder[PATH_MAX])
{
    *folder = '\0';
    for (size_t length; path[length = strcspn(path, "/\\")]; path += length + 1)
        if (length > 1 || (length == 1 && *path != '.'))
            kv_append(folder, PATH_MAX, "%.*s/", (int)length, path);
    return path;
}

static void meet_folder(struct choice *choice, const char *folder)
{
    if (!choice->has_any) {
        kv_copy_text(choice->common, PATH_MAX, folder);
        kv_copy_text(choice->first, PATH_MAX, folder);
        choice->has_any = true;
    }
    size_t shared = 0;
    for (size_t i = 0; folder[i] && folder[i] == choice->common[i]; i++)
        shared = folder[i] == '/' ? i + 1 : shared;

    bool widens = choice->common[shared];
    if (widens) {
        choice->common[shared] = '\0';
        choice->has_chosen = false;
        kv_files_close(&choice->search->files);
        choice->flaw.status = KV_OK;
    }
    if ((widens || !choice->has_second) && strcmp(folder, choice->first) != 0) {
        kv_copy_text(choice->second, PATH_MAX, folder);
        choice->has_second = true;
    }
}

/* A flaw counts only if the folder is still the chosen one at the end. */
static void note_flaw(struct choice *choice, const struct kv_member *member, enum kv_file_role role,
                      const char *name, uint64_t bytes)
{
    uint64_t limit = kv_file_limit(choice->search, role);
    kv_status status;
    if (member->is_link)
        status = kv_fail(KV_INVALID, "it is a link; pack it with tar --dereference --hard-dereference");
    else if (bytes <= limit || (role == KV_PEFT_WEIGHTS && choice->search->skip))
        status = kv_fail(KV_NO_MEMORY, "it takes over half of the free memory; unpack it first");
    else if (role != KV_PEFT_WEIGHTS && role != KV_NPY_WEIGHTS)
        status = kv_fail(KV_TOO_LARGE, "it is larger than the limit of %s", kv_size_text(limit).text);
    else
        status = kv_fail(
            KV_TOO_LARGE,
            "the weights have over %s, more than any adapter of this model needs at max_rank %u; they "
            "may be another model's, or have whole weights from modules_to_save",
            kv_size_text(limit).text, choice->search->adapter->model->max_rank);
    kv_failure_keep(&choice->flaw, kv_context(status, "%s", name));
}

/* A name that comes again replaces the earlier file, as when tar has appended it. NULL if there is no room.
 */
static struct kv_adapter_file *shard_named(struct kv_adapter_files *files, const char *name)
{
    for (size_t i = 0; i < files->shard_count; i++)
        if (strcmp(basename(files->shards[i].name), name) == 0)
            return &files->shards[i];
    if (files->shard_count == KV_MOST_SHARDS)
        return NULL;
    files->shards[files->shard_count].fd = -1;
    return &files->shards[files->shard_count++];
}

static uint64_t bytes_of_shards(const struct kv_adapter_files *files)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < files->shard_count; i++)
        bytes += files->shards[i].fd < 0 ? 0 : files->shards[i].size;
    return bytes;
}

static kv_status keep(struct choice *choice, const struct kv_member *member, enum kv_file_role role,
                      const char *name)
{
    struct kv_adapter_files *files = &choice->search->files;
    bool is_shard = kv_is_shard_name(name);
    struct kv_adapter_file *file = is_shard ? shard_named(files, name) : &files->of[role];
    if (!file)
        return kv_fail(KV_TOO_LARGE, "it has over %d shards", KV_MOST_SHARDS);
    choice->has_chosen = true;
    kv_close(&file->fd);
    *file->name = '\0';
    kv_append(file->name, sizeof file->name, "%s%s",
              strlen(choice->common) < LONGEST_FOLDER_SHOWN ? choice->common : "", name);

    uint64_t held = is_shard ? bytes_of_shards(files) : 0;
    uint64_t most = kv_min(kv_file_limit(choice->search, role), kv_available_memory() / 2);
    if (!member->is_link)
        KV_TRY_IN(kv_member_take(member, most - kv_min(held, most), &file->fd, &file->size), "%s",
                  file->name);
    if (file->fd < 0)
        note_flaw(choice, member, role, file->name, held + file->size);
    return KV_OK;
}

/* KV_FILE_ROLES for a file that has none. */
static enum kv_file_role role_of(const char *name)
{
    enum kv_file_role role = KV_PEFT_CONFIG;
    while (role < KV_FILE_ROLES && strcmp(name, kv_file_names[role]) != 0)
        role++;
    return kv_is_shard_name(name) ? KV_PEFT_WEIGHTS : role;
}

static kv_status meet_member(void *context, const struct kv_member *member)
{
    struct choice *choice = context;
    char folder[PATH_MAX];
    const char *name = split_path(member->path, folder);
    if (!choice->search->files.foreign)
        choice->search->files.foreign = kv_foreign_by_name(name);

    enum kv_file_role role = role_of(name);
    if (role == KV_FILE_ROLES)
        return KV_OK;
    meet_folder(choice, folder);
    return strcmp(folder, choice->common) == 0 ? keep(choice, member, role, name) : KV_OK;
}

kv_status kv_files_unpack(struct kv_search *search, struct kv_inflow *inflow)
{
    struct choice choice = {.search = search};
    KV_TRY(kv_unpack(inflow, meet_member, &choice));
    if (choice.has_any && !choice.has_chosen)
        return kv_fail(KV_INVALID,
                       "it holds several adapters, such as %.200s and %.200s; pack or unpack just one",
                       choice.first, choice.second);
    KV_TRY(kv_failure_raise(&choice.flaw));
    if (!choice.has_second)
        return KV_OK;
    return kv_adapter_warn(search->adapter,
                           "the adapters in folders within its own, such as %.200s, are left out",
                           strcmp(choice.first, choice.common) == 0 ? choice.second : choice.first);
}
