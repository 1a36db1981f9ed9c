# The tools link only to the public functions. tests/tools/structure.bats lists the private headers that they borrow.
TOOL_CPPFLAGS = $(AM_CPPFLAGS) -I$(srcdir)/bin -I$(srcdir)/lib
TOOL_LIBS = libkv-tools.la libkv.la $(JANSSON_LIBS)
# So that they find libkv under any prefix, without LD_LIBRARY_PATH or ldconfig.
TOOL_RPATH = -Wl,-rpath,'$$ORIGIN/../lib'

noinst_LTLIBRARIES += libkv-tools.la
libkv_tools_la_CPPFLAGS = $(TOOL_CPPFLAGS)
libkv_tools_la_SOURCES = \
	bin/common/cli.c \
	bin/common/cli.h \
	bin/common/layout_flags.c \
	bin/common/layout_flags.h \
	bin/common/output.c \
	bin/common/output.h \
	bin/common/process.c \
	bin/common/process.h \
	bin/common/progress.c \
	bin/common/progress.h \
	bin/common/sniff.c \
	bin/common/sniff.h \
	bin/common/table.c \
	bin/common/table.h \
	bin/common/table_file.c \
	bin/common/table_layout.c \
	bin/common/table_lora.c \
	bin/common/trees.c \
	bin/common/trees.h \
	bin/common/values.c

bin_PROGRAMS = bin/kv-serve bin/kv-send bin/kv-recv bin/kv-inspect bin/kv-ctl bin/kv-bench bin/lora-load

bin_kv_serve_SOURCES = \
	bin/kv-serve.c \
	bin/serve/launched.c \
	bin/serve/local.c \
	bin/serve/log.c \
	bin/serve/lora.c \
	bin/serve/rank.c \
	bin/serve/serve.h
bin_kv_serve_CPPFLAGS = $(TOOL_CPPFLAGS)
bin_kv_serve_LDADD = $(TOOL_LIBS)
bin_kv_serve_LDFLAGS = $(TOOL_RPATH)

bin_kv_send_SOURCES = bin/kv-send.c
bin_kv_send_CPPFLAGS = $(TOOL_CPPFLAGS)
bin_kv_send_LDADD = $(TOOL_LIBS)
bin_kv_send_LDFLAGS = $(TOOL_RPATH)

bin_kv_recv_SOURCES = bin/kv-recv.c
bin_kv_recv_CPPFLAGS = $(TOOL_CPPFLAGS)
bin_kv_recv_LDADD = $(TOOL_LIBS)
bin_kv_recv_LDFLAGS = $(TOOL_RPATH)

bin_kv_inspect_SOURCES = bin/kv-inspect.c
bin_kv_inspect_CPPFLAGS = $(TOOL_CPPFLAGS)
bin_kv_inspect_LDADD = $(TOOL_LIBS)
bin_kv_inspect_LDFLAGS = $(TOOL_RPATH)

bin_kv_ctl_SOURCES = bin/kv-ctl.c
bin_kv_ctl_CPPFLAGS = $(TOOL_CPPFLAGS)
bin_kv_ctl_LDADD = $(TOOL_LIBS)
bin_kv_ctl_LDFLAGS = $(TOOL_RPATH)

bin_lora_load_SOURCES = bin/lora-load.c bin/lora/sources.c bin/lora/sources.h
bin_lora_load_CPPFLAGS = $(TOOL_CPPFLAGS)
bin_lora_load_LDADD = $(TOOL_LIBS)
bin_lora_load_LDFLAGS = $(TOOL_RPATH)

# The baselines load UCX and the CUDA driver as the library does.
bin_kv_bench_CPPFLAGS = $(TOOL_CPPFLAGS)
bin_kv_bench_LDADD = $(TOOL_LIBS) -ldl -lm
bin_kv_bench_LDFLAGS = $(TOOL_RPATH)
bin_kv_bench_SOURCES = \
	bin/kv-bench.c \
	bin/bench/archives.c \
	bin/bench/attention.c \
	bin/bench/attention_load.c \
	bin/bench/attention_load.h \
	bin/bench/baseline.c \
	bin/bench/baseline.h \
	bin/bench/bench.c \
	bin/bench/bench.h \
	bin/bench/content.c \
	bin/bench/content.h \
	bin/bench/gpu.h \
	bin/bench/gpu_cases.c \
	bin/bench/host_cases.c \
	bin/bench/lora.c \
	bin/bench/lora.h \
	bin/bench/lora_apply.c \
	bin/bench/lora_churn.c \
	bin/bench/lora_ensure.c \
	bin/bench/lora_folder.c \
	bin/bench/lora_folder.h \
	bin/bench/lora_load.c \
	bin/bench/lora_pass.c \
	bin/bench/lora_pass.h \
	bin/bench/lora_rig.c \
	bin/bench/lora_rig.h \
	bin/bench/measure.c \
	bin/bench/measure.h \
	bin/bench/peer.c \
	bin/bench/plain_read.c \
	bin/bench/plain_read.h \
	bin/bench/pool.c \
	bin/bench/ranks.c \
	bin/bench/ranks.h \
	bin/bench/replay.c \
	bin/bench/replay.h \
	bin/bench/replay_optimum.c \
	bin/bench/replay_plot.c \
	bin/bench/replay_pool.c \
	bin/bench/replay_trace.c \
	bin/bench/replay_trace.h \
	bin/bench/soak.c \
	bin/bench/tier.c \
	bin/bench/transfer.c

if HAVE_UCX
bin_kv_bench_SOURCES += bin/bench/raw_ucx.c lib/transport/ucx_api.c
endif
if HAVE_CUDA
bin_kv_bench_SOURCES += bin/bench/gpu.c lib/device/cuda/api.c
else
bin_kv_bench_SOURCES += bin/bench/gpu_absent.c
endif
