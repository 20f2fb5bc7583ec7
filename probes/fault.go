package probes

// Fault is an unhealthy part of a node. The zero value means that no fault was found.
type Fault struct {
	// Host is the node with the fault. It is set only in a job of many nodes.
	Host string `json:"host,omitempty"`
	// GPU is the index or UUID of the faulty GPU. It is empty for a fault of another part.
	GPU string `json:"gpu,omitempty"`
	// Reason and Message are those of the Finding that showed the fault.
	Reason  string `json:"reason,omitempty"`
	Message string `json:"message,omitempty"`
}

// Found reports whether f is a fault, and not the zero value.
func (f Fault) Found() bool { return f != Fault{} }

// On returns the same fault with its node named. The zero value stays as it is.
func (f Fault) On(host string) Fault {
	if f.Found() {
		f.Host = host
	}
	return f
}

// String describes the fault for people, as in "gpu07: GPU 3: it has fallen off the bus".
func (f Fault) String() string {
	text := f.Message
	if f.GPU != "" {
		text = "GPU " + f.GPU + ": " + text
	}
	if f.Host != "" {
		text = f.Host + ": " + text
	}
	return text
}
