libkv_internal_la_SOURCES += \
	kernels/lora.h
