// Stepwatch supervises a training job: it notices a hang, explains it, and repairs it.
package main

import (
	"os"

	"stepwatch/cli"
)

func main() { os.Exit(cli.Main(os.Args)) }
