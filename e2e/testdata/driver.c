// A stand-in for NVIDIA's driver, built as both libnvidia-ml.so.1 and libcuda.so.1. It has two GPUs, and
// $FAKE_GPU says what is wrong with the second.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int is(const char *fault) { return getenv("FAKE_GPU") && !strcmp(getenv("FAKE_GPU"), fault); }
static int has(intptr_t gpu, const char *fault) { return gpu == 1 && is(fault); }
static void hang(void) {
  for (;;) pause();
}

int nvmlInit_v2(void) {
  if (is("nvml-hangs")) hang();
  if (is("nvml-crashes")) abort();
  return 0;
}
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 2, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *gpu) { return *gpu = index, has(index, "lost") ? 15 : 0; }
int nvmlDeviceGetUUID(intptr_t gpu, char *uuid, unsigned size) {
  return snprintf(uuid, size, "GPU-%02x000000-0000-0000-0000-000000000000", 0xa0 + (int)gpu), 0;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetName(intptr_t gpu, char *name, unsigned size) { return snprintf(name, size, "Fake %d", (int)gpu), 0; }
int nvmlDeviceGetUtilizationRates(intptr_t gpu, unsigned rates[2]) {
  rates[0] = 100, rates[1] = has(gpu, "computing") ? 30 : 0;
  return 0;
}
int nvmlDeviceGetMemoryInfo(intptr_t gpu, uint64_t memory[3]) { return memory[2] = has(gpu, "in-use") ? 1ull << 36 : 0, 0; }
int nvmlDeviceGetFieldValues(intptr_t gpu, int count, uint32_t *field) {
  field[7] = 0, field[8] = count == 1 && field[0] == 230 && has(gpu, "needs-reset");
  return 0;
}
int cuDeviceGetUuid(unsigned char *uuid, int gpu) { return memset(uuid, 0, 16), uuid[0] = 0xa0 + gpu, 0; }
#endif

static __thread intptr_t current;
static int only(void) { return getenv("CUDA_VISIBLE_DEVICES") ? atoi(getenv("CUDA_VISIBLE_DEVICES")) : -1; }

int cuInit(unsigned flags) { return puts("a driver that chatters"), fflush(stdout), flags; }
int cuDeviceGetCount(int *count) { return *count = only() >= 0 || is("lost") ? 1 : 2, 0; }
int cuDeviceGet(int *gpu, int ordinal) { return *gpu = only() >= 0 ? only() : ordinal, 0; }
int cuDeviceGetName(char *name, int size, int gpu) { return snprintf(name, size, "Fake %d", gpu), 0; }
int cuDeviceGetPCIBusId(char *bus, int size, int gpu) { return snprintf(bus, size, "0000:%02X:00.0", gpu), 0; }
int cuDevicePrimaryCtxRetain(intptr_t *context, int gpu) {
  if (has(gpu, "in-use")) abort();  // it would have taken memory from a live job
  return *context = gpu, has(gpu, "memory-full") ? 2 : 0;
}
int cuCtxSetCurrent(intptr_t context) { return current = context, 0; }
int cuModuleLoadData(const void **module, const void *ptx) { return *module = ptx, 0; }
int cuModuleGetFunction(void **kernel, void *module, const char *name) { return *kernel = strstr(module, name), !*kernel; }
int cuMemAlloc_v2(void **buffer, size_t size) { return *buffer = malloc(size), 0; }
int cuMemcpyHtoD_v2(void *to, const void *from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyDtoH_v2(void *to, const void *from, size_t size) { return memcpy(to, from, size), 0; }
int cuLaunchKernel(void *kernel, unsigned blocks, unsigned y, unsigned z, unsigned width, unsigned v, unsigned w,
                   unsigned shared, void *stream, uint32_t ***arguments, void **extra) {
  uint32_t *words = *arguments[0];
  for (uint32_t i = 0; i < blocks * width; i++) words[i] = (words[i] * 1664525 + i) ^ ((words[i] & 4095) * 3 + 1);
  if (has(current, "wrong-result")) words[77777] ^= 4;
  return 0;
}
int cuCtxSynchronize(void) {
  if (has(current, "kernel-hangs")) hang();
  return has(current, "ecc") ? 214 : 0;
}

// For a job to hang in.
int cuStreamSynchronize(void) { return hang(), 0; }
