package cordon

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// dropConnection stands in place of a status code, for a request whose answer is lost.
const dropConnection = 0

// fakeAPIServer answers requests with a list of status codes, and then repeats the last code.
type fakeAPIServer struct {
	// earlierCordons is the JSON list of the nodes that the job has cordoned before.
	earlierCordons string
	statusCodes    []int

	mu         sync.Mutex
	methods    []string
	eventNames map[string]bool
}

func (s *fakeAPIServer) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	code := s.statusCodes[min(len(s.methods), len(s.statusCodes)-1)]
	s.methods = append(s.methods, request.Method)
	if request.Method == http.MethodPost {
		var event struct{ Metadata struct{ Name string } }
		_ = json.NewDecoder(request.Body).Decode(&event)
		s.eventNames[event.Metadata.Name] = true
	}
	if code == dropConnection {
		panic(http.ErrAbortHandler)
	}
	w.WriteHeader(code)
	fmt.Fprintf(w, `{"message": "code %d", "items": [%s]}`, code, s.earlierCordons)
}

func TestKubernetesCordon(t *testing.T) {
	const cordoned = "cordoned a in Kubernetes"
	tests := []struct {
		name           string
		statusCodes    []int
		earlierCordons string
		wantRequests   string
		want           string
	}{
		{"success", []int{200}, "", "GET PATCH POST", cordoned},
		{"an overloaded server", []int{429, 200, 503, 200}, "", "GET GET PATCH PATCH POST", cordoned},
		{"the Event's answer is lost", []int{200, 200, dropConnection, 409}, "", "GET PATCH POST POST", cordoned},
		{"no permission to list", []int{403, 200}, "", "GET PATCH POST", cordoned},
		{"no permission to patch", []int{200, 403}, "", "GET PATCH", "the API server says: code 403"},
		{
			"no permission for Events", []int{200, 200, 403}, "", "GET PATCH POST",
			cordoned + ", but cannot post an Event about it (the API server says: code 403)",
		},
		{
			"an outage does not lift the limit", []int{500, 200}, "{}, {}", "GET GET",
			"this job has cordoned 2 nodes already, and --max-cordons is 2",
		},
	}
	for _, test := range tests {
		t.Run(test.name, func(t *testing.T) {
			t.Parallel()
			api := &fakeAPIServer{
				statusCodes: test.statusCodes, earlierCordons: test.earlierCordons, eventNames: map[string]bool{},
			}
			server := httptest.NewServer(api)
			client, err := newKubeClient(kubeCluster{Server: server.URL}, kubeCredentials{})
			must(t, err)
			got, err := client.cordon(t.Context(), "a", "Xid 79", "job", 2)
			server.Close()
			if err != nil {
				got = err.Error()
			}
			if requests := strings.Join(api.methods, " "); got != test.want || requests != test.wantRequests {
				t.Errorf("got %q after %s, want %q after %s", got, requests, test.want, test.wantRequests)
			}
			if len(api.eventNames) > 1 || api.eventNames[""] {
				t.Errorf("the Events have the names %v", api.eventNames)
			}
		})
	}
}

func TestUntrustedServerIsNotRetried(t *testing.T) {
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	client, err := newKubeClient(kubeCluster{Server: server.URL}, kubeCredentials{})
	must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	wantError(t, client.request(ctx, http.MethodGet, "api", nil, nil), "certificate")
	must(t, ctx.Err())
}

func TestTransientNetworkErrors(t *testing.T) {
	for err, want := range map[error]bool{
		&net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}: true,
		&net.DNSError{IsTimeout: true}:                      true,
		&net.DNSError{IsNotFound: true}:                     false,
		&apiError{statusCode: http.StatusUnauthorized}:      false,
	} {
		if got := isTransientKubeError(fmt.Errorf("wrapped: %w", err)); got != want {
			t.Errorf("%#v is transient: %v, want %v", err, got, want)
		}
	}
}
