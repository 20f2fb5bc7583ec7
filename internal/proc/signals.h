// The work on signals that the Go runtime offers no way to do.

#include <stdint.h>

// An arrival is one received signal. It is written whole to a pipe or a socket.
struct stepwatch_arrival {
  int32_t number;
  int32_t sender;  // a pid, or 0 for the kernel and for a process outside our pid namespace
  int32_t code;    // si_code
};

// These are the signals that this process inherited as ignored and as blocked. Bit 0 is signal 1.
extern uint64_t stepwatch_ignored_at_start;
extern uint64_t stepwatch_blocked_at_start;

void stepwatch_catch(int number, int pipe);
uint64_t stepwatch_caught(void);
void stepwatch_set_ignored(int number, int ignored);
void stepwatch_raise(int number);
