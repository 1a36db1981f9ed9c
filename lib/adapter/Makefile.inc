kvinclude_HEADERS += lib/include/kv/adapter.h

libkv_internal_la_SOURCES += \
	lib/adapter/adapter.h \
	lib/adapter/model.h

# Reading adapters.
libkv_internal_la_SOURCES += \
	lib/adapter/adapter_describe.c \
	lib/adapter/contents.c \
	lib/adapter/contents.h \
	lib/adapter/create.c \
	lib/adapter/fill.c \
	lib/adapter/hash.c \
	lib/adapter/leaves.c \
	lib/adapter/open.c \
	lib/adapter/visit.c
