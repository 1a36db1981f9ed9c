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
