# The stand-ins have rules of their own, since they take none of the user's flags: they are never installed,
# and a sanitizer cannot follow their fibres.
FAKE_GPU = tests/fake-gpu
FAKE_GPU_OBJECTS = $(FAKE_GPU)/objects

fake_gpu_sources = \
	checks/kernels.cu \
	driver/allocation.cpp \
	driver/call.cpp \
	driver/capture.cpp \
	driver/context.cpp \
	driver/copy.cpp \
	driver/error_names.cpp \
	driver/errors.cpp \
	driver/event.cpp \
	driver/host_function.cpp \
	driver/injection.cpp \
	driver/machine.cpp \
	driver/module.cpp \
	driver/physical.cpp \
	driver/pinned.cpp \
	driver/region.cpp \
	driver/stream.cpp \
	driver/system.cpp \
	driver/virtual_memory.cpp \
	processor/async_copies.cpp \
	processor/attention_kernels.cu \
	processor/fibre.cpp \
	processor/grid.cpp \
	processor/halves.cpp \
	processor/kernel.cpp \
	processor/lora_kernels.cu \
	processor/matrices.cpp \
	processor/memory_checks.cpp \
	processor/product_kernels.cu

fake_gpu_products = $(FAKE_GPU)/libcuda.so.1 $(FAKE_GPU)/run
if HAVE_NCCL
fake_gpu_sources += nccl/calls.cpp nccl/communicator.cpp nccl/link.cpp
fake_gpu_products += $(FAKE_GPU)/libnccl.so.2
endif
fake_gpu_objects = $(fake_gpu_sources:%=$(FAKE_GPU_OBJECTS)/%.o)

# LeakSanitizer misreads thread-local storage that is allocated late, hence the model.
fake_gpu_flags = -std=c++17 -O2 -g1 -fPIC -fno-semantic-interposition -ftls-model=initial-exec -pthread \
	-fcf-protection=none -Wall -Wextra -Wshadow $(filter -Werror,$(WARNINGS)) -MMD -MP \
	-I$(srcdir)/$(FAKE_GPU) $(CUDA_CFLAGS)

# processor/memory_checks.cpp takes the sanitizers' calls.
fake_gpu_kernel_flags = -x c++ -include processor/prelude.hpp -I$(srcdir)/kernels -I$(srcdir)/lib/include \
	-ffp-contract=off -fno-strict-aliasing -fno-exceptions -Wno-unknown-pragmas -Wframe-larger-than=65536 \
	-fsanitize=thread,alignment -fno-sanitize-recover=alignment --param tsan-instrument-func-entry-exit=0

# With a private C++ runtime, exceptions work inside a C program that was built with AddressSanitizer.
fake_gpu_link = $(CXX) -shared -pthread -static-libstdc++ -static-libgcc -Wl,-z,defs,-z,nodelete,-soname,$(@F)

if HAVE_CUDA
noinst_DATA = $(fake_gpu_products)

$(FAKE_GPU_OBJECTS)/%.cpp.o: $(srcdir)/$(FAKE_GPU)/%.cpp
	$(AM_V_GEN)$(MKDIR_P) $(@D) && $(CXX) $(fake_gpu_flags) -c -o $@ $<

$(FAKE_GPU_OBJECTS)/%.cu.o: $(srcdir)/$(FAKE_GPU)/%.cu
	$(AM_V_GEN)$(MKDIR_P) $(@D) && $(CXX) $(fake_gpu_flags) $(fake_gpu_kernel_flags) -c -o $@ $<

$(FAKE_GPU)/libcuda.so.1: $(fake_gpu_objects) $(FAKE_GPU)/exports.map $(FAKE_GPU)/shared-memory.ld
	$(AM_V_GEN)$(fake_gpu_link) -o $@ $(fake_gpu_objects) \
		-Wl,--version-script,$(srcdir)/$(FAKE_GPU)/exports.map,-T,$(srcdir)/$(FAKE_GPU)/shared-memory.ld

# NCCL shares the driver's lock and queues, so its code is in libcuda.so.1, where dlsym finds it through this.
$(FAKE_GPU)/libnccl.so.2: $(FAKE_GPU)/libcuda.so.1
	$(AM_V_GEN)$(fake_gpu_link) -o $@ -Wl,--no-as-needed,-rpath,'$$ORIGIN' $(FAKE_GPU)/libcuda.so.1

$(FAKE_GPU)/run: $(FAKE_GPU)/run.sh
	$(AM_V_GEN)$(MKDIR_P) $(@D) && $(INSTALL_SCRIPT) $(srcdir)/$(FAKE_GPU)/run.sh $@

-include $(fake_gpu_objects:.o=.d)

if HAVE_CMOCKA
check_PROGRAMS += tests/fake-gpu/strictness
tests_fake_gpu_strictness_CPPFLAGS = $(AM_CPPFLAGS) $(CMOCKA_CFLAGS)
tests_fake_gpu_strictness_LDADD = -L$(FAKE_GPU) -l:libcuda.so.1 $(CMOCKA_LIBS) -ldl
tests_fake_gpu_strictness_DEPENDENCIES = $(fake_gpu_products)
tests_fake_gpu_strictness_SOURCES = \
	tests/fake-gpu/checks/capture.c \
	tests/fake-gpu/checks/instructions.c \
	tests/fake-gpu/checks/main.c \
	tests/fake-gpu/checks/memory.c \
	tests/fake-gpu/checks/order.c \
	tests/fake-gpu/checks/process.c \
	tests/fake-gpu/checks/sharing.c \
	tests/fake-gpu/checks/support.c \
	tests/fake-gpu/checks/support.h \
	tests/fake-gpu/checks/threads.c
if HAVE_NCCL
tests_fake_gpu_strictness_SOURCES += tests/fake-gpu/checks/nccl.c
endif

$(tests_fake_gpu_strictness_OBJECTS): $(FAKE_GPU_OBJECTS)/checks.fatbin

$(FAKE_GPU_OBJECTS)/checks.fatbin: $(FAKE_GPU)/checks/kernels.cu kernels/cuda/ptx.cuh
	$(AM_V_GEN)$(MKDIR_P) $(@D) && $(NVCC) -fatbin -std=c++17 -arch=sm_80 -I$(srcdir)/kernels \
		-I$(srcdir)/lib/include -o $@ $(srcdir)/$(FAKE_GPU)/checks/kernels.cu
endif
endif

CLEANFILES += $(fake_gpu_products) $(fake_gpu_objects) $(fake_gpu_objects:.o=.d) $(FAKE_GPU_OBJECTS)/checks.fatbin
EXTRA_DIST += $(addprefix $(FAKE_GPU)/,README.md checks/kernels.cu control.h cuda driver \
	exports.map nccl processor run.sh shared-memory.ld)
