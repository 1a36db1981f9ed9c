libkv_internal_la_SOURCES += \
	lib/attach/attach.c \
	lib/attach/attachment.h \
	lib/attach/requests.c \
	lib/attach/steward.c
