kvinclude_HEADERS += lib/include/kv/lora.h

libkv_internal_la_SOURCES += \
	lib/lora/apply.c \
	lib/lora/batch.c \
	lib/lora/batch.h \
	lib/lora/cache.c \
	lib/lora/cache.h \
	lib/lora/content.c \
	lib/lora/describe.c \
	lib/lora/ensure.c \
	lib/lora/hold.c \
	lib/lora/index.c \
	lib/lora/index.h \
	lib/lora/load.c \
	lib/lora/requests.c \
	lib/lora/room.c \
	lib/lora/staged.c \
	lib/lora/staged.h \
	lib/lora/tasks.c \
	lib/lora/tier.c \
	lib/lora/tier.h \
	lib/lora/tier_size.c \
	lib/lora/upload.c
