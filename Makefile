GO ?= go
# The race detector needs a C compiler. Without one, the tests run all the same and say so.
RACE ?= $(shell command -v $$($(GO) env CC) >/dev/null && [ "$$($(GO) env CGO_ENABLED)" = 1 ] && echo -race)
TOOL = $(GO) run ./test/tools/find
SOAK_FAULTS ?= 500

.DEFAULT_GOAL := help
.PHONY: help build demo test soak fuzz bench lint clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-12s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build both programs into bin/
	CGO_ENABLED=0 $(GO) build -o bin/ ./cloud/cmd/metarelay-cloud ./edge/cmd/metarelay-edge

demo: ## Run a cluster, the cloud and an edge on loopback (DEMO_FLAGS=--once exits after the show)
	@echo "==> Compiling the demo. The first time, with its downloads, that takes a few minutes"
	@$(GO) build -o bin/demo ./test/demo
	@exec bin/demo $(DEMO_FLAGS)

test: ## Run the unit and end-to-end tests, against a real kube-apiserver
	@$(TOOL) etcd kube-apiserver kubectl kube-controller-manager >/dev/null
	$(if $(RACE),,@echo "No C compiler: testing without the race detector")
	$(GO) test $(RACE) -count=1 -parallel=4 -timeout=30m $(TEST_FLAGS) ./...

soak: ## Run the fault suite for long (SOAK_FAULTS=500, SEED=n)
	$(GO) test -count=1 -timeout=0 -v -run=TestPromisesHoldUnderFaults ./test/robustness -faults=$(SOAK_FAULTS) $(if $(SEED),-seed=$(SEED))

fuzz: ## Fuzz each decoder for a minute
	$(GO) test -run='^$$' -fuzz=FuzzDecode -fuzztime=1m ./pkg/protocol
	$(GO) test -run='^$$' -fuzz=FuzzApply -fuzztime=1m ./pkg/protocol
	$(GO) test -run='^$$' -fuzz=FuzzAssembler -fuzztime=1m ./internal/link

bench: ## Measure the programs beside the apiserver, in about eleven minutes (BENCH_FLAGS=-only=REGEXP)
	CGO_ENABLED=0 $(GO) test -run='^$$' -bench=Relay -benchtime=1x -timeout=0 -v ./test/bench $(BENCH_FLAGS)

lint: ## Run go vet and golangci-lint
	$(GO) vet ./...
	"$$($(TOOL) golangci-lint)" run

clean: ## Remove what was built
	rm -rf bin dist
