/* Writes the `system` part. */
#include "report/system.h"

#include "base/json_fields.h"
#include "base/machine.h"
#include "cpu/attention/kernels.h"
#include "layout/descriptor.h"
#include "transport/transport.h"
#include "wire/protocol.h"

#include <kv/report.h>
#include <openssl/crypto.h>
#include <stdlib.h>

#ifdef __clang__
#define COMPILER __VERSION__
#else
#define COMPILER "gcc " __VERSION__
#endif

static json_t *component_to_json(const struct kv_component *component)
{
    json_t *entry = kv_json_with_label(json_object(), "built", component->built);
    entry = kv_json_with_label(entry, "loaded", component->loaded);
    return kv_json_with_label(entry, "problem", component->problem);
}

static json_t *build_to_json(const struct kv_software *software)
{
    json_t *build = kv_json_with_label(json_object(), "version", kv_version());
    build = kv_json_with_count(build, "protocol", KV_PROTOCOL_VERSION);
    build = kv_json_with_label(build, "compiler", COMPILER);
    build = kv_json_with_label(build, "tls", OpenSSL_version(OPENSSL_VERSION));
    build = kv_json_with(build, "ucx", component_to_json(&software->ucx));
    build = kv_json_with(build, "cuda", component_to_json(&software->cuda));
    return kv_json_with(build, "nccl", component_to_json(&software->nccl));
}

static json_t *cpu_to_json(void)
{
    json_t *built = json_pack("[s]", kv_cpu_portable.name);
#ifdef HAVE_AVX2
    built = kv_json_pushed(built, json_string(kv_cpu_avx2.name));
#endif
    json_t *cpu = kv_json_with_count(json_object(), "cores", kv_usable_cores());
    const struct kv_attention_kernels *attention;
    if (kv_attention_kernels_choose(&attention) == KV_OK)
        cpu = kv_json_with_label(cpu, "attention", attention->name);
    return kv_json_with(kv_json_with_label(cpu, "path", kv_cpu_kernels()->name), "paths", built);
}

static json_t *gpu_to_json(const struct kv_gpu_survey *survey, int ordinal)
{
    const struct kv_gpu_facts *facts = &survey->gpus[ordinal];
    json_t *peers = json_array();
    for (int peer = 0; peer < survey->count; peer++)
        if (facts->peers >> peer & 1)
            peers = kv_json_pushed(peers, json_integer(peer));

    json_t *gpu = kv_json_with_count(json_object(), "ordinal", ordinal);
    gpu = kv_json_with_label(gpu, "name", facts->name);
    gpu = kv_json_with_label(gpu, "uuid", facts->uuid);
    gpu = kv_json_with_label(gpu, "bus_id", facts->bus_id);
    if (facts->memory_bytes)
        gpu = kv_json_with_count(gpu, "memory_bytes", facts->memory_bytes);
    if (facts->major)
        gpu = kv_json_with(gpu, "capability", json_sprintf("%d.%d", facts->major, facts->minor));
    gpu = kv_json_with(gpu, "dma_buf", json_boolean(facts->has_dma_buf));
    return kv_json_with_label(kv_json_with(gpu, "peers", peers), "problem", facts->problem);
}

static json_t *gpus_to_json(const struct kv_gpu_survey *survey)
{
    json_t *gpus = json_array();
    for (int ordinal = 0; ordinal < survey->count; ordinal++)
        gpus = kv_json_pushed(gpus, gpu_to_json(survey, ordinal));
    return gpus;
}

static json_t *ports_to_json(const struct kv_host *host)
{
    json_t *ports = json_array();
    for (const struct kv_rdma_port *port = host->ports; port < host->ports + host->port_count; port++) {
        json_t *entry = kv_json_with_label(json_object(), "name", port->name);
        entry = kv_json_with_label(entry, "state", port->state);
        entry = kv_json_with_label(entry, "link_layer", port->link_layer);
        ports = kv_json_pushed(ports, kv_json_with_label(entry, "rate", port->rate));
    }
    return ports;
}

static json_t *with_transport(json_t *transports, enum kv_transport_id id, const char *reason)
{
    json_t *entry = json_pack("{sssbss}", "name", kv_transports[id].name, "usable", !*reason, "needs",
                              kv_transports[id].needs);
    return kv_json_pushed(transports, kv_json_with_label(entry, "reason", reason));
}

static json_t *transports_to_json(const struct kv_software *software)
{
    const char *no_gpu = kv_software_has_usable_gpu(software) ? ""
                         : *software->cuda.problem            ? software->cuda.problem
                                                              : software->survey.gpus[0].problem;
    json_t *transports = with_transport(json_array(), KV_CUDA_IPC, no_gpu);
    transports = with_transport(transports, KV_SHM, software->shm_problem);
    transports = with_transport(transports, KV_UCX, software->ucx.problem);
    transports = with_transport(transports, KV_TCP, "");
    transports = with_transport(transports, KV_TLS, "");
    return with_transport(transports, KV_NCCL, *no_gpu ? no_gpu : software->nccl.problem);
}

kv_status kv_system_describe_at(const char *root, const struct kv_software *software,
                                kv_descriptor **descriptor)
{
    struct kv_host *host = calloc(1, sizeof *host);
    if (!host)
        return kv_fail_memory();
    kv_host_read(root, host);

    json_t *part = kv_json_with(json_object(), "build", build_to_json(software));
    part = kv_json_with_label(part, "kernel", host->kernel);
    part = kv_json_with(part, "cpu", cpu_to_json());
    part = kv_json_with(part, "gpus", gpus_to_json(&software->survey));
    part = kv_json_with(part, "rdma_ports", ports_to_json(host));
    if (host->memlock_known && host->memlock_bytes != UINT64_MAX)
        part = kv_json_with_count(part, "memlock_bytes", host->memlock_bytes);
    part = kv_json_with(part, "transports", transports_to_json(software));
    part = kv_json_with(part, "diagnoses", kv_diagnoses_to_json(software, host));
    free(host);
    return kv_descriptor_wrap(kv_json_with(kv_descriptor_root(), "system", part), descriptor);
}

kv_status kv_system_describe(kv_descriptor **descriptor)
{
    KV_REQUIRE(descriptor);
    struct kv_software *software = calloc(1, sizeof *software);
    if (!software)
        return kv_fail_memory();
    kv_software_probe(software);
    kv_status status = kv_system_describe_at("", software, descriptor);
    free(software);
    return status;
}
