package gpu

import (
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// WatchPeriod lies between two surveys of Watch.
const WatchPeriod = 2 * time.Second

// News is one report of Watch: a survey, or else an Xid on the GPU with the given UUID.
type News struct {
	Inventory *Inventory
	UUID      string
	Xid       XidEvent
}

// Watch reports each Xid at once, and a survey every WatchPeriod. Events have no history, so it has
// subscribed to them by the first survey. It creates no CUDA context, and returns only if there is
// nothing to watch. report must be safe for concurrent use.
func Watch(report func(News)) {
	if problem := start(); problem != nil {
		report(News{Inventory: &Inventory{Problem: problem}})
		return
	}
	if events, uuids := subscribe(); len(uuids) > 0 {
		go func() { // a survey can block on a GPU whose Xid is waiting here
			for {
				event, result := events.Wait(uint32(time.Minute.Milliseconds()))
				if result == nvml.SUCCESS && event.EventType == nvml.EventTypeXidCriticalError {
					xid := XidEvent{Code: int(event.EventData), Instance: instancePath(event.GpuInstanceId, event.ComputeInstanceId)}
					report(News{UUID: uuids[event.Device], Xid: xid})
				} else if result != nvml.SUCCESS && result != nvml.ERROR_TIMEOUT {
					time.Sleep(WatchPeriod) // a lost GPU fails every wait at once, and the survey will tell of it
				}
			}
		}()
	}
	for ; ; time.Sleep(WatchPeriod) {
		report(News{Inventory: new(surveyAll())})
	}
}

func subscribe() (events nvml.EventSet, uuids map[nvml.Device]string) {
	if !has("nvmlEventSetCreate", "nvmlDeviceRegisterEvents", "nvmlEventSetWait_v2") {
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
