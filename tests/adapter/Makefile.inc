# The tests of base models.

host_programs += tests/adapter/models tests/adapter/page_vectors tests/adapter/shares

if HAVE_CMOCKA
base_model_support = tests/adapter/base_model.c tests/adapter/base_model.h

tests_adapter_models_CPPFLAGS = $(TEST_CPPFLAGS)
tests_adapter_models_LDADD = $(TEST_LIBS)
tests_adapter_models_SOURCES = tests/adapter/models.c $(base_model_support)

tests_adapter_page_vectors_CPPFLAGS = $(TEST_CPPFLAGS)
tests_adapter_page_vectors_LDADD = $(TEST_LIBS)
tests_adapter_page_vectors_SOURCES = tests/adapter/page_vectors.c $(base_model_support)

tests_adapter_shares_CPPFLAGS = $(TEST_CPPFLAGS)
tests_adapter_shares_LDADD = $(TEST_LIBS)
tests_adapter_shares_SOURCES = tests/adapter/shares.c $(base_model_support)
endif

# The tests of reading adapters.

host_programs += tests/adapter/arrays tests/adapter/experts tests/adapter/peft tests/adapter/refusals
host_scripts += adapter-files

if HAVE_CMOCKA
saved_support = $(base_model_support) tests/adapter/saved.c tests/adapter/saved.h

tests_adapter_arrays_CPPFLAGS = $(TEST_CPPFLAGS)
tests_adapter_arrays_LDADD = $(TEST_LIBS)
tests_adapter_arrays_SOURCES = tests/adapter/arrays.c $(saved_support)

tests_adapter_experts_CPPFLAGS = $(TEST_CPPFLAGS)
tests_adapter_experts_LDADD = $(TEST_LIBS)
tests_adapter_experts_SOURCES = tests/adapter/experts.c $(saved_support)

tests_adapter_peft_CPPFLAGS = $(TEST_CPPFLAGS)
tests_adapter_peft_LDADD = $(TEST_LIBS)
tests_adapter_peft_SOURCES = tests/adapter/peft.c $(saved_support)

tests_adapter_refusals_CPPFLAGS = $(TEST_CPPFLAGS)
tests_adapter_refusals_LDADD = $(TEST_LIBS)
tests_adapter_refusals_SOURCES = tests/adapter/refusals.c $(saved_support)
endif
