# Tests that need no device; those that run on both kinds; and those for GPUs alone.
host_programs = tests/c/adapters tests/c/descriptors tests/c/heap tests/c/kernels tests/c/tasks
host_scripts = bench capacity completion examples hosts inspect limits manual models operations partition \
	sequences-files soak steps structure trtllm usage wire
device_programs = tests/c/layers tests/c/leases tests/c/moves tests/c/planner tests/c/pool tests/c/sharing \
	tests/c/staging tests/c/transceiver tests/c/transfers
device_scripts = faults files lora sequences serve transfer
gpu_programs = tests/gpu/attention_kernels tests/gpu/attention_streams tests/gpu/failures tests/gpu/kernels \
	tests/gpu/streams tests/gpu/transports
gpu_scripts = gpu system

if HAVE_CMOCKA
TEST_CPPFLAGS = $(INTERNAL_CPPFLAGS) -I$(srcdir)/tests $(CMOCKA_CFLAGS)
TEST_LIBS = libkv-testing.la $(shared_images) libkv-internal.la $(CMOCKA_LIBS)

# A copy of the GPU's kernels in each test program would be most of the bundle, so they share a library.
if HAVE_CUDA
images_library = $(abs_builddir)/tests/libkv-images.so
shared_images = $(KEEP_LIBRARIES) $(images_library)
CLEANFILES += $(images_library)
$(images_library): $(cuda_images)
	$(AM_V_GEN)$(MKDIR_P) tests && $(CC) -shared -fPIC -o $@ $^
endif

check_LTLIBRARIES = libkv-testing.la
libkv_testing_la_CPPFLAGS = $(TEST_CPPFLAGS)
libkv_testing_la_SOURCES = \
	tests/c/improvise.c \
	tests/c/improvise.h \
	tests/c/naive.c \
	tests/c/naive.h \
	tests/c/pair.c \
	tests/c/pair.h \
	tests/c/pool_memory.c \
	tests/c/pool_memory.h \
	tests/c/served.c \
	tests/c/served.h \
	tests/c/stepper.c \
	tests/c/stepper.h \
	tests/c/story.c \
	tests/c/story.h \
	tests/c/support.c \
	tests/c/support.h

check_PROGRAMS = $(host_programs) $(device_programs)

tests_c_adapters_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_adapters_LDADD = $(TEST_LIBS)

tests_c_descriptors_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_descriptors_LDADD = $(TEST_LIBS)

tests_c_heap_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_heap_LDADD = $(TEST_LIBS)

tests_c_kernels_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_kernels_LDADD = $(TEST_LIBS)

tests_c_tasks_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_tasks_LDADD = $(TEST_LIBS)

tests_c_layers_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_layers_LDADD = $(TEST_LIBS)

tests_c_staging_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_staging_LDADD = $(TEST_LIBS)

tests_c_transceiver_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_transceiver_LDADD = $(TEST_LIBS)

tests_c_leases_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_leases_LDADD = $(TEST_LIBS)

tests_c_moves_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_moves_LDADD = $(TEST_LIBS)

tests_c_sharing_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_sharing_LDADD = $(TEST_LIBS)

tests_c_planner_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_planner_LDADD = $(TEST_LIBS)

tests_c_pool_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_pool_LDADD = $(TEST_LIBS)

tests_c_transfers_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_transfers_LDADD = $(TEST_LIBS)

if HAVE_CUDA
libkv_testing_la_SOURCES += \
	tests/gpu/cuda_aware_ucx.c \
	tests/gpu/cuda_aware_ucx.h \
	tests/gpu/engine.c \
	tests/gpu/engine.h

check_PROGRAMS += $(gpu_programs)

attention_rig = tests/gpu/attention_rig.c tests/gpu/attention_rig.h

tests_gpu_attention_kernels_CPPFLAGS = $(TEST_CPPFLAGS)
tests_gpu_attention_kernels_LDADD = $(attention_test_libs)
tests_gpu_attention_kernels_SOURCES = tests/gpu/attention_kernels.c $(attention_rig)

tests_gpu_attention_streams_CPPFLAGS = $(TEST_CPPFLAGS)
tests_gpu_attention_streams_LDADD = $(attention_test_libs)
tests_gpu_attention_streams_SOURCES = tests/gpu/attention_streams.c $(attention_rig)

tests_gpu_failures_CPPFLAGS = $(TEST_CPPFLAGS)
tests_gpu_failures_LDADD = $(TEST_LIBS)

tests_gpu_kernels_CPPFLAGS = $(TEST_CPPFLAGS)
tests_gpu_kernels_LDADD = $(TEST_LIBS)

tests_gpu_streams_CPPFLAGS = $(TEST_CPPFLAGS)
tests_gpu_streams_LDADD = $(TEST_LIBS)

tests_gpu_transports_CPPFLAGS = $(TEST_CPPFLAGS)
tests_gpu_transports_LDADD = $(TEST_LIBS)
endif
endif

built = $(filter $(check_PROGRAMS),$(1))
bats_files = $(1:%=$(srcdir)/tests/tools/%.bats)

if HAVE_CUDA
tests_on_stand_in = --on-gpu tests/fake-gpu/run \
	$(call built,tests/fake-gpu/strictness $(gpu_programs) $(device_programs)) \
	$(call bats_files,$(gpu_scripts) $(device_scripts))
endif

# The tools are tested as installed, under the build folder.
.PHONY: build-tests bundle run-tests stage
stage: all-am
	$(AM_V_at)$(MAKE) -s install DESTDIR=$(abs_builddir)/staged >/dev/null 2>&1

suites = $(call built,$(host_programs) $(device_programs)) $(call bats_files,$(host_scripts) $(device_scripts)) \
	$(tests_on_stand_in)
unselected = $(filter-out $(shell $(srcdir)/tests/run --list $(suites)),$(suites))

# Unlike `check`, these leave out the programs that KV_TEST_ONLY does not select.
build-tests: $(filter-out $(unselected),$(check_PROGRAMS)) $(check_DATA) stage

check-local: run-tests
run-tests: build-tests
	$(AM_V_at)KV_TEST_PREFIX=$(abs_builddir)/staged$(prefix) KV_TEST_UCX=$(have_ucx) KV_TEST_NCCL=$(have_nccl) \
		KV_TEST_FAULTS=$(abs_builddir)/tests/faults KV_TEST_PTXAS=$(wildcard $(abs_builddir)/kernels/cuda) \
		PATH=$(abs_builddir)/staged$(bindir):$$PATH \
		LD_LIBRARY_PATH=$(abs_builddir)/staged$(libdir)$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH} \
		$(srcdir)/tests/run $(suites)

bundle: $(call built,$(gpu_programs) $(device_programs)) stage
	@test -n "$(call built,$(gpu_programs))" || { echo "a bundle needs a build with CUDA and cmocka" >&2; exit 1; }
	$(AM_V_at)$(srcdir)/tests/bundle/pack.sh $(abs_builddir)/$(PACKAGE)-$(VERSION)-gpu.tar.xz staged$(prefix) \
		$(srcdir) $(gpu_programs) $(device_programs)

clean-local:
	rm -rf staged $(PACKAGE)-*-gpu.tar.xz

EXTRA_DIST += tests/bundle tests/package tests/run tests/tools
