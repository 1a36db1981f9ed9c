libkv_internal_la_SOURCES += \
	lib/prefix/eviction.c \
	lib/prefix/eviction.h \
	lib/prefix/index.c \
	lib/prefix/index.h \
	lib/prefix/index_table.c \
	lib/prefix/index_table.h \
	lib/prefix/transcript.c \
	lib/prefix/transcript.h
