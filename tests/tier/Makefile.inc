# The tests of the host tier.

device_programs += tests/tier/hits tests/tier/pauses tests/tier/random
device_scripts += tier
gpu_programs += tests/tier/streams

if HAVE_CMOCKA
libkv_testing_la_SOURCES += \
	tests/tier/tale.c \
	tests/tier/tale.h \
	tests/tier/tiered.c \
	tests/tier/tiered.h

tests_tier_hits_CPPFLAGS = $(TEST_CPPFLAGS)
tests_tier_hits_LDADD = $(TEST_LIBS)

tests_tier_pauses_CPPFLAGS = $(TEST_CPPFLAGS)
tests_tier_pauses_LDADD = $(TEST_LIBS)

tests_tier_random_CPPFLAGS = $(TEST_CPPFLAGS)
tests_tier_random_LDADD = $(TEST_LIBS)

if HAVE_CUDA
tests_tier_streams_CPPFLAGS = $(TEST_CPPFLAGS)
tests_tier_streams_LDADD = $(TEST_LIBS)
endif
endif
