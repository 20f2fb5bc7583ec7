/* stepwatch.h: tell stepwatch about a job's progress, from C or C++. MIT licence.
 *
 *   stepwatch_beat(step);            Pass your step number. Any value that differs from the previous one is progress.
 *   stepwatch_phase("solve", 600);   Until the next phase, 600 s take the place of --timeout. A timeout of 0 means no
 *                                    limit, and a negative timeout leaves --timeout as it is.
 *   stepwatch_phase(NULL, -1);       This call ends the phase.
 *
 * There is nothing to link and nothing to set up. The first call connects to the supervisor. Later calls only write to
 * a page of memory that the supervisor reads, so they never block. Without a supervisor the calls do nothing.
 *
 * Both functions are safe in any thread, and leave errno as it is. The beats of a forked child count for its parent.
 * The first call leaves one descriptor open and never uses it again, so the program may close that descriptor or reuse
 * its number. Names that end in an underscore are private.
 */
#ifndef STEPWATCH_H
#define STEPWATCH_H

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#ifdef __cplusplus
extern "C" {
#endif

/* This is the layout of the shared page, which docs/protocol.md describes. */
struct stepwatch_page_ {
  int64_t beats; /* beats counts the changes of step. */
  int64_t step;
  int64_t unused_counters[4];
  int64_t phases; /* phases counts the changes of phase. */
  int64_t reserved[9];
  char phase[128]; /* phase holds the arguments of a "phase" line. */
};

struct stepwatch_state_ {
  int open_started;             /* open_started is set by the first call, which alone may connect. */
  int has_supervisor;           /* has_supervisor means that STEPWATCH_SOCKET is set. */
  struct stepwatch_page_ *page; /* page points to the shared page, or to private_page if no page could be shared. */
  struct stepwatch_page_ private_page;
  time_t last_step_line_time; /* last_step_line_time limits the "step" lines to one in a second. */
};

/* The symbol is weak, so that all files of a program share one page. Its name must change with the state's layout. */
extern struct stepwatch_state_ stepwatch_link_2_;
__attribute__((weak)) struct stepwatch_state_ stepwatch_link_2_;

/* Sends text without waiting, together with attached_fd unless it is negative. Returns whether anything was sent. */
static inline int stepwatch_send_(int socket_fd, const char *text, int attached_fd) {
  union {
    char bytes[CMSG_SPACE(sizeof(int))];
    size_t alignment;
  } control;
  struct iovec data;
  struct msghdr message;
  memset(&message, 0, sizeof message);
  memset(&control, 0, sizeof control);
  data.iov_base = (void *)(uintptr_t)text;
  data.iov_len = strlen(text);
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  if (attached_fd >= 0) {
    struct cmsghdr *header;
    message.msg_control = control.bytes;
    message.msg_controllen = sizeof control.bytes;
    header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof(int));
    memcpy(CMSG_DATA(header), &attached_fd, sizeof attached_fd);
  }
  return sendmsg(socket_fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
}

/* Returns a new connection to the supervisor, or -1. */
static inline int stepwatch_connect_(void) {
  const char *path = getenv("STEPWATCH_SOCKET");
  struct sockaddr_un address;
  int socket_fd;
  memset(&address, 0, sizeof address);
  if (!path || strlen(path) >= sizeof address.sun_path) return -1;
  address.sun_family = AF_UNIX;
  memcpy(address.sun_path, path, strlen(path));
  socket_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (socket_fd < 0) return -1;
  if (connect(socket_fd, (struct sockaddr *)&address, sizeof address) != 0) {
    close(socket_fd);
    return -1;
  }
  return socket_fd;
}

/* Creates a shared page and gives it to the supervisor. Returns the page, or NULL. */
static inline struct stepwatch_page_ *stepwatch_share_page_(int socket_fd) {
  struct stepwatch_page_ empty;
  struct rlimit file_size_limit;
  char path[64];
  void *page = MAP_FAILED;
  int page_fd;
  /* A write beyond "ulimit -f" would end the program. */
  if (getrlimit(RLIMIT_FSIZE, &file_size_limit) != 0 || file_size_limit.rlim_cur < sizeof empty) return NULL;
  snprintf(path, sizeof path, "/dev/shm/stepwatch.%ld.%ld", (long)getpid(), (long)time(NULL));
  page_fd = open(path, O_RDWR | O_CREAT | O_EXCL, 0600);
  if (page_fd < 0) return NULL;
  unlink(path);
  /* Writing the page makes a lack of memory an error here, and not a SIGBUS later. */
  memset(&empty, 0, sizeof empty);
  if (write(page_fd, &empty, sizeof empty) == (ssize_t)sizeof empty) {
    page = mmap(NULL, sizeof empty, PROT_READ | PROT_WRITE, MAP_SHARED, page_fd, 0);
  }
  if (page != MAP_FAILED && !stepwatch_send_(socket_fd, "hello 1\npage\n", page_fd)) page = MAP_FAILED;
  close(page_fd);
  return page == MAP_FAILED ? NULL : (struct stepwatch_page_ *)page;
}

/* Returns the page on which to count, and connects at the first call. Returns NULL while another thread connects. */
static inline struct stepwatch_page_ *stepwatch_get_page_(void) {
  struct stepwatch_state_ *state = &stepwatch_link_2_;
  struct stepwatch_page_ *page = __atomic_load_n(&state->page, __ATOMIC_ACQUIRE);
  int saved_errno;
  int socket_fd;
  if (page) return page;
  if (__atomic_exchange_n(&state->open_started, 1, __ATOMIC_RELAXED)) return NULL;
  saved_errno = errno;
  /* If the socket is out of reach for the moment, it is tried again for each line. */
  state->has_supervisor = getenv("STEPWATCH_SOCKET") != NULL;
  socket_fd = stepwatch_connect_();
  if (socket_fd >= 0) {
    page = stepwatch_share_page_(socket_fd);
    /* With a page the connection stays open. A forked child inherits it, so the supervisor sees that child live on. */
    if (!page) close(socket_fd);
  }
  if (!page) page = &state->private_page;
  __atomic_store_n(&state->page, page, __ATOMIC_RELEASE);
  errno = saved_errno;
  return page;
}

/* Sends a line on a new connection. The "origin" line, which names the step from which the job has resumed, is always
 * sent like this. So is every step and phase if no page is shared. */
static inline void stepwatch_send_line_(const char *verb, const char *arguments) {
  char lines[192];
  int saved_errno = errno;
  int socket_fd = stepwatch_connect_();
  if (socket_fd >= 0) {
    snprintf(lines, sizeof lines, "hello 1 once\n%s %s\n", verb, arguments);
    stepwatch_send_(socket_fd, lines, -1);
    close(socket_fd);
  }
  errno = saved_errno;
}

static inline void stepwatch_send_number_(const char *verb, int64_t value) {
  char number[24];
  snprintf(number, sizeof number, "%lld", (long long)value);
  stepwatch_send_line_(verb, number);
}

/* Reports a step. */
static inline void stepwatch_beat(int64_t step) {
  struct stepwatch_state_ *state = &stepwatch_link_2_;
  struct stepwatch_page_ *page = stepwatch_get_page_();
  int is_first_beat;
  int64_t previous_step;
  if (!page || !state->has_supervisor) return;
  is_first_beat = __atomic_load_n(&page->beats, __ATOMIC_RELAXED) == 0;
  if (is_first_beat) stepwatch_send_number_("origin", step > 0 ? step - 1 : 0);
  previous_step = __atomic_exchange_n(&page->step, step, __ATOMIC_RELAXED);
  if (is_first_beat || step != previous_step) __atomic_add_fetch(&page->beats, 1, __ATOMIC_RELEASE);
  if (page == &state->private_page) {
    time_t now = time(NULL);
    time_t previous_time = __atomic_exchange_n(&state->last_step_line_time, now, __ATOMIC_RELAXED);
    if (now != previous_time) stepwatch_send_number_("step", step);
  }
}

/* Begins a phase, or ends the current phase if name is NULL. Only the first 64 bytes of the name are used. */
static inline void stepwatch_phase(const char *name, double timeout_seconds) {
  struct stepwatch_state_ *state = &stepwatch_link_2_;
  struct stepwatch_page_ *page = stepwatch_get_page_();
  char text[sizeof page->phase];
  size_t length;
  if (!page || !state->has_supervisor) return;
  memset(text, 0, sizeof text);
  for (length = 0; name && name[length] && length < 64; length++) {
    text[length] = (unsigned char)name[length] > ' ' ? name[length] : '_';
  }
  if (length > 0 && timeout_seconds >= 0) {
    /* 1.5 s is written as "1500e-3", because the decimal point of %f depends on the locale. */
    double milliseconds = timeout_seconds < 1e9 ? timeout_seconds * 1e3 : 1e12;
    snprintf(text + length, sizeof text - length, " %.0fe-3", milliseconds);
  }
  memcpy(page->phase, text, sizeof text);
  __atomic_add_fetch(&page->phases, 1, __ATOMIC_RELEASE);
  if (page == &state->private_page) stepwatch_send_line_("phase", text);
}

#ifdef __cplusplus
}
#endif

#endif
