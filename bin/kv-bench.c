#include "bench/bench.h"
#include "common/layout_flags.h"
#include "common/process.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_LORA_TOKENS 65536
#define MOONCAKE_BLOCK 512

static char runtime_folder[] = "/tmp/kv-bench-XXXXXX";
static struct bench_settings settings = {.device = "cpu",
                                         .rounds = 3,
                                         .transfers = 10000,
                                         .concurrency = 64,
                                         .adapters = 2000,
                                         .folder = runtime_folder};
static struct replay_settings replay;
static pid_t folder_owner;

static const struct flag flags[] = {
    {"case", "LIST", "run only these cases", parse_text, &settings.cases, 0},
    {"to", "FILE", "the destination's descriptor (TP 2, PP 2, blocks of 64)", parse_text, &settings.to_file,
     0},
    {"rounds", "N", "measurements, of which the median is shown (3)", parse_positive, &settings.rounds, 0},
    {"device", "D", "where the pools are, as for kv-serve (cpu)", parse_text, &settings.device, 0},
    {"to-device", "D", "other GPUs for the destination", parse_text, &settings.to_device, 0},
    {"peer", "HOST:PORT", "measure the link from this running pool instead", parse_text, &settings.peer, 0},
    {"files", "FOLDER", "where the archive cases write (a new one in /tmp)", parse_text, &settings.files, 0},
    {"transfers", "N", "soak: how many (10000)", parse_tokens, &settings.transfers, 0},
    {"concurrency", "N", "soak: how many at once (64)", parse_positive, &settings.concurrency, 0},
    {"adapters", "N", "lora: how many are churned (2000)", parse_positive, &settings.adapters, 0},
    {"seed", "S", "decides the soak's lengths and cancels, and the churn (0)", parse_number, &settings.seed,
     0},
    {"blocks", "N[,N...]", "replay: the sizes of the cache (a sweep)", parse_numbers, &replay.blocks, 0},
    {"policy", "P", "replay: evict by adaptive or lru (adaptive)", parse_text, &replay.policy, 0},
    {"trace-block", "N", "replay: the tokens that a hash id stands for (512)", parse_positive,
     &replay.block_tokens, 0},
    {"plot", "FILE", "replay: also draw the hit rates, as SVG", parse_text, &replay.plot, 0},
    {0},
};

static const struct tool tool = {
    "kv-bench",
    "Usage: kv-bench transfer [LAYOUT] [--tokens N] [--to FILE] [--device D] [--case LIST]\n"
    "       kv-bench transfer --peer HOST:PORT [--tokens N]\n"
    "       kv-bench soak [LAYOUT] [--transfers N] [--concurrency N]\n"
    "       kv-bench pool\n"
    "       kv-bench attention [--tokens N] [--order O] [--block N] [--device D] [--case LIST]\n"
    "       kv-bench lora [--model M] [--layers N] [--tokens N] [--adapters N] [--device D] [--case LIST]\n"
    "       kv-bench tier [LAYOUT] [--tokens N] --device D\n"
    "       kv-bench replay TRACE [LAYOUT] [--blocks N[,N...] | --size BYTES] [--policy P] [--plot FILE]\n"
    "Measure transfers beside their baselines, checking every value; run many at once, with cancels;\n"
    "measure the bookkeeping of a decode step and a fork; measure attention, LoRA adapters or the host\n"
    "tier; or show the hit rate that a trace of requests gets from prefix caches of several sizes.\n"
    "LAYOUT is the source (--model llama-3.1-8b --tp 4, 8192 tokens). The cases are small, small-first and\n"
    "layer-wise; on the host shm-reshard, shm-reshard-vs-ucx, shm-reorder, shm-convert, ucx-tcp, tcp, "
    "footprint,\n"
    "archive-write, archive-read and archive-read-cold;\n"
    "on GPUs cuda-ipc-reshard, cuda-ipc-reorder, cuda-ipc-convert, gpu-to-host, host-to-gpu and kernel; "
    "and,\n"
    "only if they are named, layer-wise-tcp and nccl.\n"
    "Attention has decode-bf16, decode-f16, decode-fp8, decode-long, prefill and decode-in-transfer.\n"
    "LoRA has load, load-f32, load-evicting, ensure, apply, apply-prefill and churn; on GPUs also upload.\n",
    {flags, capacity_flags, layout_flags, client_flags},
};

static int remove_entry(const char *path, const struct stat *about, int type, struct FTW *place)
{
    (void)about, (void)type, (void)place;
    return remove(path);
}

static void remove_runtime_folder(void)
{
    if (getpid() == folder_owner)
        nftw(runtime_folder, remove_entry, 2, FTW_DEPTH | FTW_PHYS);
}

/* The benchmark's pools and key stay apart from the user's. */
static void use_own_runtime_folder(void)
{
    if (!mkdtemp(runtime_folder))
        fail_system("cannot create a folder in /tmp");
    setenv("KV_RUNTIME_DIR", runtime_folder, true);
    folder_owner = getpid();
    atexit(remove_runtime_folder);
}

static void choose_default_layout(bool soaks)
{
    static const uint32_t heads = 4;
    static const uint32_t dim = 64;
    if (!layout_flags_name_a_model() && soaks) {
        layout_options.layers = layout_options.layers ? layout_options.layers : 4;
        layout_options.kv_heads =
            layout_options.kv_heads.count ? layout_options.kv_heads : (kv_numbers){&heads, 1};
        layout_options.head_dim = (kv_numbers){&dim, 1};
        layout_options.tp = layout_options.tp ? layout_options.tp : 2;
    }
    if (!layout_flags_name_a_model())
        layout_options.model = "llama-3.1-8b";
    if (!layout_options.tp && layout_options.model)
        layout_options.tp = 4;
}

static int run_pool(void)
{
    if (settings.cases || settings.to_file || settings.peer || strcmp(settings.device, "cpu") != 0 ||
        layout_flags_given() || capacity_given())
        usage_error("pool has its own layout and cases, on the host, and takes only --rounds");
    bench_pool(&settings);
    return bench_exit_code();
}

static bool shapes_more_than_pages(void)
{
    kv_layout_options given = layout_options;
    layout_options.order = NULL;
    layout_options.tokens_per_block = 0;
    bool shapes_more = layout_flags_given();
    layout_options = given;
    return shapes_more;
}

static int run_attention(void)
{
    if (settings.to_file || settings.to_device || settings.peer || shapes_more_than_pages() ||
        capacity.bytes || capacity.rank_bytes)
        usage_error("attention has its own layout, and takes only --tokens, --order, --block, --device, "
                    "--case and --rounds");
    prepare_environment();
    use_own_runtime_folder();
    bench_attention(&settings);
    return bench_exit_code();
}

static bool shapes_more_than_a_model(void)
{
    kv_layout_options given = layout_options;
    layout_options.model = NULL;
    layout_options.layers = 0;
    bool shapes_more = layout_flags_given();
    layout_options = given;
    return shapes_more;
}

static int run_lora(void)
{
    if (settings.to_file || settings.to_device || settings.peer || shapes_more_than_a_model() ||
        capacity.bytes || capacity.rank_bytes)
        usage_error("lora measures one rank, and takes only --model, --layers, --tokens, --adapters, --seed, "
                    "--device, --case and --rounds");
    if (capacity.tokens > MOST_LORA_TOKENS)
        usage_error("lora takes --tokens up to %d", MOST_LORA_TOKENS);
    if (!layout_options.model)
        layout_options.model = "llama-3.1-8b";
    prepare_environment();
    use_own_runtime_folder();
    bench_lora(&settings);
    return bench_exit_code();
}

static int run_tier(void)
{
    if (settings.cases || settings.to_file || settings.to_device || settings.peer || capacity.host_tokens ||
        capacity.host_bytes)
        usage_error("tier sizes its own host tier, and takes only a layout, its size, --device and --rounds");
    if (strncmp(settings.device, "cuda", strlen("cuda")) != 0)
        usage_error("tier measures a pool on a GPU; give --device cuda");
    prepare_environment();
    choose_default_layout(false);
    bench_tier(&settings);
    return bench_exit_code();
}

static int run_replay(struct operands operands)
{
    kv_capacity sizes = {sizeof sizes, .tokens = capacity.tokens, .bytes = capacity.bytes};
    if (operands.count != 2)
        usage_error("replay takes one trace, or - for standard input");
    if (settings.cases || settings.to_file || settings.to_device || settings.peer ||
        strcmp(settings.device, "cpu") != 0 || memcmp(&capacity, &sizes, sizeof sizes) != 0)
        usage_error("replay runs on the host, and takes only a layout, --blocks, --size, --tokens, --policy, "
                    "--trace-block and --plot");
    if ((replay.blocks.count > 0) + (capacity.bytes > 0) + (capacity.tokens > 0) > 1)
        usage_error("give only one of --blocks, --size and --tokens");
    if (!replay.block_tokens)
        replay.block_tokens = MOONCAKE_BLOCK;
    return bench_replay(&replay, operands.values[1]);
}

int main(int argc, char **argv)
{
    struct operands operands = parse_command_line(&tool, argc, argv);
    if (operands.count > 0 && strcmp(operands.values[0], "replay") == 0)
        return run_replay(operands);
    if (replay.blocks.count || replay.policy || replay.plot || replay.block_tokens)
        usage_error("--blocks, --policy, --trace-block and --plot are for replay");
    if (operands.count == 1 && strcmp(operands.values[0], "pool") == 0)
        return run_pool();
    if (operands.count == 1 && strcmp(operands.values[0], "attention") == 0)
        return run_attention();
    if (operands.count == 1 && strcmp(operands.values[0], "lora") == 0)
        return run_lora();
    if (operands.count == 1 && strcmp(operands.values[0], "tier") == 0)
        return run_tier();
    bool soaks = operands.count == 1 && strcmp(operands.values[0], "soak") == 0;
    if (!soaks && (operands.count != 1 || strcmp(operands.values[0], "transfer") != 0))
        usage_error("name the benchmark to run: transfer, soak, pool, attention, lora, tier or replay");
    if (settings.peer &&
        (soaks || settings.cases || settings.to_file || layout_flags_given() || !strchr(settings.peer, ':')))
        usage_error(
            "--peer takes HOST:PORT, is for transfer, and uses that pool's layout and cases of its own");

    prepare_environment();
    keep_nccl_on_loopback();
    if (settings.peer) {
        bench_peer(&settings);
        return bench_exit_code();
    }
    choose_default_layout(soaks);
    use_own_runtime_folder();
    (soaks ? bench_soak : bench_transfer)(&settings);
    return bench_exit_code();
}
