package e2e

import (
	"encoding/binary"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// hungMount mounts a file system whose server never answers, and returns it with a function that ends
// the hang. A process that touches it goes into state D. If deadly is set the server takes the request,
// after which not even SIGKILL frees the process.
func (h *home) hungMount(deadly bool) (dir string, release func()) {
	h.t.Helper()
	needRoot(h.t)
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	need(h.t, err == nil, "/dev/fuse")
	dir = h.path("scratch")
	must(h.t, os.Mkdir(dir, 0o755))
	must(h.t, unix.Mount("hung", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", fd)))
	server := os.NewFile(uintptr(fd), "fuse")
	release = sync.OnceFunc(func() {
		server.Close()
		_ = unix.Unmount(dir, unix.MNT_DETACH)
	})
	h.t.Cleanup(release)
	if !deadly {
		return dir, release
	}

	request := make([]byte, 1<<20)
	_, err = server.Read(request)
	must(h.t, err)
	reply := make([]byte, 16+64) // fuse_out_header and fuse_init_out
	binary.NativeEndian.PutUint32(reply, uint32(len(reply)))
	copy(reply[8:16], request[8:16])
	binary.NativeEndian.PutUint32(reply[16:], 7)
	binary.NativeEndian.PutUint32(reply[20:], 23)
	_, err = server.Write(reply)
	must(h.t, err)
	go func() {
		for err == nil {
			_, err = server.Read(request)
		}
	}()
	return dir, release
}
