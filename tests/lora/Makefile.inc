# The tests of the adapter cache.

device_programs += tests/lora/apply tests/lora/files tests/lora/frugality tests/lora/identity \
	tests/lora/misuse tests/lora/random tests/lora/threads tests/lora/tiers tests/lora/vectors
gpu_programs += tests/lora/streams

if HAVE_CMOCKA
check_LTLIBRARIES += libkv-lora-testing.la
libkv_lora_testing_la_CPPFLAGS = $(TEST_CPPFLAGS)
libkv_lora_testing_la_SOURCES = \
	tests/lora/product.c \
	tests/lora/product.h \
	tests/lora/rig.c \
	tests/lora/rig.h \
	tests/lora/weights.c \
	tests/lora/weights.h

lora_test_libs = libkv-lora-testing.la $(attention_test_libs)

tests_lora_apply_CPPFLAGS = $(TEST_CPPFLAGS)
tests_lora_apply_LDADD = $(lora_test_libs)

tests_lora_files_CPPFLAGS = $(TEST_CPPFLAGS)
tests_lora_files_LDADD = $(lora_test_libs)

tests_lora_frugality_CPPFLAGS = $(TEST_CPPFLAGS)
tests_lora_frugality_LDADD = $(lora_test_libs)
tests_lora_frugality_LDFLAGS = $(wrap_allocators)
tests_lora_frugality_SOURCES = tests/lora/frugality.c $(failing_allocators)

tests_lora_identity_CPPFLAGS = $(TEST_CPPFLAGS)
tests_lora_identity_LDADD = $(lora_test_libs)

tests_lora_misuse_CPPFLAGS = $(TEST_CPPFLAGS)
tests_lora_misuse_LDADD = $(lora_test_libs)

tests_lora_random_CPPFLAGS = $(TEST_CPPFLAGS)
tests_lora_random_LDADD = $(lora_test_libs)
tests_lora_random_SOURCES = tests/lora/model.c tests/lora/model.h tests/lora/random.c

tests_lora_threads_CPPFLAGS = $(TEST_CPPFLAGS)
tests_lora_threads_LDADD = $(lora_test_libs)

tests_lora_tiers_CPPFLAGS = $(TEST_CPPFLAGS)
tests_lora_tiers_LDADD = $(lora_test_libs)

tests_lora_vectors_CPPFLAGS = $(TEST_CPPFLAGS)
tests_lora_vectors_LDADD = $(lora_test_libs)

if HAVE_CUDA
tests_lora_streams_CPPFLAGS = $(TEST_CPPFLAGS)
tests_lora_streams_LDADD = $(lora_test_libs)
endif
endif
