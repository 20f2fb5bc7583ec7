package nccl

import (
	"fmt"
	"strings"
	"testing"

	"stepwatch/probes/gpu"
)

func TestP2PLevel(t *testing.T) {
	for _, test := range []struct {
		environ string
		config  string
		want    gpu.PathType
	}{
		{"", "", gpu.PathPXB},
		{"NCCL_P2P_DISABLE=1 NCCL_P2P_LEVEL=SYS", "", gpu.PathLOC},
		{"NCCL_P2P_DISABLE=0x1", "", gpu.PathLOC},
		{"NCCL_P2P_DISABLE=2", "", gpu.PathPXB},
		{"NCCL_P2P_DISABLE=true", "", gpu.PathPXB},
		{"NCCL_P2P_LEVEL=NVL", "", gpu.PathNVL},
		{"NCCL_P2P_LEVEL=nvl", "", gpu.PathPXB},
		{"NCCL_P2P_LEVEL=0", "", gpu.PathLOC},
		{"NCCL_P2P_LEVEL=1", "", gpu.PathPIX},
		{"NCCL_P2P_LEVEL=3", "", gpu.PathPHB},
		{"NCCL_P2P_LEVEL=99999999999999999999", "", gpu.PathSYS},
		{"", "NCCL_P2P_DISABLE=1", gpu.PathLOC},
		{"", "NCCL_P2P_DISABLE= 1 # for now\n", gpu.PathLOC},
		{"", "# a comment\r\n\r\nNCCL_P2P_LEVEL=PIX\r\n", gpu.PathPIX},
		{"", "NCCL_P2P_LEVEL=PIX\nNCCL_P2P_LEVEL=SYS\n", gpu.PathPIX},
		{"NCCL_P2P_DISABLE=", "NCCL_P2P_DISABLE=1\n", gpu.PathPXB},
		// NCCL takes none of these for a setting.
		{"", "#NCCL_P2P_DISABLE=1\nexport NCCL_P2P_DISABLE=1\n", gpu.PathPXB},
		{"", "NCCL_P2P_DISABLE = 1\nNCCL_P2P_LEVEL=\"LOC\"\n", gpu.PathPXB},
	} {
		settings := SettingsOf(strings.Fields(test.environ))
		settings.AddConfig(strings.NewReader(test.config))
		if got := settings.P2PLevel(DefaultP2PLevel); got != test.want {
			t.Errorf("%q with the file %q gives level %d, want %d", test.environ, test.config, got, test.want)
		}
	}
}

func TestConfigFiles(t *testing.T) {
	for environ, want := range map[string]string{
		"NCCL_CONF_FILE=":          "[/home/a/.nccl.conf /etc/nccl.conf]",
		"NCCL_CONF_FILE=site.conf": "[site.conf /etc/nccl.conf]",
	} {
		if got := fmt.Sprint(SettingsOf([]string{environ}).ConfigFiles("", "/home/a")); got != want {
			t.Errorf("%s gives %s, want %s", environ, got, want)
		}
	}
}

func TestExcludedPorts(t *testing.T) {
	for environ, want := range map[string]string{
		"NCCL_IB_HCA=":                 "mlx5_0:1 mlx5_1:1 mlx5_1:2 mlx5_10:1",
		"NCCL_IB_HCA=mlx5":             "mlx5_0:1 mlx5_1:1 mlx5_1:2 mlx5_10:1",
		"NCCL_IB_HCA=mlx5_1":           "mlx5_1:1 mlx5_1:2 mlx5_10:1",
		"NCCL_IB_HCA==mlx5_1":          "mlx5_1:1 mlx5_1:2",
		"NCCL_IB_HCA==mlx5_0,mlx5_1:2": "mlx5_0:1 mlx5_1:2",
		"NCCL_IB_HCA=mlx5_0::3":        "mlx5_0:1",
		"NCCL_IB_HCA=^mlx5_1":          "mlx5_0:1",
		"NCCL_IB_HCA=^=mlx5_1,mlx5_0":  "mlx5_10:1",
		"NCCL_IB_DISABLE=1":            "",
		"NCCL_IB_DISABLE=0":            "mlx5_0:1 mlx5_1:1 mlx5_1:2 mlx5_10:1",
		"NCCL_NET=socket":              "",
		"NCCL_NET=AWS Libfabric":       "",
		"NCCL_NET=IBext_v8":            "mlx5_0:1 mlx5_1:1 mlx5_1:2 mlx5_10:1",
	} {
		var usable []string
		for _, port := range []string{"mlx5_0:1", "mlx5_1:1", "mlx5_1:2", "mlx5_10:1"} {
			if SettingsOf([]string{environ}).ExcludingVariable(port) == "" {
				usable = append(usable, port)
			}
		}
		if got := strings.Join(usable, " "); got != want {
			t.Errorf("%s leaves %q, want %q", environ, got, want)
		}
	}
}
