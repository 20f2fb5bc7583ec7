/* stepwatch.h: tell stepwatch about a job's progress, from C or C++. MIT licence.
 *
 *   stepwatch_beat(step);                any number that differs from the previous one is progress
 *   stepwatch_phase("solve", 600);       until the next call, 600 s take the place of --timeout;
 *                                        0 allows any time, and a negative number changes nothing
 *   stepwatch_phase(NULL, -1);           ends the phase
 *
 * There is nothing to link and nothing to set up. The first call connects. Later ones only write to a
 * page of memory that the supervisor reads, so they never block. Without a supervisor they do nothing.
 * All are safe from any thread and keep errno. A forked child counts for its parent. The first call leaves
 * one descriptor open, which is never used again, so the program may close it or reuse its number.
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

struct stepwatch_page_ {
  int64_t beats, step, unused[4], phases, reserved[9];
  char phase[128];
};

struct stepwatch_state_ {
  int opened, supervised;
  struct stepwatch_page_ *page; /* the shared one, or else own */
  struct stepwatch_page_ own;
  time_t sent;
};

/* Weak, so that all files of a program share one page. The name changes with the structure's layout. */
extern struct stepwatch_state_ stepwatch_link_2_;
__attribute__((weak)) struct stepwatch_state_ stepwatch_link_2_;

static inline int stepwatch_say_(int socket_fd, const char *line, int attached) {
  union {
    char bytes[CMSG_SPACE(sizeof(int))];
    size_t alignment;
  } control;
  struct iovec text;
  struct msghdr message;
  memset(&message, 0, sizeof message);
  memset(&control, 0, sizeof control);
  text.iov_base = (void *)(uintptr_t)line;
  text.iov_len = strlen(line);
  message.msg_iov = &text;
  message.msg_iovlen = 1;
  if (attached >= 0) {
    struct cmsghdr *header;
    message.msg_control = control.bytes;
    message.msg_controllen = sizeof control.bytes;
    header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof(int));
    memcpy(CMSG_DATA(header), &attached, sizeof attached);
  }
  return sendmsg(socket_fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
}

/* Returns a new connection to the supervisor, or -1. */
static inline int stepwatch_connect_(void) {
  const char *path = getenv("STEPWATCH_SOCKET");
  struct sockaddr_un address;
  int fd;
  memset(&address, 0, sizeof address);
  if (!path || strlen(path) >= sizeof address.sun_path) return -1;
  address.sun_family = AF_UNIX;
  memcpy(address.sun_path, path, strlen(path));
  fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address) == 0) return fd;
  close(fd);
  return -1;
}

/* Returns a page that the supervisor has been given, or NULL. */
static inline struct stepwatch_page_ *stepwatch_share_(int socket_fd) {
  struct stepwatch_page_ empty;
  struct rlimit file_size;
  char name[64];
  void *page = MAP_FAILED;
  int fd;
  /* A write beyond "ulimit -f" would end the program. */
  if (getrlimit(RLIMIT_FSIZE, &file_size) != 0 || file_size.rlim_cur < sizeof empty) return NULL;
  snprintf(name, sizeof name, "/dev/shm/stepwatch.%ld.%ld", (long)getpid(), (long)time(NULL));
  fd = open(name, O_RDWR | O_CREAT | O_EXCL, 0600);
  if (fd < 0) return NULL;
  unlink(name);
  /* Writing makes a lack of memory an error now, and not a SIGBUS later. */
  memset(&empty, 0, sizeof empty);
  if (write(fd, &empty, sizeof empty) == (ssize_t)sizeof empty)
    page = mmap(NULL, sizeof empty, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (page != MAP_FAILED && !stepwatch_say_(socket_fd, "hello 1\npage\n", fd)) page = MAP_FAILED;
  close(fd);
  return page == MAP_FAILED ? NULL : (struct stepwatch_page_ *)page;
}

/* Returns the page, or NULL while another thread is connecting. */
static inline struct stepwatch_page_ *stepwatch_open_(void) {
  struct stepwatch_state_ *link = &stepwatch_link_2_;
  struct stepwatch_page_ *page = __atomic_load_n(&link->page, __ATOMIC_ACQUIRE);
  int saved, fd;
  if (page || __atomic_exchange_n(&link->opened, 1, __ATOMIC_RELAXED)) return page;
  saved = errno;
  /* A socket that is out of reach for the moment is tried again with each line. */
  link->supervised = getenv("STEPWATCH_SOCKET") != NULL;
  fd = stepwatch_connect_();
  if (fd >= 0) page = stepwatch_share_(fd);
  /* With a page, keep the connection open: a forked child inherits it, so the supervisor sees that child live on. */
  if (!page && fd >= 0) close(fd);
  if (!page) page = &link->own;
  __atomic_store_n(&link->page, page, __ATOMIC_RELEASE);
  errno = saved;
  return page;
}

/* Sends a line on a connection of its own. Used for "origin", and for every update if no page is shared. */
static inline void stepwatch_line_(const char *verb, const char *text) {
  char lines[192];
  int saved = errno;
  int fd = stepwatch_connect_();
  if (fd >= 0) {
    snprintf(lines, sizeof lines, "hello 1 once\n%s %s\n", verb, text);
    stepwatch_say_(fd, lines, -1);
    close(fd);
  }
  errno = saved;
}

static inline void stepwatch_number_(const char *verb, int64_t value) {
  char number[24];
  snprintf(number, sizeof number, "%lld", (long long)value);
  stepwatch_line_(verb, number);
}

static inline void stepwatch_beat(int64_t step) {
  struct stepwatch_state_ *link = &stepwatch_link_2_;
  struct stepwatch_page_ *page = stepwatch_open_();
  if (!page || !link->supervised) return;
  if (!__atomic_load_n(&page->beats, __ATOMIC_RELAXED)) stepwatch_number_("origin", step > 0 ? step - 1 : 0);
  if (__atomic_exchange_n(&page->step, step, __ATOMIC_RELAXED) != step || !__atomic_load_n(&page->beats, __ATOMIC_RELAXED))
    __atomic_add_fetch(&page->beats, 1, __ATOMIC_RELEASE);
  if (page == &link->own) {
    time_t now = time(NULL);
    if (__atomic_exchange_n(&link->sent, now, __ATOMIC_RELAXED) != now) stepwatch_number_("step", step);
  }
}

static inline void stepwatch_phase(const char *name, double timeout_seconds) {
  struct stepwatch_page_ *page = stepwatch_open_();
  char text[sizeof page->phase];
  size_t n;
  if (!page || !stepwatch_link_2_.supervised) return;
  memset(text, 0, sizeof text);
  for (n = 0; name && name[n] && n < 64; n++) text[n] = (unsigned char)name[n] > ' ' ? name[n] : '_';
  if (n > 0 && timeout_seconds >= 0) /* in milliseconds, since %f follows the locale */
    snprintf(text + n, sizeof text - n, " %.0fe-3", timeout_seconds < 1e9 ? timeout_seconds * 1e3 : 1e12);
  memcpy(page->phase, text, sizeof text);
  __atomic_add_fetch(&page->phases, 1, __ATOMIC_RELEASE);
  if (page == &stepwatch_link_2_.own) stepwatch_line_("phase", text);
}

#ifdef __cplusplus
}
#endif

#endif
