package launcher

import (
	"strings"
	"testing"
)

func TestContainerClientOf(t *testing.T) {
	for line, want := range map[string]string{
		"docker run --gpus all image python train.py":   "docker",
		"/usr/bin/docker compose -f train.yaml up":      "docker",
		"sudo -E docker exec box python train.py":       "docker",
		"env DOCKER_HOST=unix:///a podman run --rm box": "podman",
		"docker pull image":                             "",
		"python train.py --runtime docker run":          "",
	} {
		if got := ContainerClientOf(strings.Fields(line)); got != want {
			t.Errorf("%s: got %q, want %q", line, got, want)
		}
	}
}
