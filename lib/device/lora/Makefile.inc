libkv_internal_la_SOURCES += \
	kernels/cpu/lora/expand.h \
	kernels/cpu/lora/kernels.h \
	kernels/cpu/lora/panel.h \
	kernels/cpu/lora/select.c \
	kernels/cpu/lora/shrink.h \
	kernels/cpu/lora/strip.h \
	kernels/cpu/lora/vector.h \
	kernels/cpu/vector/avx2.h \
	kernels/cpu/vector/avx512.h \
	kernels/cpu/vector/portable.h \
	kernels/cpu/vector/vector.h \
	kernels/lora.h \
	lib/device/lora/groups.c \
	lib/device/lora/host.h \
	lib/device/lora/tasks.c

# These need the same flags as attention's.
libkv_attention_la_SOURCES += kernels/cpu/lora/portable.c

if HAVE_AVX2
libkv_attention_avx2_la_SOURCES += kernels/cpu/lora/avx2.c
libkv_attention_avx512_la_SOURCES += kernels/cpu/lora/avx512.c
endif
