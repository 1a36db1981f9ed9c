AC_PREREQ([2.69])
AC_INIT([kv-tools], [0.1.0])
AC_CONFIG_SRCDIR([lib/libkv.sym])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([build-aux/m4])
AC_CANONICAL_HOST
AM_INIT_AUTOMAKE([foreign subdir-objects parallel-tests tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

AC_PROG_CC
dnl Only for the stand-in GPU of the tests.
AC_PROG_CXX
AM_PROG_AR
AC_SYS_LARGEFILE
LT_INIT([disable-static])

AS_CASE([$host_os], [linux*], [], [AC_MSG_ERROR([kv-tools needs Linux])])
AC_C_BIGENDIAN([AC_MSG_ERROR([kv-tools needs a little-endian machine])], [:], [:], [:])

AC_CHECK_FUNCS([mallinfo2])
PKG_CHECK_MODULES([JANSSON], [jansson >= 2.13])
PKG_CHECK_MODULES([OPENSSL], [openssl >= 1.1.1])
dnl xxHash is compiled in from its header, once for each instruction set.
PKG_CHECK_MODULES([XXHASH], [libxxhash >= 0.8])
dnl These are loaded when an adapter first needs them, so the build needs only their headers.
PKG_CHECK_MODULES([READERS], [libarchive >= 3.3.3 zlib libpcre2-8])
PKG_CHECK_MODULES([CMOCKA], [cmocka], [have_cmocka=yes], [have_cmocka=no])
AM_CONDITIONAL([HAVE_CMOCKA], [test "$have_cmocka" = yes])

dnl UCX is loaded at run time, so the build needs only its headers.
AC_ARG_WITH([ucx], [AS_HELP_STRING([--without-ucx], [leave out the ucx transport])], [], [with_ucx=check])
have_ucx=no
AS_IF([test "$with_ucx" != no], [PKG_CHECK_MODULES([UCX], [ucx >= 1.13], [have_ucx=yes], [:])])
AS_IF([test "$with_ucx/$have_ucx" = yes/no], [AC_MSG_ERROR([UCX 1.13 or later was not found])])
AS_IF([test "$have_ucx" = yes], [AC_DEFINE([HAVE_UCX])])
dnl Its headers draw warnings.
UCX_CFLAGS=$(echo " $UCX_CFLAGS" | sed 's/ -I/ -isystem /g')
AC_SUBST([have_ucx])
AM_CONDITIONAL([HAVE_UCX], [test "$have_ucx" = yes])

dnl The driver and NCCL are loaded at run time too, so the build needs only nvcc and their headers.
AC_ARG_WITH([cuda], [AS_HELP_STRING([--without-cuda], [leave out GPU pools])], [], [with_cuda=check])
AC_ARG_VAR([NVCC], [the CUDA compiler, 12.0 or later])
have_cuda=no
have_nccl=no
AS_IF([test "$with_cuda" != no],
    [AC_PATH_PROG([NVCC], [nvcc], [], [${CUDA_HOME:+$CUDA_HOME/bin:}$PATH:/usr/local/cuda/bin])])
AS_IF([test "$with_cuda" != no && test -n "$NVCC"], [
    cuda_headers=$(dirname "$(dirname "$(readlink -f "$NVCC")")")/include
    AS_IF([test "$cuda_headers" != /usr/include && test -f "$cuda_headers/cuda.h"],
        [CUDA_CFLAGS="-isystem $cuda_headers"])
    saved_CPPFLAGS=$CPPFLAGS
    CPPFLAGS="$CPPFLAGS $CUDA_CFLAGS"
    AC_MSG_CHECKING([for CUDA 12.0 or later])
    AC_COMPILE_IFELSE([AC_LANG_PROGRAM([#include <cuda.h>], [_Static_assert(CUDA_VERSION >= 12000, "");])],
        [have_cuda=yes])
    AC_MSG_RESULT([$have_cuda])
    AC_CHECK_DECL([ncclCommInitRankConfig], [have_nccl=$have_cuda], [], [#include <nccl.h>])
    CPPFLAGS=$saved_CPPFLAGS])
AS_IF([test "$with_cuda/$have_cuda" = yes/no], [AC_MSG_ERROR([nvcc 12.0 or later was not found])])
AS_IF([test "$have_cuda" = yes], [AC_DEFINE([HAVE_CUDA])])
AS_IF([test "$have_nccl" = yes], [AC_DEFINE([HAVE_NCCL])])
AC_SUBST([CUDA_CFLAGS])
AC_SUBST([have_cuda])
AC_SUBST([have_nccl])
AM_CONDITIONAL([HAVE_CUDA], [test "$have_cuda" = yes])
AM_CONDITIONAL([HAVE_NCCL], [test "$have_nccl" = yes])

AS_IF([test "$host_cpu" = x86_64], [AC_DEFINE([HAVE_AVX2])])
AM_CONDITIONAL([HAVE_AVX2], [test "$host_cpu" = x86_64])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat compiler warnings as errors])])
WARNINGS="-Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wundef"
dnl Unlike GCC, clang takes the fields that an initializer leaves at zero for an oversight.
AC_CHECK_DECL([__clang__], [WARNINGS="$WARNINGS -Wno-missing-field-initializers"])
AS_IF([test "$enable_werror" = yes], [WARNINGS="$WARNINGS -Werror"])
AC_SUBST([WARNINGS])

# It must stand among the libraries, where automake allows a flag only if it comes from here.
AC_SUBST([KEEP_LIBRARIES], [-Wl,--no-as-needed])

AC_CONFIG_FILES([Makefile lib/libkv.pc])
AC_OUTPUT
AC_MSG_NOTICE([ucx transport: $have_ucx; GPU pools: $have_cuda; nccl transport: $have_nccl; C tests: $have_cmocka])
