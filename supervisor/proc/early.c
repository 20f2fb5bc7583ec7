// The two things that must happen before the Go runtime installs its signal handlers.

#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

uint64_t stepwatch_ignored_at_start;

// witness answers each signal number on its standard input with whether that signal is pending, and
// clears it. It was started with all of them blocked, so the kernel does the remembering.
static void witness(void) {
  unsigned char number;
  prctl(PR_SET_NAME, "sw-witness");
  while (read(STDIN_FILENO, &number, 1) == 1) {
    const struct timespec now = {0, 0};
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    unsigned char pending = sigtimedwait(&set, NULL, &now) == number;
    if (write(STDIN_FILENO, &pending, 1) != 1) break;
  }
  _exit(0);
}

__attribute__((constructor)) static void before_go(void) {
  if (getenv("_STEPWATCH_WITNESS")) witness();
  for (int number = 1; number < 32; number++) {
    struct sigaction action;
    if (sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN)
      stepwatch_ignored_at_start |= UINT64_C(1) << (number - 1);
  }
}
