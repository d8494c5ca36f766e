/* Makes one call of the C library fail with EIO, for benchmarks/faults.py. Loaded with LD_PRELOAD, it reaches the
   libraries that are written in Rust and C++ as well as Python. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static char root[4096], wanted[4096];
static int log_fd = -1, left;

/* Log each call under `folder` as "CALL PATH". Of those that match `pattern`, number `nth` fails, counted from 1. */
void arm(const char *folder, const char *pattern, int nth, int fd) {
  strcpy(wanted, pattern);
  left = nth, log_fd = fd;
  strcpy(root, folder);
}

static int fails(const char *call, int fd, const char *path) {
  if (!root[0]) return 0;
  char link[64], full[4096] = "", line[8300];
  int saved = errno;
  if (!path || path[0] != '/') {
    if (fd == AT_FDCWD) strcpy(link, "/proc/self/cwd");
    else snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    syscall(SYS_readlinkat, AT_FDCWD, link, full, sizeof full - 1);
  }
  int length = snprintf(line, sizeof line, "%s %s%s%s", call, full, full[0] && path && path[0] ? "/" : "", path ? path : "");
  errno = saved;
  if (strncmp(line + strlen(call) + 1, root, strlen(root))) return 0;
  int failing = !fnmatch(wanted, line, FNM_PATHNAME) && __atomic_sub_fetch(&left, 1, __ATOMIC_SEQ_CST) == 0;
  length += snprintf(line + length, sizeof line - length, failing ? " FAILED\n" : "\n");
  syscall(SYS_write, log_fd, line, length);
  errno = failing ? EIO : saved;
  return failing;
}

#define WRAP(type, name, call, fd, path, failure, parameters, arguments) \
  type name parameters { \
    static type(*real) parameters; \
    if (!real) real = dlsym(RTLD_NEXT, #name); \
    return fails(call, fd, path) ? failure : real arguments; \
  }
#define WRAP_OPEN(name, fd, parameters, ...) \
  int name parameters { \
    static int (*real) parameters; \
    if (!real) real = dlsym(RTLD_NEXT, #name); \
    va_list rest; \
    va_start(rest, flags); \
    int mode = va_arg(rest, int); \
    va_end(rest); \
    return fails("open", fd, p) ? -1 : real(__VA_ARGS__, flags, mode); \
  }

WRAP_OPEN(open, AT_FDCWD, (const char *p, int flags, ...), p)
WRAP_OPEN(open64, AT_FDCWD, (const char *p, int flags, ...), p)
WRAP_OPEN(openat64, d, (int d, const char *p, int flags, ...), d, p)
WRAP(ssize_t, read, "read", d, NULL, -1, (int d, void *b, size_t n), (d, b, n))
WRAP(ssize_t, pread64, "read", d, NULL, -1, (int d, void *b, size_t n, off64_t o), (d, b, n, o))
WRAP(ssize_t, write, "write", d, NULL, -1, (int d, const void *b, size_t n), (d, b, n))
WRAP(ssize_t, sendfile64, "write", d, NULL, -1, (int d, int s, off64_t *o, size_t n), (d, s, o, n))
WRAP(int, ftruncate64, "write", d, NULL, -1, (int d, off64_t n), (d, n))
WRAP(int, fsync, "sync", d, NULL, -1, (int d), (d))
WRAP(int, rename, "rename", AT_FDCWD, p, -1, (const char *p, const char *q), (p, q))
WRAP(int, mkdir, "mkdir", AT_FDCWD, p, -1, (const char *p, mode_t m), (p, m))
WRAP(int, unlink, "remove", AT_FDCWD, p, -1, (const char *p), (p))
WRAP(int, unlinkat, "remove", d, p, -1, (int d, const char *p, int f), (d, p, f))
WRAP(int, rmdir, "remove", AT_FDCWD, p, -1, (const char *p), (p))
WRAP(DIR *, opendir, "list", AT_FDCWD, p, NULL, (const char *p), (p))
WRAP(int, stat64, "stat", AT_FDCWD, p, -1, (const char *p, struct stat64 *s), (p, s))
WRAP(int, lstat64, "stat", AT_FDCWD, p, -1, (const char *p, struct stat64 *s), (p, s))
