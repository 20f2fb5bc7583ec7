// The calls of the CUDA driver that the probe needs. The driver is loaded at run time, so no toolkit is needed.
// Each function that needs a context makes that context current itself, since Go may call it on any thread.

#include <stddef.h>
#include <stdint.h>

// These error codes are stepwatch's own. The driver's codes are positive.
enum { SW_NO_LIBRARY = -1, SW_NO_SYMBOL = -2 };

// SW_BLOCK is the number of threads in each block of the kernel.
enum { SW_BLOCK = 256 };

// sw_result is the outcome of each function below.
typedef struct {
  int code;          // 0, a CUresult, or one of the error codes above
  const char *call;  // the name of the call that has failed
} sw_result;

// sw_device identifies a GPU.
typedef struct {
  unsigned char uuid[16];
  char name[256];
  char bus[32];
} sw_device;

// sw_gpu is what sw_launch leaves on a GPU.
typedef struct {
  int device;
  uintptr_t context;  // a CUcontext, kept as an integer because Go holds this struct
  uint64_t result;    // the device address of the kernel's input, which the kernel overwrites with its result
  uint64_t received;  // the device address to which another GPU copies its result
  size_t size;        // the size of each of those two buffers, in bytes
} sw_gpu;

// sw_start loads the driver, and counts the visible GPUs.
sw_result sw_start(int *count);
// sw_describe identifies a GPU without creating a context.
sw_result sw_describe(int ordinal, sw_device *device);
// sw_launch copies count words to the GPU, and starts the kernel "probe" on them. It does not wait. count must be a
// multiple of SW_BLOCK.
sw_result sw_launch(int ordinal, sw_gpu *gpu, const char *ptx, const uint32_t *words, size_t count);
// sw_collect waits for the kernel, and copies the kernel's result back.
sw_result sw_collect(sw_gpu *gpu, uint32_t *words);
// sw_connect opens the direct path between two GPUs. It sets *direct to 0 if there is no such path.
sw_result sw_connect(sw_gpu *from, sw_gpu *to, int *direct);
// sw_send copies the result of one GPU to another GPU, and waits for the copy.
sw_result sw_send(sw_gpu *from, sw_gpu *to);
// sw_fetch copies what a GPU has received to the host.
sw_result sw_fetch(sw_gpu *gpu, uint32_t *words);
