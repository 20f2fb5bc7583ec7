# go-nvml's header is full of deprecations, and its symbols must be bound late, since a driver may lack them.
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations
# scripts/stage.sh builds the packages with the same flags, so all builds share Go's cache.
export GOFLAGS := $(shell go env GOFLAGS) -trimpath -tags=urfave_cli_no_docs
LDFLAGS := -extldflags=-Wl,-z,lazy
TOOLS ?= /var/tmp/stepwatch-tools-$(shell id -u)
export TOOLS

BIN := $(TOOLS)/venv/bin
# This many end-to-end tests run at once. Many of them mostly wait, so "make test" starts more while a core is idle.
PARALLEL ?= 4
MAX_PARALLEL ?= 9

.PHONY: build demo dist test warm unit quick lint lint-go lint-scripts tools catalogue trainers reports bench soak fuzz

build:
	go build -ldflags=$(LDFLAGS) .

demo: build
	./stepwatch demo

dist: tools
	scripts/dist.sh dist

# The end-to-end tests put the race detector into the program that they run.
test:
	$(MAKE) -j4 warm lint unit
	go test -count=1 -timeout 60m -parallel $(MAX_PARALLEL) ./e2e -parallel-when-busy $(PARALLEL)

# This target fills Go's cache while the tools are being fetched.
warm:
	go build ./...
	go build -race ./...

unit: tools
	go test -race -count=1 $$(go list ./... | grep -v /e2e)

quick: tools
	go test -short -parallel 8 ./...

lint: lint-go lint-scripts

lint-go: tools
	$(TOOLS)/golangci-lint/bin/golangci-lint run
	CGO_ENABLED=0 GOARCH=arm64 go vet ./probes/stacks

lint-scripts: tools
	$(BIN)/shellcheck .ci/run scripts/*.sh examples/slurm/*.sh
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

tools:
	@scripts/tools.sh

catalogue: tools
	go test -count=5 -timeout 0 -parallel $(PARALLEL) -v -run TestCatalogue ./e2e -whole

trainers: tools
	scripts/tools.sh trainers
	go test -count=1 -timeout 60m -v -run 'TestDeepSpeed|TestRay|TestWarmRestartOfTrainers|TestRescueOfTrainers|TestTrainerThat' ./e2e -trainers

reports: tools build
	$(BIN)/python scripts/score_reports.py ./stepwatch e2e/testdata/reports/*/*.py

bench: tools
	scripts/tools.sh peers
	go test -run '^$$' -bench LaunchAndExit -benchtime 200x ./e2e
	go test -run '^$$' -bench 'Beat|Hook|Recovery|Standby|Mismatch|Supervising|Stacks|Relay|Analyze' -benchtime 3x -timeout 0 ./e2e
	go test -run '^$$' -bench Scale -benchtime 5x ./supervisor/cluster
	if command -v nvidia-smi >/dev/null; then $(MAKE) build && scripts/gpu-check.sh ./stepwatch "" warm; fi

soak: tools
	go test -count=1 -timeout 0 -parallel 2 -v -run 'TestSameResults|TestRETURNNAsUnderItsManager' ./e2e -whole
	go test -count=1 -timeout 0 -parallel 12 -run 'TestCampaign|TestRestartsLeakNothing' ./e2e -faults 513 -restarts 1000 -seed $(or $(SEED),$(shell date +%s))
	go test -count=1 -timeout 0 -v -run TestWarmCampaign ./e2e -whole -warm-restarts 200 -seed $(or $(SEED),$(shell date +%s))
	go test -count=1 -timeout 0 -parallel 2 -v -run 'TestRescue(Campaign|Saves|That)' ./e2e -whole -rescue-faults 50 -seed $(or $(SEED),$(shell date +%s))

# Each target is a package and the name of its fuzz test.
FUZZ_TARGETS := internal/patternset:Set joblog:Reader diagnose:UserRules analyze:Files analyze/flightrecorder:ReadPickle \
	probes/stacks:Unwind probes/stacks:UnwindRules probes/stacks:Python internal/secret:Redact probes/coredump:ReadKernels \
	cli:ConfigFile

fuzz:
	for target in $(FUZZ_TARGETS); do \
		go test -run '^$$' -fuzz "^Fuzz$${target#*:}$$" -fuzzminimizetime 10x -fuzztime $(or $(FUZZTIME),1m) ./$${target%:*} || exit; \
	done
