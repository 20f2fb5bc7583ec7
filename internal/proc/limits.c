// This file keeps the Go runtime alive under ulimit -v, -d and -u. The runtime aborts when it cannot reserve address
// space or start a thread, and the keeper would then end the job.
//
// Nothing here reaches the job: no limit is changed, and limits.go restores GOMAXPROCS, the only variable that is set.

#define _GNU_SOURCE
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum {
  EXIT_OWN_ERROR = 125,
  // This size is glibc's default under "ulimit -s unlimited" on x86-64. Without it, each thread would take all of
  // ulimit -s.
  THREAD_STACK_KIB = 2 * 1024,
  // The Go runtime reserves 1.2 GiB as it starts. The rest is for the heap and the stacks.
  MIN_ADDRESS_SPACE_KIB = 1450 * 1000,
  MIN_DATA_KIB = 200 * 1000,
  RETRY_MICROSECONDS = 10 * 1000,
  // pthread_create is tried for about a second before the job has started, and for a minute after.
  TRIES_BEFORE_JOB = 100,
  TRIES_DURING_JOB = 6000,
};

// The --wrap flags in limits.go make the linker send every call of main and of pthread_create to the __wrap functions
// below. The __real names are the original functions.
int __real_main(int argc, char **argv);
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

// is_beat_command means that this process is "stepwatch beat", which a job's script runs to report a step.
static bool is_beat_command;

// Reserved threads are started ahead of need. When the runtime cannot start a thread, a reserved thread runs the start
// function instead. The mutex guards all of the variables below.
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t task_changed = PTHREAD_COND_INITIALIZER;
static int reserved_threads;  // reserved_threads counts all threads that were ever reserved.
static int idle_threads;      // idle_threads counts the reserved threads that have not been given a task.
// task is the start function that is being handed to an idle thread, or NULL. One task at a time is handed over.
static void *(*task)(void *);
static void *task_argument;

// send_minimal_heartbeat does the work of "stepwatch beat" without the Go runtime. The step's number is lost, but the
// supervisor sees progress.
static void send_minimal_heartbeat(void) {
  static const char lines[] = "hello 1 once\ncount batches 1\n";
  const char *path = getenv("STEPWATCH_SOCKET");
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "%s", path ? path : "");
  int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
  if (path && connect(fd, (struct sockaddr *)&address, sizeof address) == 0) {
    send(fd, lines, sizeof lines - 1, MSG_NOSIGNAL);
  }
}

static _Noreturn void give_up(const char *reason) {
  if (is_beat_command) {
    send_minimal_heartbeat();
    _exit(0);  // A script under "set -e" must go on.
  }
  dprintf(STDERR_FILENO, "stepwatch: %s\n", reason);
  _exit(EXIT_OWN_ERROR);
}

static void require_memory(int resource, char option, unsigned long least_kib) {
  struct rlimit limit;
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur / 1024 >= least_kib) {
    return;
  }
  char reason[200];
  snprintf(reason, sizeof reason,
           "cannot run under ulimit -%c %lu: it needs %lu; raise the limit, or set it inside the command", option,
           (unsigned long)(limit.rlim_cur / 1024), least_kib);
  give_up(reason);
}

static void fit_into_memory_limits(void) {
  require_memory(RLIMIT_AS, 'v', MIN_ADDRESS_SPACE_KIB);
  require_memory(RLIMIT_DATA, 'd', MIN_DATA_KIB);

  mallopt(M_ARENA_MAX, 1);  // Otherwise glibc reserves 64 MiB for each thread.
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, THREAD_STACK_KIB * 1024);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
}

// gomaxprocs_setting bounds the threads that run Go code. By default there would be one such thread for each core. Two
// is the least, because starting a child occupies one thread until the child's exec has returned.
static char *gomaxprocs_setting(void) {
  cpu_set_t cores;
  bool has_few_cores = sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) < 4;
  return has_few_cores ? "GOMAXPROCS=2" : "GOMAXPROCS=4";
}

// with_gomaxprocs returns a copy of the block that the kernel gives a program, with our own GOMAXPROCS in the copy. The
// block holds the arguments, the environment and the auxiliary vector, each ended by a zero. The runtime reads
// GOMAXPROCS from that block, while getenv keeps reading the original.
//
// Calling runtime.GOMAXPROCS would be too late: with 256 cores, 60 threads start before any code of ours.
static char **with_gomaxprocs(int argc, char **argv) {
  static const char prefix[] = "GOMAXPROCS=";
  char **environment = argv + argc + 1;
  char **environment_end = environment;
  while (*environment_end != NULL) {
    environment_end++;
  }
  char **auxiliary = environment_end + 1;
  size_t auxiliary_words = 2;  // Each entry is a type and a value, and the last entry has type 0.
  while (auxiliary[auxiliary_words - 2] != NULL) {
    auxiliary_words += 2;
  }
  char **copy = calloc((size_t)(auxiliary - argv) + 1 + auxiliary_words, sizeof *copy);
  if (copy == NULL) {
    return argv;
  }
  memcpy(copy, argv, (size_t)argc * sizeof *copy);
  char **next = copy + argc + 1;
  for (char **entry = environment; entry < environment_end; entry++) {
    if (strncmp(*entry, prefix, strlen(prefix)) != 0) {
      *next++ = *entry;
    }
  }
  *next++ = gomaxprocs_setting();
  *next++ = NULL;
  memcpy(next, auxiliary, auxiliary_words * sizeof *copy);
  return copy;
}

int __wrap_main(int argc, char **argv) {
  is_beat_command = argc > 1 && strcmp(argv[1], "beat") == 0;
  fit_into_memory_limits();
  return __real_main(argc, with_gomaxprocs(argc, argv));
}

// stepwatch_user_gomaxprocs returns the user's own GOMAXPROCS, or NULL.
const char *stepwatch_user_gomaxprocs(void) { return getenv("GOMAXPROCS"); }

// wait_for_task is the start function of a reserved thread.
static void *wait_for_task(void *unused) {
  (void)unused;
  pthread_mutex_lock(&mutex);
  while (task == NULL) {
    pthread_cond_wait(&task_changed, &mutex);
  }
  void *(*start)(void *) = task;
  void *argument = task_argument;
  task = NULL;
  pthread_cond_broadcast(&task_changed);
  pthread_mutex_unlock(&mutex);
  return start(argument);
}

// stepwatch_reserve_threads reserves threads until there are count, and returns 0 or an error number. The threads match
// the Go runtime's own: detached, with the default stack, and with all signals blocked.
int stepwatch_reserve_threads(int count) {
  sigset_t all_signals;
  sigset_t earlier_mask;
  sigfillset(&all_signals);
  pthread_sigmask(SIG_SETMASK, &all_signals, &earlier_mask);
  pthread_mutex_lock(&mutex);
  int error = 0;
  while (error == 0 && reserved_threads < count) {
    pthread_t thread;
    error = __real_pthread_create(&thread, NULL, wait_for_task, NULL);
    if (error == 0) {
      pthread_detach(thread);
      reserved_threads++;
      idle_threads++;
    }
  }
  pthread_mutex_unlock(&mutex);
  pthread_sigmask(SIG_SETMASK, &earlier_mask, NULL);
  return error;
}

// stepwatch_threads_are_scarce reports whether more than half of the reserved threads have been used.
bool stepwatch_threads_are_scarce(void) {
  pthread_mutex_lock(&mutex);
  bool scarce = 2 * idle_threads < reserved_threads;
  pthread_mutex_unlock(&mutex);
  return scarce;
}

// run_on_reserved_thread hands a start function to an idle thread. It returns false if no idle thread is left.
static bool run_on_reserved_thread(void *(*start)(void *), void *argument) {
  pthread_mutex_lock(&mutex);
  bool available = idle_threads > 0;
  if (available) {
    idle_threads--;
    while (task != NULL) {
      pthread_cond_wait(&task_changed, &mutex);
    }
    task = start;
    task_argument = argument;
    pthread_cond_broadcast(&task_changed);
  }
  pthread_mutex_unlock(&mutex);
  return available;
}

// allowed_tries says how often pthread_create is tried. Threads are reserved just before the job starts.
static int allowed_tries(void) {
  pthread_mutex_lock(&mutex);
  int tries = reserved_threads > 0 ? TRIES_DURING_JOB : TRIES_BEFORE_JOB;
  pthread_mutex_unlock(&mutex);
  return is_beat_command ? 1 : tries;
}

// __wrap_pthread_create falls back on a reserved thread, and then on trying again. It leaves *thread unset for a
// reserved thread. The runtime is the only caller, and makes no use of a thread's id.
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *argument) {
  for (int tries = 1;; tries++) {
    int error = __real_pthread_create(thread, attributes, start, argument);
    if (error != EAGAIN) {
      return error;
    }
    if (run_on_reserved_thread(start, argument)) {
      return 0;
    }
    if (tries >= allowed_tries()) {
      give_up("cannot start a thread: raise ulimit -u, or the container's limit on processes");
    }
    usleep(RETRY_MICROSECONDS);
  }
}
