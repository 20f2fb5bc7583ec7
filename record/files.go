package record

import (
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
)

// WriteAtomically writes a file whole or not at all, and makes its folder. Several processes may write the same file.
func WriteAtomically(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	draft := filepath.Join(filepath.Dir(path), ".draft-"+rand.Text())
	defer os.Remove(draft)
	if err := writeFile(draft, data); err != nil {
		return err
	}
	return os.Rename(draft, path)
}

// writeFile returns once the data are on the disk.
func writeFile(path string, data []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Sync(), file.Close())
}

// replaceWithoutSync lets no reader see half a file, but does not wait for the disk.
func replaceWithoutSync(path string, data []byte) error {
	return ReplaceByDraft(path, path+".new", data, 0o600)
}

// ReplaceByDraft writes a draft and renames it to path. After a failure, path is as it was and the draft is gone.
func ReplaceByDraft(path, draft string, data []byte, mode os.FileMode) error {
	err := os.WriteFile(draft, data, mode)
	if err == nil {
		err = os.Rename(draft, path)
	}
	if err != nil {
		_ = os.Remove(draft)
	}
	return err
}

// ReadJSON reads a file that a person may have edited.
func ReadJSON(path string, value any) error {
	// Reading a named pipe or a device could block for ever.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return errors.New("it is not a file")
	}
	data, err := readText(path)
	if err != nil {
		return err
	}
	repairer := &redactionRepairer{path: path}
	return repairer.decode(data, value)
}
