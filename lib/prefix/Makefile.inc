libkv_internal_la_SOURCES += \
	lib/prefix/eviction.h \
	lib/prefix/eviction_adaptive.c \
	lib/prefix/eviction_ghosts.c \
	lib/prefix/eviction_ghosts.h \
	lib/prefix/eviction_lru.c \
	lib/prefix/eviction_odds.c \
	lib/prefix/eviction_odds.h \
	lib/prefix/index.c \
	lib/prefix/index.h \
	lib/prefix/index_table.c \
	lib/prefix/index_table.h \
	lib/prefix/transcript.c \
	lib/prefix/transcript.h
