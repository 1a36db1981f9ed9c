ACLOCAL_AMFLAGS = -I build-aux/m4

AM_CPPFLAGS = -D_GNU_SOURCE -I$(srcdir)/lib/include $(JANSSON_CFLAGS) $(UCX_CFLAGS) $(CUDA_CFLAGS)
# Contracted multiply-adds would make conversions differ between machines.
AM_CFLAGS = -std=c11 -pthread -ffp-contract=off $(WARNINGS)
INTERNAL_CPPFLAGS = $(AM_CPPFLAGS) -I$(srcdir)/lib -I$(srcdir)/kernels $(OPENSSL_CFLAGS) $(XXHASH_CFLAGS) \
	$(READERS_CFLAGS)

EXTRA_DIST = .ci .clang-format .clang-tidy LICENSE README.md setup
CLEANFILES =
noinst_LTLIBRARIES =

dist_pkgdata_DATA = share/descriptor.schema.json

systemddir = $(prefix)/lib/systemd/system
nodist_systemd_DATA = share/kv-serve@.service
CLEANFILES += $(nodist_systemd_DATA)
EXTRA_DIST += share/kv-serve@.service.in

share/kv-serve@.service: share/kv-serve@.service.in Makefile
	$(AM_V_GEN)$(MKDIR_P) share && sed 's|[@]bindir[@]|$(bindir)|' $(srcdir)/share/kv-serve@.service.in >$@

examplesdir = $(pkgdatadir)/examples
dist_examples_DATA = share/examples/engine.c share/examples/move.c
dist_examples_SCRIPTS = share/examples/demo.sh share/examples/demo_llm.py share/examples/vllm_proxy.py

EXTRA_DIST += share/python tests/conftest.py tests/engines tests/pytest.ini tests/python tests/vllm

benchdir = $(pkgdatadir)/bench
dist_bench_SCRIPTS = share/bench/attention_vs_pytorch.py share/bench/holding.py share/bench/python_overhead.py

include lib/Makefile.inc
include bin/Makefile.inc
include man/Makefile.inc
include tests/Makefile.inc
include tests/fake-gpu/Makefile.inc
include tests/faults/Makefile.inc
include tests/steps/Makefile.inc
include tests/sequences/Makefile.inc
include tests/attention/Makefile.inc
include tests/adapter/Makefile.inc
include tests/lora/Makefile.inc
include tests/apply/Makefile.inc
include tests/archive/Makefile.inc
include tests/attach/Makefile.inc
include tests/prefix/Makefile.inc
include tests/reuse/Makefile.inc
include tests/tier/Makefile.inc
include lib/adapter/Makefile.inc
include lib/attach/Makefile.inc
include lib/attention/Makefile.inc
include lib/lora/Makefile.inc
include lib/prefix/Makefile.inc
include lib/device/lora/Makefile.inc
include lib/group/Makefile.inc
include lib/report/Makefile.inc
include lib/store/Makefile.inc
