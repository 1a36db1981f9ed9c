/* kv-bench lora. */
#include "bench/lora.h"

#include <stdlib.h>

static const struct {
    const char *name;
    lora_case *run;
    bool needs_gpu;
} cases[] = {
    {"load", bench_lora_load, false},
    {"load-f32", bench_lora_load_f32, false},
    {"load-evicting", bench_lora_load_evicting, false},
    {"upload", bench_lora_upload, true},
    {"ensure", bench_lora_ensure, false},
    {"apply", bench_lora_apply, false},
    {"apply-prefill", bench_lora_apply_prefill, false},
    {"churn", bench_lora_churn, false},
};

#define CASES (sizeof cases / sizeof *cases)

struct turns turns_create(const struct bench_settings *settings, size_t in_a_round)
{
    size_t count = settings->rounds * (is_stand_in() ? 1 : in_a_round);
    return (struct turns){count, allocate(count, sizeof(double)), allocate(count, sizeof(double)), 0};
}

json_t *turns_line(struct turns turns, const char *name, double bytes, const char *baseline)
{
    struct sample sample = {quantile(turns.ours, turns.count, 0.5), .bytes = bytes, turns.wrong};
    double theirs = quantile(turns.theirs, turns.count, 0.5);
    free(turns.ours);
    free(turns.theirs);

    json_t *line = line_for(name, sample, theirs / sample.seconds, baseline);
    if (bytes == 0)
        json_object_del(line, "gb_per_s");
    return with_figure(with_figure(line, "microseconds", sample.seconds * 1e6), "baseline_us", theirs * 1e6);
}

void bench_lora(const struct bench_settings *settings)
{
    size_t unknown = count_listed(settings->cases);
    for (size_t i = 0; settings->cases && i < CASES; i++)
        unknown -= is_listed(settings->cases, cases[i].name);
    if (unknown)
        usage_error("--case is '%s', but kv-bench --help lists no such cases for lora", settings->cases);

    /* This also finds fault with the model or the device before anything has been measured. */
    struct rig *probe = rig_create(settings, 1, 1);
    bool has_gpu = probe->gpu >= 0;
    rig_destroy(probe);
    for (size_t i = 0; settings->cases && i < CASES; i++)
        if (cases[i].needs_gpu && !has_gpu && is_listed(settings->cases, cases[i].name))
            usage_error("the case %s is for GPUs; give --device cuda", cases[i].name);

    for (size_t i = 0; i < CASES; i++)
        if (settings->cases ? is_listed(settings->cases, cases[i].name) : has_gpu || !cases[i].needs_gpu)
            cases[i].run(settings, cases[i].name);
}
