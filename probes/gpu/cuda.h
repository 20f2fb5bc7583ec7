// The few calls of the CUDA driver that the probe needs, loaded at run time: no toolkit is needed.

#include <stddef.h>
#include <stdint.h>

enum { SW_NO_LIBRARY = -1, SW_NO_SYMBOL = -2, SW_BLOCK = 256 };

// sw_result is a CUresult, or one of the codes above, with the call that gave it.
typedef struct {
  int code;
  const char *call;
} sw_result;

typedef struct {
  unsigned char uuid[16];
  char name[256], bus[32];
} sw_device;

// sw_gpu is what sw_launch leaves on a GPU. The context is an integer here, since Go holds it.
typedef struct {
  int device;
  uintptr_t context;
  uint64_t result, inbox;
  size_t size;
} sw_gpu;

sw_result sw_start(int *count);
sw_result sw_describe(int ordinal, sw_device *device);
// sw_launch copies count words to the GPU, and starts the kernel "probe" on them. It does not wait.
sw_result sw_launch(int ordinal, sw_gpu *gpu, const char *ptx, const uint32_t *words, size_t count);
// sw_collect waits for the kernel, and copies its result back.
sw_result sw_collect(sw_gpu *gpu, uint32_t *words);
// sw_connect opens the direct path between two GPUs, if there is one.
sw_result sw_connect(sw_gpu *from, sw_gpu *to, int *direct);
// sw_send copies the result of one GPU into the inbox of another, and sw_fetch an inbox to the host.
sw_result sw_send(sw_gpu *from, sw_gpu *to);
sw_result sw_fetch(sw_gpu *gpu, uint32_t *words);
