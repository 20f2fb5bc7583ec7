package cordon

import (
	"context"
	"fmt"

	"stepwatch/internal/proc"
)

// runCommand runs a program once, and returns its standard output. If the program fails, the error has the program's
// name and the first line of its standard error.
func runCommand(ctx context.Context, argv ...string) (string, error) {
	output, err := proc.Helper{Shell: `exec "$@"`, Args: argv}.Run(ctx)
	if err != nil {
		err = fmt.Errorf("%s: %w", argv[0], err)
	}
	return string(output), err
}
