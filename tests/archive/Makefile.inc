# The tests of archives. Their fixtures are in tests/tools/v1.

host_programs += tests/archive/chooser tests/archive/damage
device_programs += tests/archive/pools
host_scripts += archive-faults diff version-1
device_scripts += archives

if HAVE_CMOCKA
tests_archive_chooser_CPPFLAGS = $(TEST_CPPFLAGS)
tests_archive_chooser_LDADD = $(TEST_LIBS)

tests_archive_damage_CPPFLAGS = $(TEST_CPPFLAGS)
tests_archive_damage_LDADD = $(TEST_LIBS)

tests_archive_pools_CPPFLAGS = $(TEST_CPPFLAGS)
tests_archive_pools_LDADD = $(TEST_LIBS)
endif
