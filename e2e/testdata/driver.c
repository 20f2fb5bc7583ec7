// A stand-in for NVIDIA's driver, built as both libnvidia-ml.so.1 and libcuda.so.1. It has two GPUs.
// What is wrong with the second is read at each call: from ~/fault-HOST, ~/fault or $FAKE_GPU.
// $FAKE_PATH is "PIX", "PHB" or "SYS" if the GPUs have no NVLink between them.
// ~/contexts lists the processes on the GPUs, a line of "GPU PID" for each.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10, LOST = 15, MIG = 16, NO_INSTANCE = -1 };

static FILE *in_home(const char *name, const char *suffix) {
  char path[512];
  snprintf(path, sizeof path, "%s/%s%s", getenv("HOME"), name, suffix);
  return fopen(path, "r");
}

static const char *fault(void) {
  static __thread char text[64];
  gethostname(text, sizeof text);
  FILE *file = in_home("fault-", text);
  if (!file && !(file = in_home("fault", ""))) return getenv("FAKE_GPU") ? getenv("FAKE_GPU") : "";
  if (fscanf(file, "%63s", text) != 1) text[0] = 0;
  return fclose(file), text;
}

static int is(const char *name) { return !strcmp(fault(), name); }
static int has(intptr_t gpu, const char *name) { return gpu == 1 && is(name); }
static void hang(void) {
  for (;;) pause();
}

int nvmlInit_v2(void) {
  if (is("nvml-hangs")) hang();
  if (is("nvml-crashes")) abort();
  return 0;
}
int nvmlDeviceGetCount_v2(unsigned *count) {
  if (is("nvml-crashes")) abort();
  return *count = 2, 0;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *gpu) { return *gpu = index, has(index, "lost") ? LOST : 0; }
int nvmlDeviceGetUUID(intptr_t gpu, char *uuid, unsigned size) {
  return snprintf(uuid, size, "%s-%02x000000-0000-0000-0000-000000000000", gpu < MIG ? "GPU" : "MIG", 0xa0 + (int)gpu), 0;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetName(intptr_t gpu, char *name, unsigned size) {
  return snprintf(name, size, gpu == 1 && getenv("FAKE_MIXED") ? "Faster" : "Fake"), 0;
}
int nvmlDeviceGetPciInfo_v3(intptr_t gpu, unsigned *pci) { return pci[4] = 0, pci[5] = 0x3a + gpu, pci[6] = 0, 0; }
int nvmlDeviceGetUtilizationRates(intptr_t gpu, unsigned rates[2]) {
  rates[0] = 100, rates[1] = has(gpu, "computing") ? 30 : 0;
  return 0;
}
int nvmlDeviceGetMemoryInfo(intptr_t gpu, uint64_t memory[3]) {
  int taken = has(gpu, "in-use") || (is("mig") && (gpu == 1 || gpu == MIG));
  return memory[2] = taken ? 1ull << 36 : 0, 0;
}
int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t gpu, unsigned *count, unsigned *process) {
  FILE *file = in_home("contexts", "");
  unsigned on, pid;
  for (*count = 0; file && !*count && fscanf(file, "%u %u", &on, &pid) == 2;) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%u", pid);
    if (on == gpu && !access(path, F_OK)) *count = 1, process[0] = pid;
  }
  return file && fclose(file), 0;
}
int nvmlDeviceGetFieldValues(intptr_t gpu, int count, uint32_t *field) {
  enum { ID = 0, SCOPE = 1, RESULT = 7, VALUE = 8, LINK_STATE = 165, RECOVERY = 230, ASLEEP = 2 };
  field[RESULT] = 0;
  if (field[ID] == RECOVERY) {
    field[VALUE] = has(gpu, "needs-reset") ? 1 : has(gpu, "needs-drain") ? 4 : 0;
  } else if (field[ID] == LINK_STATE) {
    field[VALUE] = field[SCOPE] == 2 && has(gpu, "link-sleeps") ? ASLEEP : 0;
  } else {
    field[RESULT] = NOT_SUPPORTED;
  }
  return 0;
}
// Old errors and a link that was never up are no faults.
int nvmlDeviceGetTotalEccErrors(intptr_t gpu, int kind, int counter, uint64_t *count) {
  return *count = 5 + (kind == 1 && counter == 0 && has(gpu, "ecc-rises")), 0;
}
int nvmlDeviceGetNvLinkState(intptr_t gpu, unsigned link, int *up) {
  int inactive = link == 2 && (has(gpu, "link-down") || has(gpu, "link-sleeps"));
  *up = link < 3 && !inactive;
  return link < 4 ? 0 : NOT_SUPPORTED;
}
int nvmlDeviceGetP2PStatus(intptr_t first, intptr_t second, int capability, int *status) {
  enum { NVLINK = 2, UNSUPPORTED = 5 };
  *status = capability == NVLINK && getenv("FAKE_PATH") ? UNSUPPORTED : 0;
  return 0;
}
int nvmlDeviceGetTopologyCommonAncestor(intptr_t first, intptr_t second, int *level) {
  const char *path = getenv("FAKE_PATH") ? getenv("FAKE_PATH") : "SYS";
  *level = !strcmp(path, "PIX") ? 10 : !strcmp(path, "PHB") ? 30 : 50;
  return 0;
}
int nvmlDeviceGetRemappedRows(intptr_t gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
  return *pending = has(gpu, "remap-pending"), *failed = has(gpu, "remap-failed"), 0;
}
int nvmlDeviceGetGpuFabricInfo(intptr_t gpu, unsigned *fabric) { return fabric[4] = has(gpu, "fabric") ? 999 : 0, fabric[6] = 3, 0; }
int nvmlDeviceGetCurrentClocksEventReasons(intptr_t gpu, uint64_t *reasons) { return *reasons = has(gpu, "hot") ? 0x48 : 0x4, 0; }

// In MIG mode the second GPU has instances 0 and 2, and another job fills the first.
// $FAKE_MIG sets the mode too, for a test with another fault.
int nvmlDeviceGetMigMode(intptr_t gpu, unsigned *now, unsigned *next) {
  *now = *next = gpu == 1 && (is("mig") || getenv("FAKE_MIG"));
  return 0;
}
int nvmlDeviceGetMaxMigDeviceCount(intptr_t gpu, unsigned *count) { return *count = 3, 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(intptr_t gpu, unsigned index, intptr_t *part) { return *part = MIG + index, index == 1 ? NOT_FOUND : 0; }
int nvmlDeviceGetGpuInstanceId(intptr_t part, unsigned *id) { return *id = part - MIG, 0; }
int nvmlDeviceGetComputeInstanceId(intptr_t part, unsigned *id) { return *id = 0, 0; }

int nvmlEventSetCreate(intptr_t *set) { return *set = 0, 0; }
int nvmlDeviceRegisterEvents(intptr_t gpu, uint64_t kinds, intptr_t set) { return kinds & 8 ? 0 : NOT_SUPPORTED; }
// The fault "xid-79" is that event, once, and "xid-79-in-2" is that of a MIG instance. ~/delivered then exists.
int nvmlEventSetWait_v2(intptr_t set, uint64_t *event, unsigned milliseconds) {
  static unsigned last;
  unsigned code;
  unsigned instance = NO_INSTANCE;
  usleep(20000);
  if (sscanf(fault(), "xid-%u-in-%u", &code, &instance) < 1 || code == last) return TIMEOUT;
  fclose(fopen("delivered", "w"));
  event[3] = (uint64_t)(unsigned)NO_INSTANCE << 32 | instance;
  return event[0] = 1, event[1] = 8, event[2] = last = code, 0;
}

int cuDeviceGetUuid(unsigned char *uuid, int gpu) { return memset(uuid, 0, 16), uuid[0] = 0xa0 + gpu, 0; }
#endif

static __thread intptr_t current;

// only is the one GPU that is selected, or -1. Of mixed models CUDA counts the faster first.
static int only(void) {
  const char *selection = getenv("CUDA_VISIBLE_DEVICES");
  if (!selection || !strcmp(selection, "0,1")) return -1;
  if (!strncmp(selection, "GPU-a", 5)) return selection[5] - '0';
  return !strncmp(selection, "MIG-", 4) ? 1 : atoi(selection) ^ !!getenv("FAKE_MIXED");
}

int cuInit(unsigned flags) {
  puts("a driver that chatters");
  fflush(stdout);
  if (is("init-hangs")) hang();
  return is("foreign-libcuda") ? 803 : 0;
}
int cuDeviceGetCount(int *count) { return *count = only() >= 0 || is("lost") ? 1 : 2, only() >= 0 && has(only(), "lost") ? 100 : 0; }
int cuDeviceGet(int *gpu, int ordinal) { return *gpu = only() >= 0 ? only() : ordinal, 0; }
int cuDeviceGetName(char *name, int size, int gpu) { return snprintf(name, size, "Fake"), 0; }
int cuDeviceGetPCIBusId(char *bus, int size, int gpu) { return snprintf(bus, size, "0000:%02X:00.0", 0x3a + gpu), 0; }
int cuDevicePrimaryCtxRetain(intptr_t *context, int gpu) {
  if (has(gpu, "in-use")) abort();  // it would have taken memory from a live job
  return *context = gpu, has(gpu, "memory-full") ? 2 : has(gpu, "exclusive") ? 46 : 0;
}
int cuCtxSetCurrent(intptr_t context) { return current = context, 0; }
int cuModuleLoadData(const void **module, const void *ptx) {
  const char *no_cache = getenv("CUDA_CACHE_DISABLE");
  int uses_cache = !no_cache || strcmp(no_cache, "1");
  if (has(current, "compiler-hangs") || (is("home-stalls") && uses_cache)) hang();
  *module = ptx;
  return has(current, "no-jit") ? 221 : 0;
}
int cuModuleGetFunction(void **kernel, void *module, const char *name) { return *kernel = strstr(module, name), !*kernel; }
int cuMemAlloc_v2(void **buffer, size_t size) { return *buffer = calloc(size, 1), 0; }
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

int cuDeviceCanAccessPeer(int *direct, int from, int to) { return *direct = !is("no-peers"), 0; }
int cuCtxEnablePeerAccess(intptr_t peer, unsigned flags) { return peer == current; }
int cuMemcpyPeer(void *to, intptr_t receiver, const void *from, intptr_t sender, size_t size) {
  if (has(sender, "peer-hangs")) hang();
  if (has(sender, "peer-slow")) usleep(size / 50);
  if (!has(sender, "peer-drops")) memcpy(to, from, size);
  return 0;
}

// For a job to hang in.
int cuStreamSynchronize(void) { return hang(), 0; }
