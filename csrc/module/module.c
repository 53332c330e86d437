// Gathers each file's table of functions into leantrainer._C.
#include "accumulator.h"
#include "allocator_log.h"
#include "arrays.h"
#include "backends.h"
#include "cuda.h"
#include "layers.h"
#include "loss.h"
#include "ops/transfers/ring.h"
#include "paging.h"
#include "temporaries.h"
#include "tokens.h"

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "leantrainer._C",
    .m_doc = "Fused losses and layers, the eval accumulator and paging. See _C.pyi.",
};

PyMODINIT_FUNC PyInit__C(void) {
  PyObject *module = import_numpy() ? PyModule_Create(&definition) : NULL;
  PyMethodDef *tables[] = {backend_functions,     cuda_functions,   loss_functions,
                           accumulator_functions, paging_functions, temporaries_functions,
                           token_functions,       layer_functions,  allocator_log_functions};
  for (size_t index = 0; module && index < sizeof tables / sizeof tables[0]; index++) {
    if (PyModule_AddFunctions(module, tables[index]) != 0) {
      Py_CLEAR(module);
    }
  }
  if (module && (PyModule_AddIntMacro(module, RING_SLOTS) != 0 ||
                 PyModule_AddIntMacro(module, MAX_RING_SLOTS) != 0 ||
                 PyModule_AddIntMacro(module, PAGE_SPAN) != 0)) {
    Py_CLEAR(module);
  }
  return module;
}
