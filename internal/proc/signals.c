#include "signals.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <unistd.h>

static atomic_int arrivals_pipe;
static atomic_uint_fast64_t arrivals_written;

static void report_arrival(int number, siginfo_t *info, void *context) {
  (void)context;
  int saved_errno = errno;
  struct stepwatch_arrival arrival = {number, info->si_code <= 0 ? info->si_pid : 0, info->si_code};
  if (write(arrivals_pipe, &arrival, sizeof arrival) > 0) arrivals_written++;
  errno = saved_errno;
}

// stepwatch_catch replaces a signal's handler with one that writes each arrival to a pipe.
void stepwatch_catch(int number, int pipe) {
  arrivals_pipe = pipe;
  // A goroutine's stack is too small for a handler, so Go demands SA_ONSTACK.
  struct sigaction action = {.sa_sigaction = report_arrival, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
  sigfillset(&action.sa_mask);
  sigaction(number, &action, NULL);
}

// stepwatch_caught counts the arrivals that have been written to the pipe.
uint64_t stepwatch_caught(void) { return arrivals_written; }

// stepwatch_set_ignored makes the kernel discard a signal, or take its default action.
void stepwatch_set_ignored(int number, int ignored) {
  struct sigaction action = {.sa_handler = ignored ? SIG_IGN : SIG_DFL};
  sigaction(number, &action, NULL);
}

// stepwatch_raise subjects this process to a signal's default action. If the process lives on, as after
// a stop, the earlier handler is put back.
void stepwatch_raise(int number) {
  struct sigaction by_default = {.sa_handler = SIG_DFL};
  struct sigaction earlier_action;
  sigset_t only;
  sigset_t earlier_mask;
  sigemptyset(&only);
  sigaddset(&only, number);
  sigaction(number, &by_default, &earlier_action);
  pthread_sigmask(SIG_UNBLOCK, &only, &earlier_mask);
  raise(number);
  pthread_sigmask(SIG_SETMASK, &earlier_mask, NULL);
  sigaction(number, &earlier_action, NULL);
}
