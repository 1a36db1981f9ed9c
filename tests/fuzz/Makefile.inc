# Needs a build by clang and without UCX, which `./setup fuzz` configures.
EXTRA_PROGRAMS = tests/fuzz/fuzz
tests_fuzz_fuzz_CPPFLAGS = $(INTERNAL_CPPFLAGS) -I$(srcdir)/bin -I$(srcdir)/tests
tests_fuzz_fuzz_LDADD = libkv-tools.la libkv-internal.la
tests_fuzz_fuzz_LDFLAGS = -fsanitize=fuzzer -Wl,--wrap=exit,--wrap=json_object_get \
	-Wl,--wrap=kv_channel_await,--wrap=kv_channel_next_request \
	-Wl,--wrap=kv_connect_tcp,--wrap=kv_connect_unix,--wrap=kv_listen_tcp
tests_fuzz_fuzz_SOURCES = \
	bin/bench/replay_trace.c \
	bin/inspect/prometheus.c \
	bin/inspect/scrape.c \
	bin/inspect/sources.c \
	lib/group/envelope.c \
	tests/fuzz/adapters.c \
	tests/fuzz/caches.c \
	tests/fuzz/conversations.c \
	tests/fuzz/conversations.h \
	tests/fuzz/fuzz.h \
	tests/fuzz/main.c \
	tests/fuzz/members.c \
	tests/fuzz/mutator.c \
	tests/fuzz/settings.c \
	tests/fuzz/tampering.c \
	tests/fuzz/tampering.h \
	tests/fuzz/texts.c \
	tests/fuzz/wire.c

CLEANFILES += tests/fuzz/fuzz
EXTRA_DIST += tests/fuzz/README.md tests/fuzz/regressions tests/fuzz/run tests/fuzz/seeds.py tests/fuzz/uninstrumented.txt
