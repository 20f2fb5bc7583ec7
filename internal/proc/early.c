// The two things that must happen before the Go runtime installs its signal handlers.

#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "signals.h"

uint64_t stepwatch_ignored_at_start;
uint64_t stepwatch_blocked_at_start;

static void tell_supervisor(struct stepwatch_arrival arrival) {
  if (write(STDIN_FILENO, &arrival, sizeof arrival) < 0) _exit(0);
}

// witness reports each signal that it receives on the socket that is its standard input. It was started
// with all signals blocked, so none is lost. It answers a byte from the supervisor with signal 0, once
// all earlier signals are reported.
static void witness(void) {
  prctl(PR_SET_NAME, "sw-witness");
  sigset_t all;
  sigfillset(&all);
  int signals = signalfd(-1, &all, SFD_NONBLOCK);
  if (signals < 0) _exit(1);

  struct pollfd inputs[] = {{.fd = STDIN_FILENO, .events = POLLIN}, {.fd = signals, .events = POLLIN}};
  for (;;) {
    if (poll(inputs, 2, -1) < 0) continue;
    struct signalfd_siginfo info;
    while (read(signals, &info, sizeof info) > 0) {
      tell_supervisor((struct stepwatch_arrival){info.ssi_signo, info.ssi_pid, info.ssi_code});
    }
    if (inputs[0].revents != 0) {
      char question;
      if (read(STDIN_FILENO, &question, 1) != 1) _exit(0);
      tell_supervisor((struct stepwatch_arrival){0, 0, 0});
    }
  }
}

__attribute__((constructor)) static void before_go(void) {
  if (getenv("_STEPWATCH_WITNESS")) witness();
  sigset_t blocked;
  sigprocmask(SIG_BLOCK, NULL, &blocked);
  for (int number = 1; number <= 64; number++) {
    uint64_t bit = UINT64_C(1) << (number - 1);
    struct sigaction action;
    if (sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN) stepwatch_ignored_at_start |= bit;
    if (sigismember(&blocked, number) == 1) stepwatch_blocked_at_start |= bit;
  }
}
