// The work on signals that the Go runtime offers no way to do.

#include <stdint.h>

// This struct describes one received signal. It is written whole to a pipe or a socket, and readSignal in receiver.go
// reads it.
struct stepwatch_received_signal {
  int32_t number;
  int32_t sender;  // sender is a pid, or 0 for the kernel and for a process outside our pid namespace.
  int32_t code;    // code is the signal's si_code.
};

// These are the signals that this process inherited as ignored and as blocked. Bit 0 is signal 1.
extern uint64_t stepwatch_ignored_at_start;
extern uint64_t stepwatch_blocked_at_start;

// stepwatch_catch replaces a signal's handler with one that writes each received signal to a pipe.
void stepwatch_catch(int number, int pipe_fd);

// stepwatch_caught_count counts the signals that have been written to that pipe.
uint64_t stepwatch_caught_count(void);

// stepwatch_ignore makes the kernel discard a signal.
void stepwatch_ignore(int number);

// stepwatch_set_default_action makes the kernel take the default action for a signal.
void stepwatch_set_default_action(int number);

// stepwatch_raise subjects this process to a signal's default action. If the process lives on, as after a stop, the
// earlier handler is put back.
void stepwatch_raise(int number);
