package host

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"
)

func TestReadEnviron(t *testing.T) {
	// The variable at address 0 points to the list at 8, whose two entries are at 32 and 36.
	memory, _ := binary.Append(nil, binary.NativeEndian, []uint64{8, 32, 36, 0})
	memory = append(memory, "A=1\x00NCCL_IB_HCA=mlx5\x00"...)
	got, err := readEnviron(bytes.NewReader(memory), 0)
	if err != nil || !slices.Equal(got, []string{"A=1", "NCCL_IB_HCA=mlx5"}) {
		t.Errorf("got %q, %v", got, err)
	}
	got, err = readEnviron(bytes.NewReader(memory[:len(memory)-1]), 0)
	if err == nil {
		t.Errorf("an entry without an end gives %q", got)
	}
}
