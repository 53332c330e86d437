// torch writes each line of its C++ log to std::cerr in one piece, and has no hook for it. Its log
// level would hide other warnings too, and a pipe would lose a dying process's last words. So
// std::cerr gets another buffer, which passes all other text straight on to the one before.
#include "allocator_log.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

// The names and the layout are those of the Itanium C++ ABI, which libstdc++ keeps stable.
static struct {
  void *stream;                                                     // std::cerr, as a std::ios
  void *(*get_buffer)(void *stream);                                // std::ios::rdbuf
  void *(*set_buffer)(void *stream, void *buffer);                  // the same
  ptrdiff_t (*put)(void *buffer, const char *text, ptrdiff_t size); // std::streambuf::sputn
  void *previous;
  max_align_t filter[16]; // room for a __gnu_cxx::stdio_sync_filebuf, which takes 80 bytes
  int users;              // guarded by the GIL
} cerr;

static bool holds(const char *text, size_t size, const char *words) {
  return memmem(text, size, words, strlen(words)) != NULL;
}

static ssize_t write_all_others(void *cookie, const char *text, size_t size) {
  (void)cookie;
  bool is_one_line = size > 0 && memchr(text, '\n', size) == text + size - 1;
  if (is_one_line && holds(text, size, " CUDACachingAllocator.cpp:") &&
      holds(text, size, " failed with OOM on device ")) {
    return (ssize_t)size;
  }
  return cerr.put(cerr.previous, text, (ptrdiff_t)size);
}

// Where torch has another C++ library, its warnings stay.
static void make_filter(void) {
#ifdef __GLIBC__
  void *library = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD);
  if (!library) {
    return;
  }
  char *stream = dlsym(library, "_ZSt4cerr");
  void (*construct)(void *buffer, FILE *file) =
      dlsym(library, "_ZN9__gnu_cxx18stdio_sync_filebufIcSt11char_traitsIcEEC1EP8_IO_FILE");
  cerr.get_buffer = dlsym(library, "_ZNKSt9basic_iosIcSt11char_traitsIcEE5rdbufEv");
  cerr.set_buffer =
      dlsym(library, "_ZNSt9basic_iosIcSt11char_traitsIcEE5rdbufEPSt15basic_streambufIcS1_E");
  cerr.put = dlsym(library, "_ZNSt15basic_streambufIcSt11char_traitsIcEE5sputnEPKcl");
  if (!stream || !construct || !cerr.get_buffer || !cerr.set_buffer || !cerr.put) {
    return;
  }
  FILE *file = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_all_others});
  if (file) { // it is never closed, since another thread may still be writing to it
    (void)setvbuf(file, NULL, _IONBF, 0);
    construct(cerr.filter, file);
    cerr.stream = stream + (*(ptrdiff_t **)stream)[-3]; // the offset of its virtual base
  }
#endif
}

static PyObject *allocator_log_hide(PyObject *module, PyObject *unused) {
  (void)module, (void)unused;
  if (!cerr.stream) {
    make_filter();
  }
  if (cerr.users++ == 0 && cerr.stream) {
    cerr.previous = cerr.get_buffer(cerr.stream); // first, since other threads write at any time
    cerr.set_buffer(cerr.stream, cerr.filter);
  }
  Py_RETURN_NONE;
}

static PyObject *allocator_log_show(PyObject *module, PyObject *unused) {
  (void)module, (void)unused;
  if (cerr.users == 1 && cerr.stream) {
    cerr.set_buffer(cerr.stream, cerr.previous);
  }
  if (cerr.users > 0) {
    cerr.users--;
  }
  Py_RETURN_NONE;
}

PyMethodDef allocator_log_functions[] = {
    {"allocator_log_hide", allocator_log_hide, METH_NOARGS, NULL},
    {"allocator_log_show", allocator_log_show, METH_NOARGS, NULL},
    {0},
};
