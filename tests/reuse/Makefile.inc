# The tests of prefix reuse.

host_programs += tests/reuse/together
device_programs += tests/reuse/claims tests/reuse/random tests/reuse/transfers
gpu_programs += tests/reuse/streams
host_scripts += reuse

if HAVE_CMOCKA
counted_prompts = tests/reuse/counted.c tests/reuse/counted.h
chained_prompts = tests/reuse/prompt.c tests/reuse/prompt.h

tests_reuse_claims_CPPFLAGS = $(TEST_CPPFLAGS)
tests_reuse_claims_LDADD = $(TEST_LIBS)
tests_reuse_claims_SOURCES = tests/reuse/claims.c $(counted_prompts)

tests_reuse_random_CPPFLAGS = $(TEST_CPPFLAGS)
tests_reuse_random_LDADD = $(TEST_LIBS)
tests_reuse_random_SOURCES = tests/reuse/random.c $(chained_prompts)

tests_reuse_together_CPPFLAGS = $(TEST_CPPFLAGS)
tests_reuse_together_LDADD = $(TEST_LIBS)
tests_reuse_together_SOURCES = tests/group/job.c tests/reuse/together.c $(counted_prompts)

tests_reuse_transfers_CPPFLAGS = $(TEST_CPPFLAGS)
tests_reuse_transfers_LDADD = $(TEST_LIBS)
tests_reuse_transfers_SOURCES = tests/reuse/transfers.c $(chained_prompts)

if HAVE_CUDA
tests_reuse_streams_CPPFLAGS = $(TEST_CPPFLAGS)
tests_reuse_streams_LDADD = $(TEST_LIBS)
tests_reuse_streams_SOURCES = tests/reuse/streams.c $(counted_prompts)
endif
endif
