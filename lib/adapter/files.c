#include "adapter/files.h"

#include "adapter/exported.h"
#include "base/files.h"
#include "base/json_reader.h"
#include "store/unpack.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Room for an archive's checkpoints and optimizer states, in units of the largest adapter. */
#define ADAPTERS_IN_ARCHIVE 16
#define LONGEST_SHARD_NAME 55

#define PICKLE \
    "a pickle, which can run code when it is read; load it with PEFT and call " \
    "save_pretrained(safe_serialization=True) to get safetensors"
#define NO_INDEX "there is no adapter_model.safetensors.index.json beside the shards"
#define GGUF "a GGUF file; use the PEFT folder that it was converted from"
#define MLX "an adapter of MLX; convert it to PEFT's format"

const char *const kv_file_names[KV_FILE_ROLES] = {"adapter_config.json", "adapter_model.safetensors",
                                                  "adapter_model.safetensors.index.json",
                                                  "model.lora_config.npy", "model.lora_weights.npy"};

static const struct {
    const char *name;
    const char *description;
} foreign_files[] = {
    {"adapter_model.bin", PICKLE},
    {"adapter_model.bin.index.json", PICKLE},
    {"adapter_model.pt", PICKLE},
    {"data.pkl", PICKLE}, /* within the zip file that torch.save writes */
    {"model_weights.ckpt", "a NeMo checkpoint; export it to PEFT's format"},
    {"adapters.safetensors", MLX},
    {"adapters.npz", MLX},
    {"model.safetensors", "a whole model, into which the adapter may have been merged"},
    {"model.safetensors.index.json", "a whole model, into which the adapter may have been merged"},
};

const char *kv_foreign_by_name(const char *name)
{
    for (size_t i = 0; i < KV_COUNT(foreign_files); i++)
        if (strcmp(name, foreign_files[i].name) == 0)
            return foreign_files[i].description;
    return kv_ends_with(name, ".gguf") ? GGUF : NULL;
}

static bool is_safetensors(const char *start)
{
    return memcmp(start + 4, "\0\0\0\0{", 5) == 0;
}

static kv_status refuse_foreign_content(const char *start)
{
    static const struct {
        const char *magic;
        const char *description;
    } formats[] = {
        {"\x80\x02", PICKLE},
        {"\x80\x03", PICKLE},
        {"\x80\x04", PICKLE},
        {"\x80\x05", PICKLE},
        {"GGUF", GGUF},
        {"version https://git-lfs", "a Git LFS pointer; run git lfs pull"},
        {"<!", "a web page, saved in place of the file"},
        {"<html", "a web page, saved in place of the file"},
    };
    for (size_t i = 0; i < KV_COUNT(formats) && !is_safetensors(start); i++)
        if (strncmp(start, formats[i].magic, strlen(formats[i].magic)) == 0)
            return kv_fail(KV_UNSUPPORTED, "it is %s", formats[i].description);
    return KV_OK;
}

kv_status kv_file_check_kind(const struct kv_adapter_file *file)
{
    char start[KV_SNIFFED_BYTES + 1] = "";
    KV_TRY_IN(kv_read_at(file->fd, start, kv_min(file->size, KV_SNIFFED_BYTES), 0), "%s", file->name);
    KV_TRY_IN(refuse_foreign_content(start), "%s", file->name);
    return KV_OK;
}

kv_status kv_file_read_json(const struct kv_adapter_file *file, json_t **object)
{
    if (file->size > KV_MAX_CONFIG_BYTES)
        return kv_fail(KV_INVALID, "it is larger than the limit of %s",
                       kv_size_text(KV_MAX_CONFIG_BYTES).text);
    char *text = malloc(file->size + 1);
    if (!text)
        return kv_fail_memory();
    kv_status status = kv_read_at(file->fd, text, file->size, 0);
    if (!status)
        status = kv_json_parse(text, file->size, object);
    free(text);
    return status;
}

kv_status kv_files_require(const struct kv_adapter_files *files, enum kv_file_role role)
{
    if (files->of[role].fd >= 0)
        return kv_file_check_kind(&files->of[role]);
    if (role == KV_PEFT_WEIGHTS && files->shard_count)
        return kv_fail(KV_NOT_FOUND, NO_INDEX);
    if (role == KV_PEFT_CONFIG && (files->of[KV_PEFT_WEIGHTS].fd >= 0 || files->of[KV_PEFT_INDEX].fd >= 0))
        return kv_fail(KV_NOT_FOUND, "there is no %s beside the weights, so their scale is unknown",
                       kv_file_names[role]);
    if (files->foreign && role <= KV_PEFT_WEIGHTS)
        return kv_fail(KV_UNSUPPORTED, "there is no %s, but %s", kv_file_names[KV_PEFT_WEIGHTS],
                       files->foreign);
    if (role == KV_PEFT_CONFIG)
        return kv_fail(KV_NOT_FOUND, "it holds no adapter: there is neither %s nor %s", kv_file_names[role],
                       kv_file_names[KV_NPY_CONFIG]);
    return kv_fail(KV_NOT_FOUND, "there is no %s", kv_file_names[role]);
}

void kv_files_close(struct kv_adapter_files *files)
{
    for (int role = 0; role < KV_FILE_ROLES; role++)
        kv_close(&files->of[role].fd);
    while (files->shard_count)
        kv_close(&files->shards[--files->shard_count].fd);
    kv_close(&files->folder);
}

/* Takes over `fd`. */
static kv_status adopt(struct kv_adapter_file *file, int fd, const char *name)
{
    struct stat about;
    file->fd = fd;
    kv_copy_text(file->name, sizeof file->name, name);
    if (fstat(fd, &about) != 0)
        return kv_fail_errno("%s", name);
    file->size = (uint64_t)about.st_size;
    return S_ISREG(about.st_mode) ? KV_OK : kv_fail(KV_INVALID, "%s is not a regular file", name);
}

/* Leaves `file` alone if the folder has none of that name. */
static kv_status open_in(int folder, const char *name, struct kv_adapter_file *file)
{
    int fd = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd >= 0)
        return adopt(file, fd, name);
    if (errno != ENOENT)
        return kv_fail_errno("cannot open %s", name);
    struct stat about;
    if (fstatat(folder, name, &about, AT_SYMLINK_NOFOLLOW) == 0)
        return kv_fail(KV_NOT_FOUND, "%s is a link to nothing; copy such folders with cp -L", name);
    return KV_OK;
}

bool kv_is_shard_name(const char *name)
{
    return fnmatch("adapter_model-*-of-*.safetensors", name, FNM_PATHNAME) == 0 &&
           strlen(name) <= LONGEST_SHARD_NAME;
}

kv_status kv_files_take_shard(struct kv_adapter_files *files, const char *name, struct kv_adapter_file *shard)
{
    shard->fd = -1;
    if (!kv_is_shard_name(name))
        return kv_fail(KV_INVALID, "the index lists \"%.100s\", which is not the name of a shard", name);
    if (files->folder >= 0)
        KV_TRY(open_in(files->folder, name, shard));
    for (size_t i = 0; i < files->shard_count && shard->fd < 0; i++)
        if (strcmp(basename(files->shards[i].name), name) == 0) {
            *shard = files->shards[i];
            files->shards[i].fd = -1;
        }
    return shard->fd < 0 ? kv_fail(KV_NOT_FOUND, "the shard %s is missing", name) : kv_file_check_kind(shard);
}

/* Opens the files of the roles from `first` to `last`, other than one that was named. */
static kv_status open_folder(struct kv_adapter_files *files, enum kv_file_role first, enum kv_file_role last)
{
    for (enum kv_file_role role = first; role <= last; role++)
        if (files->of[role].fd < 0)
            KV_TRY(open_in(files->folder, kv_file_names[role], &files->of[role]));
    for (size_t i = 0; i < KV_COUNT(foreign_files) && files->of[KV_PEFT_WEIGHTS].fd < 0 && !files->foreign;
         i++)
        if (faccessat(files->folder, foreign_files[i].name, F_OK, 0) == 0)
            files->foreign = foreign_files[i].description;
    return KV_OK;
}

/* The folder is the one in the path, since the links of a hub's cache lead to files without names. */
static kv_status open_beside(struct kv_adapter_files *files, enum kv_file_role role, int fd, const char *path)
{
    const char *name = basename(path);
    char folder[PATH_MAX + 1];
    snprintf(folder, sizeof folder, "%.*s.", (int)(name - path), path);
    files->folder = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (files->folder < 0)
        return kv_fail_errno("cannot open its folder");

    if (kv_is_shard_name(name)) {
        KV_TRY(open_in(files->folder, kv_file_names[KV_PEFT_INDEX], &files->of[KV_PEFT_INDEX]));
        if (files->of[KV_PEFT_INDEX].fd < 0)
            return kv_fail(KV_NOT_FOUND, NO_INDEX);
    } else {
        int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
        KV_TRY(copy < 0 ? kv_fail_errno("cannot open") : adopt(&files->of[role], copy, name));
    }
    if (role >= KV_NPY_CONFIG)
        return open_folder(files, KV_NPY_CONFIG, KV_NPY_WEIGHTS);
    return open_folder(files, KV_PEFT_CONFIG, role == KV_PEFT_CONFIG ? KV_PEFT_INDEX : KV_PEFT_CONFIG);
}

/* KV_FILE_ROLES for a file that has none. */
static enum kv_file_role role_of(const char *path, const char *start)
{
    if (is_safetensors(start) || kv_ends_with(path, ".safetensors"))
        return KV_PEFT_WEIGHTS;
    if (kv_ends_with(path, ".json"))
        return kv_ends_with(path, ".index.json") ? KV_PEFT_INDEX : KV_PEFT_CONFIG;
    if (kv_ends_with(path, ".npy"))
        return kv_ends_with(path, "config.npy") ? KV_NPY_CONFIG : KV_NPY_WEIGHTS;
    return KV_FILE_ROLES;
}

static kv_status take_exported(struct kv_adapter_files *files, struct kv_inflow *inflow, int fd)
{
    struct kv_adapter_file *file = &files->of[KV_PEFT_WEIGHTS];
    files->is_exported = true;
    if (!kv_inflow_can_seek(inflow))
        return kv_safetensors_spool(inflow, &file->fd, &file->size);
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return copy < 0 ? kv_fail_errno("cannot open") : adopt(file, copy, "it");
}

static kv_status open_by_content(struct kv_search *search, struct kv_inflow *inflow, int fd, const char *path)
{
    struct kv_block start = kv_inflow_start(inflow);
    if (!start.count)
        return kv_fail(KV_INVALID, "it is empty");
    if (!is_safetensors(start.bytes) && kv_is_archive(inflow))
        return kv_files_unpack(search, inflow);
    KV_TRY(refuse_foreign_content(start.bytes));
    if (is_safetensors(start.bytes) && kv_is_exported(start.bytes, start.count))
        return take_exported(&search->files, inflow, fd);

    enum kv_file_role role = role_of(path, start.bytes);
    if (role == KV_FILE_ROLES)
        return kv_fail(KV_INVALID, "it is not a tar or zip archive, nor one of an adapter's files");
    if (strcmp(path, "-") == 0 || !kv_inflow_can_seek(inflow))
        return kv_fail(KV_INVALID, "an adapter is two files, so a stream must be an archive of its folder");
    return open_beside(&search->files, role, fd, path);
}

static kv_status open_file(struct kv_search *search, int fd, const char *path)
{
    struct kv_inflow *inflow;
    uint64_t largest = kv_max(kv_file_limit(search, KV_PEFT_WEIGHTS), kv_file_limit(search, KV_NPY_WEIGHTS));
    KV_TRY(kv_inflow_open(fd, kv_multiply(largest, ADAPTERS_IN_ARCHIVE), search->deadline, &inflow));
    kv_status status = open_by_content(search, inflow, fd, path);
    kv_inflow_close(inflow);
    return status;
}

kv_status kv_files_find(struct kv_search *search, const char *path)
{
    for (int role = 0; role < KV_FILE_ROLES; role++)
        search->files.of[role].fd = -1;
    search->files.folder = -1;
    int fd;
    KV_TRY(kv_open_input(path, &fd));
    struct stat about;
    if (fstat(fd, &about) == 0 && S_ISDIR(about.st_mode)) {
        search->files.folder = fd;
        return open_folder(&search->files, KV_PEFT_CONFIG, KV_NPY_WEIGHTS);
    }
    kv_status status = open_file(search, fd, path);
    close(fd);
    return status;
}
