// A SPANK plugin that stands in for pyxis and enroot. It follows their rules for mounts and variables:
//
//   - /tmp and /var/run are private, the home is not mounted, and /dev/shm and the pids are the host's.
//   - The task keeps its environment, but the image's variables win.
//   - PYXIS_CONTAINER_IMAGE and PYXIS_CONTAINER_MOUNTS count only where the option is not given.
//   - A missing absolute source fails the task. Any other mount that fails does so unless it has the flag nofail.
//
// An image is a folder, which becomes the writable root. Its file "environment" has its variables, and it borrows /usr
// and /etc from the host. Slurm's headers may not be installed, so this file declares what it needs.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

int spank_getenv(void *spank, const char *name, char *value, int size);
int spank_setenv(void *spank, const char *name, const char *value, int overwrite);

const char plugin_name[] = "pyxis";
const char plugin_type[] = "spank";
const unsigned int plugin_version = VERSION;

enum { IMAGE, MOUNTS, REMAP_ROOT, OPTION_COUNT };
static char *options[OPTION_COUNT];

static int set_option(int option, const char *value, int remote) {
  options[option] = strdup(value ? value : "");
  return 0;
}

struct {
  const char *name, *value_name, *usage;
  int has_value, option;
  int (*set)(int, const char *, int);
} spank_options[] = {
    {"container-image", "FOLDER", "the image", 1, IMAGE, set_option},
    {"container-mounts", "SRC:DST[:FLAGS],...", "the mounts", 1, MOUNTS, set_option},
    {"container-remap-root", NULL, "be root in the container", 0, REMAP_ROOT, set_option},
    {NULL},
};

static void default_to_variable(void *spank, int option, const char *name) {
  char value[PATH_MAX];
  if (!options[option] && spank_getenv(spank, name, value, sizeof value) == 0) options[option] = strdup(value);
}

static void write_id_map(const char *path, int outside) {
  FILE *map = fopen(path, "w");
  if (!map) err(1, "cannot open %s", path);
  fprintf(map, "%d %d 1", options[REMAP_ROOT] ? 0 : outside, outside);
  if (fclose(map) != 0) err(1, "cannot write %s", path);
}

static void enter_namespaces(void) {
  int uid = geteuid();
  int gid = getegid();
  prctl(PR_SET_DUMPABLE, 1);  // Otherwise the maps belong to root.
  if (unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0) err(1, "cannot make namespaces");
  int setgroups = open("/proc/self/setgroups", O_WRONLY);
  if (write(setgroups, "deny", 4) != 4) err(1, "cannot write setgroups");
  close(setgroups);
  write_id_map("/proc/self/uid_map", uid);
  write_id_map("/proc/self/gid_map", gid);
}

// create_mount_point returns the host's path of a place in the container, and creates a folder or a file there.
static char *create_mount_point(const char *target, bool is_folder) {
  char *path;
  if (asprintf(&path, "%s%s", options[IMAGE], target) < 0) err(1, "cannot allocate");
  for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = '\0';
    mkdir(path, 0755);
    *slash = '/';
  }
  if (is_folder) {
    mkdir(path, 0755);
  } else {
    mknod(path, S_IFREG | 0644, 0);
  }
  return path;
}

static bool bind_mount(const char *source, const char *target, bool read_only) {
  struct stat file;
  struct statvfs file_system;
  if (stat(source, &file) != 0 || statvfs(source, &file_system) != 0) return false;
  char *path = create_mount_point(target, S_ISDIR(file.st_mode));
  if (mount(source, path, NULL, MS_BIND | MS_REC, NULL) != 0) return false;
  // A user namespace may not drop these flags, whose ST_ and MS_ values are the same.
  unsigned long kept = file_system.f_flag & (ST_NOSUID | ST_NODEV | ST_NOEXEC);
  return !read_only || mount(NULL, path, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | kept, NULL) == 0;
}

static void mount_defaults(void) {
  if (mount(options[IMAGE], options[IMAGE], NULL, MS_BIND, NULL) != 0) err(1, "cannot mount %s", options[IMAGE]);
  for (const char **path = (const char *[]){"/usr", "/etc", "/proc", "/sys", "/dev", NULL}; *path; path++) {
    if (!bind_mount(*path, *path, false)) err(1, "cannot mount %s", *path);
  }
  for (const char **path = (const char *[]){"/tmp", "/var/run", NULL}; *path; path++) {
    if (mount("tmpfs", create_mount_point(*path, true), "tmpfs", 0, "mode=755") != 0) err(1, "cannot mount %s", *path);
  }
  create_mount_point("/.lock", false);
}

static void mount_users_entries(void) {
  for (char *entry; (entry = strsep(&options[MOUNTS], ","));) {
    const char *source = strsep(&entry, ":");
    const char *target = entry ? strsep(&entry, ":") : source;
    const char *flags = entry ? entry : "";
    if (strspn(source, "./") == 0) errx(1, "the source \"%s\" is no path", source);
    if (source[0] == '/' && access(source, F_OK) != 0) errx(1, "source path does not exist: %s", source);
    bool read_only = strncmp(flags, "ro", 2) == 0;
    if (!bind_mount(source, target, read_only) && !strstr(flags, "nofail")) err(1, "cannot mount %s", source);
  }
}

static void switch_root(void) {
  if (chdir(options[IMAGE]) != 0 || syscall(SYS_pivot_root, ".", ".") != 0) err(1, "cannot switch the root");
  if (umount2(".", MNT_DETACH) != 0 || chdir("/") != 0) err(1, "cannot leave the host's root");
}

static void set_images_variables(void *spank) {
  FILE *file = fopen("/environment", "r");
  if (!file) err(1, "cannot read the image's variables");
  char name[256];
  char value[4096];
  while (fscanf(file, " %255[^=]=%4095[^\n]", name, value) == 2) spank_setenv(spank, name, value, 1);
  fclose(file);
}

// Slurm calls this function in each task, as the user, just before the exec.
int slurm_spank_task_init(void *spank, int argc, char **argv) {
  default_to_variable(spank, IMAGE, "PYXIS_CONTAINER_IMAGE");
  default_to_variable(spank, MOUNTS, "PYXIS_CONTAINER_MOUNTS");
  if (!options[IMAGE]) return 0;
  enter_namespaces();
  mount_defaults();
  mount_users_entries();
  switch_root();
  set_images_variables(spank);
  return 0;
}
