# The tests of the index and of eviction.

host_programs += tests/prefix/eviction tests/prefix/index
host_scripts += replay

if HAVE_CMOCKA
tests_prefix_eviction_CPPFLAGS = $(TEST_CPPFLAGS)
tests_prefix_eviction_LDADD = $(TEST_LIBS)

tests_prefix_index_CPPFLAGS = $(TEST_CPPFLAGS)
tests_prefix_index_LDADD = $(TEST_LIBS)
endif
