# Reports on this host and on other systems' state.
libkv_internal_la_SOURCES += \
	lib/report/bytes.h \
	lib/report/diagnoses.c \
	lib/report/host.c \
	lib/report/http.c \
	lib/report/http.h \
	lib/report/software.c \
	lib/report/system.c \
	lib/report/system.h \
	lib/report/trtllm.c \
	lib/report/trtllm.h \
	lib/report/trtllm_parse.c \
	lib/report/trtllm_unwrap.c

libkv_tools_la_SOURCES += \
	bin/common/table_pool.c \
	bin/common/table_report.c

bin_kv_inspect_SOURCES += \
	bin/inspect/inspect.h \
	bin/inspect/diff.c \
	bin/inspect/pair.c \
	bin/inspect/prometheus.c \
	bin/inspect/scrape.c \
	bin/inspect/sources.c \
	bin/inspect/trtllm.c \
	bin/inspect/trtllm_refusals.c \
	bin/inspect/watch.c

host_programs += tests/c/system tests/c/trtllm

if HAVE_CMOCKA
tests_c_system_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_system_LDADD = $(TEST_LIBS)

tests_c_trtllm_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_trtllm_LDADD = $(TEST_LIBS)
endif
