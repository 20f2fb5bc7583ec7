#include "cuda.h"

#include <dlfcn.h>

// CALLS lists the driver's functions that every probe needs, each with the types of its parameters.
#define CALLS(X)                                                                               \
  X(cuInit, unsigned)                                                                          \
  X(cuDeviceGetCount, int *)                                                                   \
  X(cuDeviceGet, int *, int)                                                                   \
  X(cuDeviceGetName, char *, int, int)                                                         \
  X(cuDeviceGetUuid, unsigned char *, int)                                                     \
  X(cuDeviceGetPCIBusId, char *, int, int)                                                     \
  X(cuDevicePrimaryCtxRetain, uintptr_t *, int)                                                \
  X(cuCtxSetCurrent, uintptr_t)                                                                \
  X(cuCtxSynchronize, void)                                                                    \
  X(cuModuleLoadData, void **, const void *)                                                   \
  X(cuModuleGetFunction, void **, void *, const char *)                                        \
  X(cuMemAlloc_v2, uint64_t *, size_t)                                                         \
  X(cuMemcpyHtoD_v2, uint64_t, const void *, size_t)                                           \
  X(cuMemcpyDtoH_v2, void *, uint64_t, size_t)                                                 \
  X(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void *, void **, void **)

// PEER_CALLS are looked up only for copies between GPUs, so that a driver without them can still run the kernel.
#define PEER_CALLS(X)                           \
  X(cuDeviceCanAccessPeer, int *, int, int)     \
  X(cuCtxEnablePeerAccess, uintptr_t, unsigned) \
  X(cuMemcpyPeer, uint64_t, uintptr_t, uint64_t, uintptr_t, size_t)

// DECLARE defines a pointer with the name of the driver's function.
#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
CALLS(DECLARE)
PEER_CALLS(DECLARE)

static void *library;

// LOAD sets such a pointer, or returns from the calling function if the driver lacks the symbol.
#define LOAD(name, ...)         \
  name = dlsym(library, #name); \
  if (!name) return (sw_result){SW_NO_SYMBOL, #name};

// TRY calls the driver, and returns from the calling function if that call fails.
#define TRY(name, ...)                               \
  do {                                               \
    int code = name(__VA_ARGS__);                    \
    if (code != 0) return (sw_result){code, #name};  \
  } while (0)

static const sw_result ok = {0, ""};

sw_result sw_start(int *count) {
  library = dlopen("libcuda.so.1", RTLD_LAZY);
  if (!library) return (sw_result){SW_NO_LIBRARY, "dlopen"};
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

// Nothing is ever freed, because the process exits after the probe, and the driver then frees everything.
sw_result sw_launch(int ordinal, sw_gpu *gpu, const char *ptx, const uint32_t *words, size_t count) {
  void *module;
  void *kernel;
  void *arguments[] = {&gpu->result};
  gpu->size = count * sizeof *words;
  TRY(cuDeviceGet, &gpu->device, ordinal);
  TRY(cuDevicePrimaryCtxRetain, &gpu->context, gpu->device);
  TRY(cuCtxSetCurrent, gpu->context);
  TRY(cuModuleLoadData, &module, ptx);
  TRY(cuModuleGetFunction, &kernel, module, "probe");
  TRY(cuMemAlloc_v2, &gpu->result, gpu->size);
  TRY(cuMemcpyHtoD_v2, gpu->result, words, gpu->size);
  TRY(cuLaunchKernel, kernel, count / SW_BLOCK, 1, 1, SW_BLOCK, 1, 1, 0, NULL, arguments, NULL);
  return ok;
}

sw_result sw_collect(sw_gpu *gpu, uint32_t *words) {
  TRY(cuCtxSetCurrent, gpu->context);
  TRY(cuCtxSynchronize);
  TRY(cuMemcpyDtoH_v2, words, gpu->result, gpu->size);
  return ok;
}

sw_result sw_connect(sw_gpu *from, sw_gpu *to, int *direct) {
  PEER_CALLS(LOAD)
  TRY(cuDeviceCanAccessPeer, direct, from->device, to->device);
  if (!*direct) return ok;
  TRY(cuCtxSetCurrent, to->context);
  TRY(cuMemAlloc_v2, &to->received, to->size);
  TRY(cuCtxSetCurrent, from->context);
  TRY(cuCtxEnablePeerAccess, to->context, 0);
  return ok;
}

// cuMemcpyPeer returns before the copy is done, and either GPU may carry the copy out, so both are waited for.
sw_result sw_send(sw_gpu *from, sw_gpu *to) {
  TRY(cuCtxSetCurrent, from->context);
  TRY(cuMemcpyPeer, to->received, to->context, from->result, from->context, from->size);
  TRY(cuCtxSynchronize);
  TRY(cuCtxSetCurrent, to->context);
  TRY(cuCtxSynchronize);
  return ok;
}

sw_result sw_fetch(sw_gpu *gpu, uint32_t *words) {
  TRY(cuCtxSetCurrent, gpu->context);
  TRY(cuMemcpyDtoH_v2, words, gpu->received, gpu->size);
  return ok;
}
