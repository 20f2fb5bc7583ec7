// Blocks or spins at the end of a known chain of calls, in the way that its argument names.

#define _GNU_SOURCE
#include <alloca.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <unistd.h>

#define KEEP __attribute__((noinline, noclone, optimize("no-optimize-sibling-calls")))

static volatile int count;

static void ready(void) {
  if (write(1, "ready\n", 6) != 6) exit(1);
}

KEEP void blocks(void) {
  ready();
  for (;;) pause();
}

KEEP void spins(void) {
  ready();
  for (;;) count++;
}

// It is rarely asleep, as a loop that polls is on a crowded node.
KEEP void polls(void) {
  ready();
  for (;;) {
    for (int i = 0; i < 20000; i++) getppid();
    usleep(200);
  }
}

// opens_fifo blocks in open() until $FIFO has a reader. It then overwrites the path buffer, and closes the FIFO.
KEEP void opens_fifo(void) {
  char *path = strdup(getenv("FIFO"));
  ready();
  int fifo = open(path, O_WRONLY);
  strcpy(path, "/other");
  close(fifo);
  blocks();
}

// polls_stdin waits in poll() again after each byte of input, always with the same arguments.
KEEP void polls_stdin(void) {
  struct pollfd input = {.fd = 0, .events = POLLIN};
  char byte;
  ready();
  while (poll(&input, 1, -1) == 1 && read(0, &byte, 1) == 1) count++;
}

KEEP void selects_stdin(void) {
  fd_set input;
  FD_ZERO(&input);
  FD_SET(0, &input);
  ready();
  select(1, &input, NULL, NULL, NULL);
}

KEEP void leaves_litter(int depth) {
  if (depth) leaves_litter(depth - 1);
  count++;
}

// Its unwind rules need the frame pointer, and its frame is full of stale return addresses.
KEEP void sized_at_run_time(int size) {
  char *volatile buffer = alloca(size);
  memset(buffer + size - 64, 0, 16);  // which breaks their chain
  blocks();
}

// It has no unwind rules at all.
void hand_written(void (*then)(void));
#ifdef __x86_64__
__asm__(".text\n.type hand_written,@function\nhand_written: sub $24,%rsp\ncall *%rdi\nud2\n.size hand_written,.-hand_written");
#else
__asm__(".text\n.type hand_written,%function\nhand_written: stp x29,x30,[sp,-32]!\nmov x29,sp\nblr x0\nbrk 0\n.size hand_written,.-hand_written");
#endif

KEEP void handler(int number) { (void)number, blocks(); }

KEEP void recurses(int depth) { depth ? recurses(depth - 1) : blocks(); }

static void counts(int number) { (void)number, count++; }

KEEP void outer(const char *how) {
  leaves_litter(30);
  if (!strcmp(how, "block")) blocks();
  if (!strcmp(how, "spin")) spins();
  if (!strcmp(how, "poll")) polls();
  if (!strcmp(how, "open")) opens_fifo();
  if (!strcmp(how, "poll-stdin")) polls_stdin();
  if (!strcmp(how, "select-stdin")) selects_stdin();
  if (!strcmp(how, "alloca")) sized_at_run_time(400 + strlen(how));
  if (!strcmp(how, "assembly")) hand_written(blocks);
  if (!strcmp(how, "signal")) signal(SIGUSR1, handler), raise(SIGUSR1);
  if (!strcmp(how, "deep")) recurses(10000);
  if (!strcmp(how, "epoll")) {  // exits with 1 if it is interrupted
    struct epoll_event event = {.events = EPOLLIN};
    int poller = epoll_create1(0);
    epoll_ctl(poller, EPOLL_CTL_ADD, 0, &event);
    ready();
    exit(epoll_wait(poller, &event, 1, -1) != 1);
  }
  if (!strcmp(how, "signals")) {  // exits once all 2000 have arrived
    signal(SIGRTMIN + 6, counts);
    ready();
    while (count < 2000) continue;
    exit(0);
  }
}

int main(int argc, char **argv) {
  outer(argv[argc - 1]);
  return 1;
}
