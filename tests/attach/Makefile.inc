# The tests of attached and adopted pools.

device_programs += tests/attach/deaths tests/attach/random tests/attach/rules \
	tests/adopt/failures tests/adopt/misuse tests/adopt/random tests/adopt/rules tests/adopt/scales
gpu_programs += tests/adopt/gpu

if HAVE_CMOCKA
libkv_testing_la_SOURCES += \
	tests/adopt/tensors.c \
	tests/adopt/tensors.h \
	tests/c/child.c \
	tests/c/child.h

tests_attach_deaths_CPPFLAGS = $(TEST_CPPFLAGS)
tests_attach_deaths_LDADD = $(TEST_LIBS)

tests_attach_random_CPPFLAGS = $(TEST_CPPFLAGS)
tests_attach_random_LDADD = $(TEST_LIBS)

tests_attach_rules_CPPFLAGS = $(TEST_CPPFLAGS)
tests_attach_rules_LDADD = $(TEST_LIBS)

tests_adopt_failures_CPPFLAGS = $(TEST_CPPFLAGS)
tests_adopt_failures_LDADD = $(TEST_LIBS)

tests_adopt_misuse_CPPFLAGS = $(TEST_CPPFLAGS)
tests_adopt_misuse_LDADD = $(TEST_LIBS)

tests_adopt_random_CPPFLAGS = $(TEST_CPPFLAGS)
tests_adopt_random_LDADD = $(TEST_LIBS)

tests_adopt_rules_CPPFLAGS = $(TEST_CPPFLAGS)
tests_adopt_rules_LDADD = $(TEST_LIBS)

tests_adopt_scales_CPPFLAGS = $(TEST_CPPFLAGS)
tests_adopt_scales_LDADD = $(TEST_LIBS)

if HAVE_CUDA
tests_adopt_gpu_CPPFLAGS = $(TEST_CPPFLAGS)
tests_adopt_gpu_LDADD = $(TEST_LIBS)
endif
endif
