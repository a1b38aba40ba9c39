/* Preloaded, this makes libc's calls wait for as long as the file $STALL exists: those on a path that
 * has "/hung" in it, and each lookup of a uid. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void stall(void) {
  while (access(getenv("STALL"), F_OK) == 0) usleep(50000);
}

static void stall_on(const char *path) {
  if (path && strstr(path, "/hung")) stall();
}

int getpwuid_r(uid_t uid, struct passwd *entry, char *buffer, size_t size, struct passwd **found) {
  __typeof__(getpwuid_r) *real = dlsym(RTLD_NEXT, "getpwuid_r");
  stall();
  return real(uid, entry, buffer, size, found);
}

int statx(int directory, const char *path, int flags, unsigned mask, void *result) {
  __typeof__(statx) *real = dlsym(RTLD_NEXT, "statx");
  stall_on(path);
  return real(directory, path, flags, mask, result);
}

int open64(const char *path, int flags, int mode) {
  __typeof__(open64) *real = dlsym(RTLD_NEXT, "open64");
  stall_on(path);
  return real(path, flags, mode);
}

char *realpath(const char *path, char *resolved) {
  __typeof__(realpath) *real = dlsym(RTLD_NEXT, "realpath");
  stall_on(path);
  return real(path, resolved);
}
