package cluster

// This file is about how agents find their leader. Inner agents get a Contact in a variable. Peers read the Contact
// from a file in their shared home, or are given its parts by --leader and SecretVariable.

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/launcher"
	"stepwatch/record"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/transport"
)

const (
	// SecretVariable has the secret of peers that share no home.
	SecretVariable  = "STEPWATCH_SECRET"
	minSecretLength = 16
	// removeContactTimeout bounds the removal of the contact file, since the home's file system may hang.
	removeContactTimeout = time.Second
)

// Contact is all that it takes to join a leader.
type Contact struct {
	// Addresses is as in transport.Endpoint.
	Addresses []string `json:"addresses"`
	Secret    string   `json:"secret"`
	// Attempt is the attempt for which an inner agent is started.
	Attempt int `json:"attempt,omitempty"`
	// StandbyKey identifies the job in the address of a standby's host. It is empty without --warm-restart.
	StandbyKey string `json:"standby_key,omitempty"`
	// Flags are the leader's flags that an inner agent inherits. The rules of --rules are among them, since an agent in
	// a container may not see the files.
	Flags map[string][]string `json:"flags,omitempty"`
}

func (c Contact) endpoint() transport.Endpoint {
	return transport.Endpoint{Addresses: c.Addresses, Secret: c.Secret}
}

func (c Contact) json() []byte {
	data, _ := json.Marshal(c) // A Contact holds nothing that JSON cannot encode.
	return data
}

// variable returns the entry of the environment that leads the inner agents of an attempt to their leader.
func (c Contact) variable(attempt int) string {
	c.Attempt = attempt
	return launcher.ContactVariable + "=" + string(c.json())
}

// needsContactFile is false for peers that have been told both the address and the secret.
func (c Config) needsContactFile() bool {
	return c.Role.Address == "" || os.Getenv(SecretVariable) == ""
}

// contactFile returns the path at which the leader of peers leaves its Contact.
func (c Config) contactFile() (string, error) {
	stateDir, err := record.StateDir()
	job := c.Job
	if c.Role.Address != "" { // The peers' commands may differ, and with the commands their names for the job.
		job = "peers"
	}
	name := "leader-" + cordon.Digest(c.Role.ContactKey, os.Getenv("SLURM_JOB_ID")) + ".json"
	return filepath.Join(record.JobDir(stateDir, job), name), err
}

// findLeader reads the contact file anew each time, since the file may still be that of an earlier run's leader.
func (c Config) findLeader() (transport.Endpoint, error) {
	if c.Role.Outer != nil {
		return c.Role.Outer.endpoint(), nil
	}
	if !c.needsContactFile() {
		return transport.Endpoint{Addresses: []string{c.Role.Address}, Secret: os.Getenv(SecretVariable)}, nil
	}
	var contact Contact
	path, err := c.contactFile()
	if err == nil {
		err = record.ReadJSON(path, &contact)
	}
	if err != nil {
		err = fmt.Errorf("%w; nodes that share no home need --leader and %s", err, SecretVariable)
	}
	return contact.endpoint(), err
}

// publishContact writes the contact file, which Close removes. It can block, because the home's file system may hang.
func (l *Leader) publishContact() {
	path, err := l.config.contactFile()
	if err == nil {
		err = record.WriteAtomically(path, l.contact.json())
	}
	if err != nil {
		l.warnThatNoneCanJoin(err)
		return
	}
	l.atClose(func() {
		_ = guard.WithTimeout(removeContactTimeout, nil, func() error { return os.Remove(path) })
	})
}
