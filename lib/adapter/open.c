/* An adapter from files. */
#include "adapter/contents.h"

kv_status kv_adapter_survey(const kv_lora_model *model, const char *path, const kv_adapter_options *options,
                            kv_adapter **adapter)
{
    (void)model, (void)options, (void)adapter;
    return kv_fail(KV_UNSUPPORTED, "%s: no format of files can be read yet", path);
}

kv_status kv_adapter_open(const kv_lora_model *model, const char *path, const kv_adapter_options *options,
                          kv_adapter **adapter)
{
    return kv_adapter_survey(model, path, options, adapter);
}
