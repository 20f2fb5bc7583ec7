// signals.h describes the functions that Go calls.

#include "signals.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <unistd.h>

uint64_t stepwatch_ignored_at_start;
uint64_t stepwatch_blocked_at_start;

// A constructor runs before the Go runtime, which installs its own handlers and changes the signal mask.
__attribute__((constructor)) static void record_inherited_signal_settings(void) {
  sigset_t blocked;
  sigprocmask(SIG_BLOCK, NULL, &blocked);
  for (int number = 1; number <= 64; number++) {
    uint64_t bit = UINT64_C(1) << (number - 1);
    struct sigaction action;
    if (sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN) {
      stepwatch_ignored_at_start |= bit;
    }
    if (sigismember(&blocked, number) == 1) {
      stepwatch_blocked_at_start |= bit;
    }
  }
}

static atomic_int signal_pipe_fd;
static atomic_uint_fast64_t caught_count;

static void write_signal_to_pipe(int number, siginfo_t *info, void *context) {
  (void)context;
  int saved_errno = errno;
  struct stepwatch_received_signal received = {
      .number = number,
      .sender = info->si_code <= 0 ? info->si_pid : 0,  // A positive code means that the kernel has sent the signal.
      .code = info->si_code,
  };
  if (write(signal_pipe_fd, &received, sizeof received) > 0) {
    caught_count++;
  }
  errno = saved_errno;
}

void stepwatch_catch(int number, int pipe_fd) {
  signal_pipe_fd = pipe_fd;
  // A goroutine's stack is too small for a handler, so Go demands SA_ONSTACK.
  struct sigaction action = {.sa_sigaction = write_signal_to_pipe, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
  sigfillset(&action.sa_mask);
  sigaction(number, &action, NULL);
}

uint64_t stepwatch_caught_count(void) { return caught_count; }

void stepwatch_ignore(int number) {
  struct sigaction action = {.sa_handler = SIG_IGN};
  sigaction(number, &action, NULL);
}

void stepwatch_set_default_action(int number) {
  struct sigaction action = {.sa_handler = SIG_DFL};
  sigaction(number, &action, NULL);
}

void stepwatch_raise(int number) {
  struct sigaction default_action = {.sa_handler = SIG_DFL};
  struct sigaction earlier_action;
  sigset_t only_this_signal;
  sigset_t earlier_mask;
  sigemptyset(&only_this_signal);
  sigaddset(&only_this_signal, number);
  sigaction(number, &default_action, &earlier_action);
  pthread_sigmask(SIG_UNBLOCK, &only_this_signal, &earlier_mask);
  raise(number);
  pthread_sigmask(SIG_SETMASK, &earlier_mask, NULL);
  sigaction(number, &earlier_action, NULL);
}
