// Preloaded over malloc, this gives a CPU the two traits of a GPU's caching allocator: freed
// memory is reused without page faults, and only live memory counts against the cap.
//
// glibc is set to keep its heap, which is grown before the cap begins. Beside it lies a mapping
// that is never touched and is as large as the live blocks. So the kernel's count of the process's
// data follows those blocks, and an allocation fails when RLIMIT_DATA refuses that mapping.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *block, size_t size);
void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *block);

enum { SMALLEST_COUNTED = 1024, GRAIN = 256 << 10 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *mirror;
static long live, mirrored;
long data_peak; // in bytes, and kept only while it is above zero

static void note_peak(void) {
  char text[128] = {0}, *rest = text;
  int statm = open("/proc/self/statm", O_RDONLY);
  long pages = read(statm, text, sizeof text - 1);
  close(statm);
  for (int field = 0; field < 6; field++) {
    pages = strtol(rest, &rest, 10);
  }
  if (pages * getpagesize() > data_peak) {
    data_peak = pages * getpagesize();
  }
}

// Returns whether the kernel let the mirror follow. It lags by a grain, to spare system calls.
static bool count(void *block, long sign) {
  long size = (long)malloc_usable_size(block);
  if (size < SMALLEST_COUNTED) {
    return true;
  }
  pthread_mutex_lock(&lock);
  live += sign * size;
  void *moved = mirror;
  if (live > mirrored || live < mirrored - 2 * GRAIN) {
    long wanted = (live / GRAIN + 1) * GRAIN;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    moved = mirror ? mremap(mirror, mirrored, wanted, MREMAP_MAYMOVE)
                   : mmap(NULL, wanted, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (moved != MAP_FAILED) {
      mirror = moved, mirrored = wanted;
    }
    if (data_peak > 0 && sign > 0) {
      note_peak();
    }
  }
  pthread_mutex_unlock(&lock);
  return moved != MAP_FAILED;
}

void free(void *block) {
  count(block, -1);
  __libc_free(block);
}

static void *admitted(void *block) {
  if (count(block, 1)) {
    return block;
  }
  free(block);
  errno = ENOMEM;
  return NULL;
}

void *malloc(size_t size) { return admitted(__libc_malloc(size)); }
void *calloc(size_t items, size_t size) { return admitted(__libc_calloc(items, size)); }
void *memalign(size_t alignment, size_t size) { return admitted(__libc_memalign(alignment, size)); }
void *aligned_alloc(size_t alignment, size_t size) { return memalign(alignment, size); }

int posix_memalign(void **block, size_t alignment, size_t size) {
  *block = memalign(alignment, size);
  return *block ? 0 : ENOMEM;
}

// It is counted but never refused, since the old block may be gone by then.
void *realloc(void *block, size_t size) {
  count(block, -1);
  void *moved = __libc_realloc(block, size);
  count(moved || !size ? moved : block, 1);
  return moved;
}
