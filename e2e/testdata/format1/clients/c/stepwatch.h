/* stepwatch.h: tell stepwatch about a job's progress, from C or C++. MIT licence.
 *
 *   stepwatch_beat(step);                any number but the last one is progress
 *   stepwatch_phase("solve", 600);       until the next call, 600 s take the place of --timeout;
 *                                        0 allows any time, and a negative number changes nothing
 *   stepwatch_phase(NULL, -1);           ends the phase
 *
 * There is nothing to link and nothing to set up. The first call connects. Later ones only write to a
 * page of memory that the supervisor reads, so they never block. Without a supervisor they do nothing.
 * All are safe from any thread and keep errno. A forked child counts for its parent.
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

struct stepwatch_link_ {
  int opened, connected, fd;
  struct stepwatch_page_ *page; /* the shared one, or else own */
  struct stepwatch_page_ own;
  time_t sent;
};

/* Weak, so that all files of a program share one connection. */
extern struct stepwatch_link_ stepwatch_the_link_;
__attribute__((weak)) struct stepwatch_link_ stepwatch_the_link_;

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

static inline struct stepwatch_page_ *stepwatch_share_(struct stepwatch_link_ *link) {
  char name[64];
  void *page = MAP_FAILED;
  int fd;
  snprintf(name, sizeof name, "/dev/shm/stepwatch.%ld.%ld", (long)getpid(), (long)time(NULL));
  if ((fd = open(name, O_RDWR | O_CREAT | O_EXCL, 0600)) < 0) return &link->own;
  unlink(name);
  /* Writing makes a lack of memory an error now, and not a SIGBUS later. */
  if (write(fd, &link->own, sizeof link->own) == (ssize_t)sizeof link->own)
    page = mmap(NULL, sizeof link->own, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (page != MAP_FAILED && !stepwatch_say_(link->fd, "page\n", fd)) page = MAP_FAILED;
  close(fd);
  return page == MAP_FAILED ? &link->own : (struct stepwatch_page_ *)page;
}

static inline void stepwatch_connect_(struct stepwatch_link_ *link) {
  const char *path = getenv("STEPWATCH_SOCKET");
  struct sockaddr_un address;
  memset(&address, 0, sizeof address);
  if (!path || strlen(path) >= sizeof address.sun_path) return;
  address.sun_family = AF_UNIX;
  memcpy(address.sun_path, path, strlen(path));
  if ((link->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) < 0) return;
  link->connected = connect(link->fd, (struct sockaddr *)&address, sizeof address) == 0 &&
                    stepwatch_say_(link->fd, "hello 1\n", -1);
  if (!link->connected) close(link->fd);
}

/* Returns the page, or NULL while another thread is connecting. */
static inline struct stepwatch_page_ *stepwatch_open_(void) {
  struct stepwatch_link_ *link = &stepwatch_the_link_;
  struct stepwatch_page_ *page = __atomic_load_n(&link->page, __ATOMIC_ACQUIRE);
  if (!page && !__atomic_exchange_n(&link->opened, 1, __ATOMIC_RELAXED)) {
    int saved = errno;
    stepwatch_connect_(link);
    page = link->connected ? stepwatch_share_(link) : &link->own;
    __atomic_store_n(&link->page, page, __ATOMIC_RELEASE);
    errno = saved;
  }
  return page;
}

/* What is said once goes as a line, and so does all news where no page could be shared. */
static inline void stepwatch_line_(const char *verb, const char *text) {
  char line[160];
  int saved = errno;
  snprintf(line, sizeof line, "%s %s\n", verb, text);
  stepwatch_say_(stepwatch_the_link_.fd, line, -1);
  errno = saved;
}

static inline void stepwatch_number_(const char *verb, int64_t value) {
  char number[24];
  snprintf(number, sizeof number, "%lld", (long long)value);
  stepwatch_line_(verb, number);
}

static inline void stepwatch_beat(int64_t step) {
  struct stepwatch_link_ *link = &stepwatch_the_link_;
  struct stepwatch_page_ *page = stepwatch_open_();
  if (!page || !link->connected) return;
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
  if (!page || !stepwatch_the_link_.connected) return;
  memset(text, 0, sizeof text);
  for (n = 0; name && name[n] && n < 64; n++) text[n] = (unsigned char)name[n] > ' ' ? name[n] : '_';
  if (n > 0 && timeout_seconds >= 0) /* in milliseconds, since %f follows the locale */
    snprintf(text + n, sizeof text - n, " %.0fe-3", timeout_seconds < 1e9 ? timeout_seconds * 1e3 : 1e12);
  memcpy(page->phase, text, sizeof text);
  __atomic_add_fetch(&page->phases, 1, __ATOMIC_RELEASE);
  if (page == &stepwatch_the_link_.own) stepwatch_line_("phase", text);
}

#ifdef __cplusplus
}
#endif

#endif
