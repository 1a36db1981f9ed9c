kvinclude_HEADERS += lib/include/kv/lora.h

libkv_internal_la_SOURCES += \
	lib/lora/staged.h
