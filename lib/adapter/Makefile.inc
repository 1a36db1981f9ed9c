kvinclude_HEADERS += lib/include/kv/adapter.h

libkv_internal_la_SOURCES += \
	lib/adapter/adapter.h \
	lib/adapter/model.h
