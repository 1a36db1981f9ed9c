# The rank group, and the UCX agent's address.
libkv_internal_la_SOURCES += \
	lib/group/agent.h \
	lib/group/callback.c \
	lib/group/callback.h \
	lib/group/collective.c \
	lib/group/gather.c \
	lib/group/group.c \
	lib/group/group.h \
	lib/group/launch.c \
	lib/group/launch.h \
	lib/group/meeting.c \
	lib/group/meeting.h \
	lib/group/place.c \
	lib/group/place.h \
	lib/group/split.c \
	lib/group/star.c \
	lib/group/star.h

if HAVE_UCX
libkv_internal_la_SOURCES += \
	lib/group/agent.c \
	lib/group/envelope.c \
	lib/group/envelope.h
else
libkv_internal_la_SOURCES += lib/group/agent_absent.c
endif


host_programs += tests/c/agent tests/group/group

if HAVE_CMOCKA
tests_c_agent_CPPFLAGS = $(TEST_CPPFLAGS)
tests_c_agent_LDADD = $(TEST_LIBS)

tests_group_group_CPPFLAGS = $(TEST_CPPFLAGS)
tests_group_group_LDADD = $(TEST_LIBS)
tests_group_group_SOURCES = \
	tests/group/calls.c \
	tests/group/failures.c \
	tests/group/group.c \
	tests/group/job.c \
	tests/group/job.h \
	tests/group/launchers.c
endif
