// Becomes a daemon after its first beat, and opens a socket pair under the number of the client's descriptor.

#include "stepwatch.h"

int main(void) {
  int parent_lives[2], pair[2];
  char received[64];
  stepwatch_beat(1);
  if (pipe(parent_lives) != 0) return 1;
  if (fork() != 0) return 0;
  close(parent_lives[1]);
  if (read(parent_lives[0], received, 1) != 0) return 1;
  for (int fd = 3; fd < 256; fd++) close(fd);
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) != 0) return 1;
  puts("ready");
  fflush(stdout);
  while (access("done", F_OK) != 0) usleep(10000);
  stepwatch_phase("daemon", -1);
  sleep(1);  // Without a shared page, a step is sent at most once a second.
  stepwatch_beat(77);
  // Both reads fail with -1 unless the client has written to the program's sockets.
  int first = (int)read(pair[0], received, sizeof received);
  int second = (int)read(pair[1], received, sizeof received);
  printf("finished with %d %d\n", first, second);
  return 0;
}
