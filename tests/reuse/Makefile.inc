# The tests of prefix reuse.

host_programs += tests/reuse/together
device_programs += tests/reuse/claims tests/reuse/random tests/reuse/transfers
gpu_programs += tests/reuse/streams
host_scripts += reuse

if HAVE_CMOCKA
libkv_testing_la_SOURCES += \
	tests/reuse/counted.c \
	tests/reuse/counted.h \
	tests/reuse/prompt.c \
	tests/reuse/prompt.h

tests_reuse_claims_CPPFLAGS = $(TEST_CPPFLAGS)
tests_reuse_claims_LDADD = $(TEST_LIBS)

tests_reuse_random_CPPFLAGS = $(TEST_CPPFLAGS)
tests_reuse_random_LDADD = $(TEST_LIBS)

tests_reuse_together_CPPFLAGS = $(TEST_CPPFLAGS)
tests_reuse_together_LDADD = $(TEST_LIBS)
tests_reuse_together_SOURCES = tests/group/job.c tests/reuse/together.c

tests_reuse_transfers_CPPFLAGS = $(TEST_CPPFLAGS)
tests_reuse_transfers_LDADD = $(TEST_LIBS)

if HAVE_CUDA
tests_reuse_streams_CPPFLAGS = $(TEST_CPPFLAGS)
tests_reuse_streams_LDADD = $(TEST_LIBS)
endif
endif
