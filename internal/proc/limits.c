// Keeps the Go runtime alive under ulimit -v and ulimit -u. That runtime aborts when it cannot reserve
// address space or start a thread, and the keeper would then end the job. Nothing here changes a limit,
// and limits.go restores GOMAXPROCS, the only variable that is set, so nothing here reaches the job.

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
  // glibc's default under "ulimit -s unlimited" on x86-64. Otherwise each thread would take all of ulimit -s.
  THREAD_STACK_KIB = 2 * 1024,
  // The Go runtime reserves 1.2 GiB as it starts. The rest is for the heap and the stacks.
  MIN_ADDRESS_SPACE_KIB = 1450 * 1000,
  MIN_DATA_KIB = 200 * 1000,
  RETRY_MICROSECONDS = 10 * 1000,
  // How often pthread_create is tried: for about a second before the job has started, and for a minute after.
  TRIES_BEFORE_JOB = 100,
  TRIES_DURING_JOB = 6000,
};

// The linker sends the calls of these two to the __wrap functions below.
int __real_main(int argc, char **argv);
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

static bool is_beat_command;

// The spare threads. The mutex guards all of these. One task at a time is handed over.
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int reserved, spare;
static void *(*task)(void *);
static void *task_argument;

// send_sign_of_life stands in for "stepwatch beat". The step's number is lost, but the job is seen to move.
static void send_sign_of_life(void) {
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
  if (is_beat_command) {  // exit with 0, so that a script under "set -e" goes on
    send_sign_of_life();
    _exit(0);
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

  mallopt(M_ARENA_MAX, 1);  // or glibc reserves 64 MiB for each thread
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, THREAD_STACK_KIB * 1024);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
}

// gomaxprocs_setting bounds the threads that run Go code, of which there would be one for each core. Two
// is the least, because starting a child occupies one until the child's exec has returned.
static char *gomaxprocs_setting(void) {
  cpu_set_t cores;
  bool few = sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) < 4;
  return few ? "GOMAXPROCS=2" : "GOMAXPROCS=4";
}

// with_gomaxprocs returns a copy of the block that the kernel gives a program: the arguments, the
// environment and the auxiliary vector, each ended by a zero. The runtime reads GOMAXPROCS from that block.
// Calling runtime.GOMAXPROCS would be too late: with 256 cores, 60 threads start before any code of ours.
static char **with_gomaxprocs(int argc, char **argv) {
  static const char prefix[] = "GOMAXPROCS=";
  char **end = argv + argc + 1;
  while (*end != NULL) {
    end++;
  }
  char **auxiliary = end + 1;
  size_t auxiliary_words = 2;
  while (auxiliary[auxiliary_words - 2] != NULL) {
    auxiliary_words += 2;
  }
  char **copy = calloc((size_t)(auxiliary - argv) + 1 + auxiliary_words, sizeof *copy);
  if (copy == NULL) {
    return argv;
  }
  memcpy(copy, argv, (size_t)argc * sizeof *copy);
  char **next = copy + argc + 1;
  for (char **entry = argv + argc + 1; entry < end; entry++) {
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

static void *wait_for_task(void *unused) {
  (void)unused;
  pthread_mutex_lock(&mutex);
  while (task == NULL) {
    pthread_cond_wait(&changed, &mutex);
  }
  void *(*start)(void *) = task;
  void *argument = task_argument;
  task = NULL;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&mutex);
  return start(argument);
}

// stepwatch_reserve_threads starts spare threads, and returns 0 or an error number. They match the Go
// runtime's own threads: detached, with the default stack, and with all signals blocked.
int stepwatch_reserve_threads(int count) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_mutex_lock(&mutex);
  int error = 0;
  while (error == 0 && reserved < count) {
    pthread_t thread;
    error = __real_pthread_create(&thread, NULL, wait_for_task, NULL);
    if (error == 0) {
      pthread_detach(thread);
      reserved++;
      spare++;
    }
  }
  pthread_mutex_unlock(&mutex);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return error;
}

// stepwatch_threads_are_scarce reports whether more than half of the spare threads have been used.
bool stepwatch_threads_are_scarce(void) {
  pthread_mutex_lock(&mutex);
  bool scarce = 2 * spare < reserved;
  pthread_mutex_unlock(&mutex);
  return scarce;
}

static bool hand_to_spare(void *(*start)(void *), void *argument) {
  pthread_mutex_lock(&mutex);
  bool available = spare > 0;
  if (available) {
    spare--;
    while (task != NULL) {
      pthread_cond_wait(&changed, &mutex);
    }
    task = start;
    task_argument = argument;
    pthread_cond_broadcast(&changed);
  }
  pthread_mutex_unlock(&mutex);
  return available;
}

static int allowed_tries(void) {
  pthread_mutex_lock(&mutex);
  int tries = reserved > 0 ? TRIES_DURING_JOB : TRIES_BEFORE_JOB;
  pthread_mutex_unlock(&mutex);
  return is_beat_command ? 1 : tries;
}

// The runtime is the only caller, and makes no use of the thread's id.
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *argument) {
  for (int tries = 1;; tries++) {
    int error = __real_pthread_create(thread, attributes, start, argument);
    if (error != EAGAIN) {
      return error;
    }
    if (hand_to_spare(start, argument)) {
      return 0;
    }
    if (tries >= allowed_tries()) {
      give_up("cannot start a thread: raise ulimit -u, or the container's limit on processes");
    }
    usleep(RETRY_MICROSECONDS);
  }
}
