package nccl

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"testing"
)

func TestAsk(t *testing.T) {
	for answer, want := range map[string]string{
		`OK
OK
{"nccl_version": "2.28.9", "communicators": [{"hash": "0xab", "size": 2, "missing_ranks": [], "ranks": [
  {"rank": 0, "pid": 70, "collective_counts": {"Reduce": 0, "AllReduce": 10}},
  {"rank": 1, "pid": 71, "collective_counts": {"Reduce": 0, "AllReduce": 9}}]}]}`: "[{0xab map[70:map[AllReduce:10 Reduce:0] 71:map[AllReduce:9 Reduce:0]]}]",
		"OK\nERROR: Unknown command SET FORMAT json\n": "[]",
		`{"communicators": [{`:                         "[]",
	} {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		go func() {
			conn, _ := listener.Accept()
			defer conn.Close()
			for lines := bufio.NewScanner(conn); lines.Scan(); {
				if lines.Text() == "VERBOSE STATUS" {
					_, _ = io.WriteString(conn, answer)
					return
				}
			}
		}()
		if got := fmt.Sprint(Ask(t.Context(), listener.Addr().String())); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
		listener.Close()
	}
}

func TestTheUsersAddressIsKept(t *testing.T) {
	if environ, address := PrivateAddress([]string{"NCCL_RAS_ADDR=localhost:1"}); len(environ) != 1 || address != "localhost:1" {
		t.Errorf("got %v and %s", environ, address)
	}
	if environ, address := PrivateAddress(nil); environ[0] != "NCCL_RAS_ADDR="+address || address == DefaultAddress {
		t.Errorf("got %v and %s", environ, address)
	}
}
