# The base model.
libkv_internal_la_SOURCES += \
	lib/adapter/cut.c \
	lib/adapter/model.c \
	lib/adapter/model_config.c \
	lib/adapter/model_config.h \
	lib/adapter/model_draft.c \
	lib/adapter/model_draft.h \
	lib/adapter/model_families.c \
	lib/adapter/model_json.c \
	lib/adapter/model_mixers.c \
	lib/adapter/model_mlp.c \
	lib/adapter/modules.c \
	lib/adapter/placing.c

kvinclude_HEADERS += lib/include/kv/adapter.h

libkv_internal_la_SOURCES += \
	lib/adapter/adapter.h \
	lib/adapter/model.h

# A task that has been written back.
libkv_internal_la_SOURCES += lib/adapter/exported.c lib/adapter/exported.h

# Reading adapters.
libkv_internal_la_SOURCES += \
	lib/adapter/adapter_describe.c \
	lib/adapter/contents.c \
	lib/adapter/contents.h \
	lib/adapter/create.c \
	lib/adapter/files.c \
	lib/adapter/files.h \
	lib/adapter/files_archive.c \
	lib/adapter/fill.c \
	lib/adapter/hash.c \
	lib/adapter/leaves.c \
	lib/adapter/loans.c \
	lib/adapter/open.c \
	lib/adapter/patterns.c \
	lib/adapter/patterns.h \
	lib/adapter/peft.c \
	lib/adapter/peft_config.c \
	lib/adapter/peft_config.h \
	lib/adapter/peft_module.c \
	lib/adapter/peft_module.h \
	lib/adapter/peft_names.c \
	lib/adapter/peft_names.h \
	lib/adapter/trtllm.c \
	lib/adapter/visit.c
