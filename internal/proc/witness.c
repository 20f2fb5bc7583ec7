// The witness process, which witness.go starts. It runs in a constructor and never returns, so the Go runtime, with its
// threads and its signal handlers, never starts in that process.

#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "signals.h"

// The witness's standard input is a socket to the supervisor.
enum { SUPERVISOR_FD = STDIN_FILENO };

static void report(struct stepwatch_received_signal received) {
  if (write(SUPERVISOR_FD, &received, sizeof received) < 0) {
    _exit(0);
  }
}

// run_witness reports each signal that this process receives, until the supervisor is gone. The process was started
// with all signals blocked, so no signal is lost. A byte from the supervisor is a ping. The witness answers a ping with
// signal 0, once all earlier signals are reported.
static _Noreturn void run_witness(void) {
  prctl(PR_SET_NAME, "sw-witness");
  sigset_t all_signals;
  sigfillset(&all_signals);
  int signal_fd = signalfd(-1, &all_signals, SFD_NONBLOCK);
  if (signal_fd < 0) {
    _exit(1);
  }

  struct pollfd inputs[] = {{.fd = SUPERVISOR_FD, .events = POLLIN}, {.fd = signal_fd, .events = POLLIN}};
  for (;;) {
    if (poll(inputs, 2, -1) < 0) {
      continue;
    }
    struct signalfd_siginfo info;
    while (read(signal_fd, &info, sizeof info) > 0) {
      report((struct stepwatch_received_signal){
          .number = info.ssi_signo,
          .sender = info.ssi_pid,
          .code = info.ssi_code,
      });
    }
    if (inputs[0].revents != 0) {
      char ping;
      if (read(SUPERVISOR_FD, &ping, 1) != 1) {
        _exit(0);
      }
      report((struct stepwatch_received_signal){.number = 0});
    }
  }
}

__attribute__((constructor)) static void run_witness_if_asked(void) {
  if (getenv("_STEPWATCH_WITNESS")) {
    run_witness();
  }
}
