# The tests of applying adapters.

host_programs += tests/apply/host_bits
device_programs += tests/apply/kernels

if HAVE_CMOCKA
tests_apply_host_bits_CPPFLAGS = $(TEST_CPPFLAGS)
tests_apply_host_bits_LDADD = $(attention_test_libs)

tests_apply_kernels_CPPFLAGS = $(TEST_CPPFLAGS)
tests_apply_kernels_LDADD = $(attention_test_libs)
tests_apply_kernels_SOURCES = tests/apply/jobs.c tests/apply/jobs.h tests/apply/kernels.c
endif
