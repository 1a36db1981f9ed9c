ACLOCAL_AMFLAGS = -I build-aux/m4

AM_CPPFLAGS = -D_GNU_SOURCE -I$(srcdir)/lib/include $(JANSSON_CFLAGS) $(UCX_CFLAGS) $(CUDA_CFLAGS)
# Contracted multiply-adds would make conversions differ between machines.
AM_CFLAGS = -std=c11 -pthread -ffp-contract=off $(WARNINGS)
INTERNAL_CPPFLAGS = $(AM_CPPFLAGS) -I$(srcdir)/lib -I$(srcdir)/kernels $(OPENSSL_CFLAGS) $(XXHASH_CFLAGS) \
	$(READERS_CFLAGS)

EXTRA_DIST = .ci .clang-format .clang-tidy LICENSE README.md setup
CLEANFILES =
noinst_LTLIBRARIES =

EXTRA_DIST += tests/conftest.py tests/engines tests/pytest.ini tests/python tests/vllm

# Whole folders are distributed, and Python leaves things in them.
dist-hook:
	find "$(distdir)" \( -name __pycache__ -o -name '*.egg-info' -o -name '*.so' -o -name '*.so.0' \
		-o -path '*/share/python/build' \) -prune -exec sh -c 'chmod -R u+w "$$@" && rm -r "$$@"' sh {} +

include lib/Makefile.inc
include bin/Makefile.inc
include man/Makefile.inc
include share/Makefile.inc
include tests/Makefile.inc
include tests/fake-gpu/Makefile.inc
include tests/faults/Makefile.inc
include tests/fuzz/Makefile.inc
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
