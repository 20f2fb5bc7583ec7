#include "cuda.h"

#include <dlfcn.h>

#define CALLS(X)                                                                               \
  X(cuInit, unsigned)                                                                          \
  X(cuDeviceGetCount, int *)                                                                   \
  X(cuDeviceGet, int *, int)                                                                   \
  X(cuDeviceGetName, char *, int, int)                                                         \
  X(cuDeviceGetUuid, unsigned char *, int)                                                     \
  X(cuDeviceGetPCIBusId, char *, int, int)                                                     \
  X(cuDevicePrimaryCtxRetain, void **, int)                                                    \
  X(cuCtxSetCurrent, void *)                                                                   \
  X(cuCtxSynchronize, void)                                                                    \
  X(cuModuleLoadData, void **, const void *)                                                   \
  X(cuModuleGetFunction, void **, void *, const char *)                                        \
  X(cuMemAlloc_v2, uint64_t *, size_t)                                                         \
  X(cuMemcpyHtoD_v2, uint64_t, const void *, size_t)                                           \
  X(cuMemcpyDtoH_v2, void *, uint64_t, size_t)                                                 \
  X(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void *, void **, void **)

#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
CALLS(DECLARE)

#define TRY(name, ...)                               \
  do {                                               \
    int code = name(__VA_ARGS__);                    \
    if (code != 0) return (sw_result){code, #name};  \
  } while (0)

static const sw_result ok = {0, ""};

sw_result sw_start(int *count) {
  void *library = dlopen("libcuda.so.1", RTLD_LAZY);
  if (!library) return (sw_result){SW_NO_LIBRARY, "dlopen"};
#define LOAD(name, ...) \
  if (!(name = dlsym(library, #name))) return (sw_result){SW_NO_SYMBOL, #name};
  CALLS(LOAD)
  TRY(cuInit, 0);
  TRY(cuDeviceGetCount, count);
  return ok;
}

sw_result sw_describe(int ordinal, sw_device *out) {
  int device;
  TRY(cuDeviceGet, &device, ordinal);
  TRY(cuDeviceGetUuid, out->uuid, device);
  TRY(cuDeviceGetName, out->name, sizeof out->name, device);
  TRY(cuDeviceGetPCIBusId, out->bus, sizeof out->bus, device);
  return ok;
}

// Nothing is freed here: the process is about to exit, and that frees it all.
sw_result sw_run(int ordinal, const char *ptx, uint32_t *words, size_t count) {
  int device;
  void *context, *module, *kernel;
  uint64_t buffer;
  void *arguments[] = {&buffer};
  size_t size = count * sizeof *words;
  TRY(cuDeviceGet, &device, ordinal);
  TRY(cuDevicePrimaryCtxRetain, &context, device);
  TRY(cuCtxSetCurrent, context);
  TRY(cuModuleLoadData, &module, ptx);
  TRY(cuModuleGetFunction, &kernel, module, "probe");
  TRY(cuMemAlloc_v2, &buffer, size);
  TRY(cuMemcpyHtoD_v2, buffer, words, size);
  TRY(cuLaunchKernel, kernel, count / SW_BLOCK, 1, 1, SW_BLOCK, 1, 1, 0, NULL, arguments, NULL);
  TRY(cuCtxSynchronize);
  TRY(cuMemcpyDtoH_v2, words, buffer, size);
  return ok;
}
