package transport

import (
	"cmp"
	"crypto/rand"
	"net"
	"os"
)

// abstractPrefix begins the address of an abstract Unix socket.
const abstractPrefix = "@"

// ListenOnThisNode opens an abstract Unix socket, and returns the socket's address as a list of one. Such a socket
// leaves no file behind. Anyone on the node can reach the socket, as they can a port, and the same secret guards both.
func ListenOnThisNode() (listener net.Listener, addresses []string, err error) {
	address := abstractPrefix + "stepwatch-" + rand.Text()
	listener, err = net.Listen("unix", address)
	return listener, []string{address}, err
}

// ListenOnNetwork opens a TCP port, and returns the addresses that agents should try. hostPort is the value of
// --leader. If hostPort is empty, any free port is taken.
func ListenOnNetwork(hostPort string) (listener net.Listener, addresses []string, err error) {
	host, port, _ := net.SplitHostPort(hostPort)
	// Any host but a loopback address may name a Kubernetes service or a proxy, and not an interface of this node.
	bindHost := ""
	if net.ParseIP(host).IsLoopback() {
		bindHost = host
	}
	listener, err = net.Listen("tcp", net.JoinHostPort(bindHost, cmp.Or(port, "0")))
	if err != nil {
		return nil, nil, err
	}
	_, port, _ = net.SplitHostPort(listener.Addr().String())
	if hostPort == "" {
		return listener, ownAddresses(port), nil
	}
	return listener, []string{net.JoinHostPort(host, port)}, nil
}

// ownAddresses lists the ways to a port of this node. The dialler finds out which network the nodes share.
func ownAddresses(port string) []string {
	hostname, _ := os.Hostname()
	addresses := []string{net.JoinHostPort(hostname, port)}
	interfaces, _ := net.InterfaceAddrs()
	for _, address := range interfaces {
		network, isIP := address.(*net.IPNet)
		if isIP && network.IP.IsGlobalUnicast() {
			addresses = append(addresses, net.JoinHostPort(network.IP.String(), port))
		}
	}
	return addresses
}
