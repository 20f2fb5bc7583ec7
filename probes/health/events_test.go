package health

import (
	"fmt"
	"testing"
	"time"

	"stepwatch/probes"
)

func TestEventsAreBoundedButNoFaultIsLost(t *testing.T) {
	device := idleGPUs(1)[0]
	events := newGPUEvents()
	events.launched = true
	for code := range 2 * maxEventsPerGPU {
		events.add(device, findingOf(probes.Unknown, fmt.Sprint("xid-", code)), time.Unix(0, 0))
	}
	wantEqual(t, "the events that are kept", len(events.byUUID[device.UUID]), maxEventsPerGPU)

	fault := findingOf(probes.Unhealthy, "xid-1")
	wantEqual(t, "a fault is kept", events.add(device, fault, time.Unix(1, 0)), true)
	wantEqual(t, "its repetition is kept", events.add(device, fault, time.Unix(2, 0)), false)
	wantEqual(t, "the fault's time", events.faultTimes[keyOf(device, fault)], time.Unix(2, 0))
}
