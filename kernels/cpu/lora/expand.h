/* y += B * shrunk. B has an output's weights side by side, so it is transposed to have an output in each
 * lane, which leaves no sums across lanes. Panels and strips both add up the ranks in their order, and so
 * give the same bits. */
#ifndef KV_KERNELS_CPU_LORA_EXPAND_H
#define KV_KERNELS_CPU_LORA_EXPAND_H

#include "cpu/lora/panel.h"
#include "cpu/lora/strip.h"

static void expand(const struct kv_lora_job *job, const struct kv_lora_group *group, struct kv_range outputs)
{
    if (suits_strips(job, group)) {
        uint64_t end = outputs.end - kv_range_length(outputs) % PAIR;
        expand_in_strips(job, group, (struct kv_range){outputs.first, end});
        outputs.first = end;
    }
    expand_in_panels(job, group, outputs);
}

#endif
