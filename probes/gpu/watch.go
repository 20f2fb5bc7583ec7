package gpu

import (
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// surveyPeriod is the time between two surveys of Watch.
const surveyPeriod = 2 * time.Second

// WatchUpdate is one message from Watch. It has either a survey or an Xid.
type WatchUpdate struct {
	// Inventory is the result of a survey. It is nil in a message about an Xid.
	Inventory *Inventory
	// UUID names the GPU on which the Xid has occurred.
	UUID string
	Xid  XidEvent
}

// Watch reports each Xid at once, and a survey every surveyPeriod. NVML keeps no history of events, so Watch subscribes
// to them before its first survey. It creates no CUDA context, and returns only if NVML cannot be started. report must
// be safe for concurrent use.
func Watch(report func(WatchUpdate)) {
	if problem := startNVML(); problem != nil {
		report(WatchUpdate{Inventory: &Inventory{Problem: problem}})
		return
	}
	if events, uuids := subscribeToXids(); len(uuids) > 0 {
		// The events need their own goroutine, because a survey can block on the very GPU that has had an Xid.
		go reportXids(events, uuids, report)
	}
	for {
		report(WatchUpdate{Inventory: new(surveyAll())})
		time.Sleep(surveyPeriod)
	}
}

// reportXids waits for events, and never returns.
func reportXids(events nvml.EventSet, uuids map[nvml.Device]string, report func(WatchUpdate)) {
	for {
		event, result := events.Wait(uint32(time.Minute.Milliseconds()))
		switch {
		case result == nvml.SUCCESS && event.EventType == nvml.EventTypeXidCriticalError:
			instance := instancePath(event.GpuInstanceId, event.ComputeInstanceId)
			xid := XidEvent{Code: int(event.EventData), Instance: instance}
			report(WatchUpdate{UUID: uuids[event.Device], Xid: xid})
		case result != nvml.SUCCESS && result != nvml.ERROR_TIMEOUT:
			// A lost GPU fails every wait at once. The next survey reports that GPU.
			time.Sleep(surveyPeriod)
		}
	}
}

// subscribeToXids registers every GPU that allows it, and returns the UUIDs of those GPUs.
func subscribeToXids() (events nvml.EventSet, uuids map[nvml.Device]string) {
	if !driverHas("nvmlEventSetCreate", "nvmlDeviceRegisterEvents", "nvmlEventSetWait_v2") {
		return nil, nil
	}
	events, result := nvml.EventSetCreate()
	if result != nvml.SUCCESS {
		return nil, nil
	}
	uuids = map[nvml.Device]string{}
	count, _ := nvml.DeviceGetCount()
	for index := range count {
		if device, result := nvml.DeviceGetHandleByIndex(index); result == nvml.SUCCESS {
			if device.RegisterEvents(nvml.EventTypeXidCriticalError, events) == nvml.SUCCESS {
				uuids[device], _ = device.GetUUID()
			}
		}
	}
	return events, uuids
}
