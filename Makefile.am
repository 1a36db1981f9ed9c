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
dist_examples_DATA = share/examples/move.c
dist_examples_SCRIPTS = share/examples/demo.sh

benchdir = $(pkgdatadir)/bench
dist_bench_SCRIPTS = share/bench/attention_vs_pytorch.py

dist_man_MANS = \
	man/kv-bench.1 \
	man/kv-ctl.1 \
	man/kv-inspect.1 \
	man/kv-recv.1 \
	man/kv-send.1 \
	man/kv-serve.1 \
	man/lora-load.1 \
	man/libkv.3 \
	man/kv-attention.3 \
	man/kv-lora.3 \
	man/kv-sequences.3 \
	man/kv-transceiver.3 \
	man/kv-adapter.5 \
	man/kv-descriptor.5 \
	man/kv-archive.5 \
	man/kv-exchange.5 \
	man/kv-architecture.7 \
	man/kv-eviction.7 \
	man/kv-gpu.7 \
	man/kv-group.7 \
	man/kv-host-tier.7 \
	man/kv-layout.7 \
	man/kv-performance.7 \
	man/kv-reuse.7 \
	man/kv-security.7 \
	man/kv-tools.7

include lib/Makefile.inc
include bin/Makefile.inc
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
