/* An adapter from files. */
#include "adapter/files.h"

#include "base/files.h"
#include "base/options.h"

static kv_status survey_files(struct kv_search *search, const char *path)
{
    KV_TRY(kv_files_find(search, path));
    const struct kv_adapter_file *files = search->files.of;
    bool has_npy = files[KV_NPY_CONFIG].fd >= 0 || files[KV_NPY_WEIGHTS].fd >= 0;
    bool has_peft =
        files[KV_PEFT_CONFIG].fd >= 0 && (files[KV_PEFT_WEIGHTS].fd >= 0 || files[KV_PEFT_INDEX].fd >= 0);
    KV_TRY(search->files.is_exported ? kv_exported_survey(search)
           : has_npy && !has_peft    ? kv_trtllm_survey(search)
                                     : kv_peft_survey(search));
    return kv_adapter_cut(search->adapter);
}

kv_status kv_adapter_survey(const kv_lora_model *model, const char *path, const kv_adapter_options *options,
                            kv_adapter **adapter)
{
    kv_adapter_options chosen;
    KV_READ_OPTIONS(chosen, options);
    int64_t timeout;
    KV_TRY(kv_duration("timeout", chosen.timeout, KV_DEFAULT_FILE_TIMEOUT, &timeout));

    struct kv_search search = {
        .skip = chosen.skip && *chosen.skip ? chosen.skip : NULL,
        .deadline = kv_deadline_in(timeout, -1),
    };
    KV_TRY(kv_adapter_start(model, &chosen, &search.adapter));
    kv_copy_text(search.adapter->path, sizeof search.adapter->path, kv_input_name(path));
    kv_status status = survey_files(&search, path);
    kv_files_close(&search.files);
    if (status) {
        kv_adapter_free(search.adapter);
        return kv_context(status, "%.300s", kv_input_name(path));
    }
    *adapter = search.adapter;
    return KV_OK;
}

kv_status kv_adapter_open(const kv_lora_model *model, const char *path, const kv_adapter_options *options,
                          kv_adapter **adapter)
{
    KV_REQUIRE(model);
    KV_REQUIRE(path);
    KV_REQUIRE(adapter);
    kv_adapter_options chosen;
    KV_READ_OPTIONS(chosen, options);

    kv_adapter *made;
    KV_TRY(kv_adapter_survey(model, path, options, &made));
    kv_status status = kv_adapter_read_alone(made, chosen.threads);
    if (status)
        kv_adapter_free(made);
    else
        *adapter = made;
    return status;
}
