GO ?= go
# The race detector needs a C compiler. Without one, the tests run all the same and say so.
RACE ?= $(shell command -v $$($(GO) env CC) >/dev/null && echo -race)
# SQLite keeps its memory where the detector does not look, so instrumenting it only costs time. relay.BuildFlags has these too.
UNRACED = -gcflags=modernc.org/sqlite/lib=-race=false -gcflags=modernc.org/libc/...=-race=false
# With the same settings everywhere, the targets share one set of compiled packages.
export CGO_ENABLED = 0
export GOFLAGS := $(shell $(GO) env GOFLAGS) -trimpath
TOOL = $(GO) run ./test/tools/find
PROGRAMS = ./cloud/cmd/metarelay-cloud ./edge/cmd/metarelay-edge
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)
STAMP = -X github.com/metarelay/metarelay/internal/version.stamp=$(VERSION)
CLOUDCORE = cloud/cloudcore
# With these tags it shares its compiled packages with the tests' edgecore, which needs cgo.
CLOUDCORE_TAGS = netgo,osusergo
KUBEEDGE_STAMP = -X github.com/kubeedge/kubeedge/pkg/version.gitVersion=$$($(GO) -C $(CLOUDCORE) list -m -f '{{.Version}}' github.com/kubeedge/kubeedge)
BUILD_CLOUDCORE = $(GO) -C $(CLOUDCORE) build -tags=$(CLOUDCORE_TAGS) -ldflags="-w $(STAMP) $(KUBEEDGE_STAMP)"
SOAK_FAULTS ?= 500
CLUSTER_FAULTS ?= 24
NODE_ROUNDS ?= 2
SIM_FAULTS ?= 100000
IDLE_TIME ?= 62m
REQUESTS ?= 20000
DIST ?= dist
ARCHS ?= amd64 arm64 arm
IMAGE ?= metarelay:dev
CLOUDCORE_IMAGE ?= metarelay-cloudcore:dev
IMAGE_ARCH ?= $(shell $(GO) env GOARCH)
DOCKER ?= docker

.DEFAULT_GOAL := help
.PHONY: help build cloudcore dist image cloudcore-image demo test test-core test-clusters test-node test-kubeedge test-clients test-packaging test-release differential sim soak fuzz bench bench-node lint clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build both programs into bin/
	$(GO) build -ldflags='$(STAMP)' -o bin/ $(PROGRAMS)

cloudcore: ## Build KubeEdge's CloudCore with the relay inside, as bin/cloudcore
	$(BUILD_CLOUDCORE) -o "$(CURDIR)/bin/" ./cmd/cloudcore

dist: ## Build static Linux binaries, with checksums, into dist/ (ARCHS="amd64 arm64 arm")
	@mkdir -p "$(DIST)"
	for arch in $(ARCHS); do for program in $(PROGRAMS); do \
		GOOS=linux GOARCH=$$arch GOARM=7 $(GO) build -ldflags='-s -w $(STAMP)' -o "$(DIST)/$${program##*/}-linux-$$arch" $$program || exit; \
	done; done
	cd "$(DIST)" && $$(command -v sha256sum || echo shasum -a 256) metarelay-* > SHA256SUMS

image: ## Build the container image (IMAGE=metarelay:dev, IMAGE_ARCH=arm64, DOCKER=podman)
	$(MAKE) dist ARCHS=$(IMAGE_ARCH)
	$(DOCKER) build --platform=linux/$(IMAGE_ARCH) --build-arg=TARGETARCH=$(IMAGE_ARCH) -f deploy/Dockerfile -t $(IMAGE) "$(DIST)"

cloudcore-image: ## Build the image of that CloudCore (CLOUDCORE_IMAGE=metarelay-cloudcore:dev, IMAGE_ARCH, DOCKER)
	GOOS=linux GOARCH=$(IMAGE_ARCH) GOARM=7 $(BUILD_CLOUDCORE) -o "$(abspath $(DIST))/cloudcore-$(IMAGE_ARCH)/" ./cmd/cloudcore github.com/metarelay/metarelay/cloud/cmd/metarelay-cloud
	$(DOCKER) build --platform=linux/$(IMAGE_ARCH) -f deploy/kubeedge/Dockerfile -t $(CLOUDCORE_IMAGE) "$(DIST)/cloudcore-$(IMAGE_ARCH)"

demo: ## Run a cluster, the cloud and an edge on loopback (DEMO_FLAGS=--once exits after the show)
	@echo "==> Compiling the demo. The first time, with its downloads, that takes a few minutes"
	@$(GO) build -o bin/demo ./test/demo
	@exec bin/demo $(DEMO_FLAGS)

# The tests leave vet to `make lint`: it would analyse every dependency once more. The longest packages start first.
test: ## Run the unit and end-to-end tests, against a real kube-apiserver
	@$(TOOL) etcd kube-apiserver kubectl kube-controller-manager >/dev/null
	$(if $(RACE),,@echo "No C compiler: testing without the race detector")
	$(if $(RACE),CGO_ENABLED=1) $(GO) test $(if $(RACE),$(RACE) $(UNRACED)) -vet=off -count=1 -p=3 -parallel=6 -timeout=30m $(TEST_FLAGS) ./test/trust ./test/e2e ./...

test-core: ## Test the node's budgets, age and store with hundreds of megabytes, real waits and power cuts
	@$(TOOL) etcd kube-apiserver >/dev/null
	$(GO) test -tags=core -vet=off -count=1 -parallel=14 -timeout=30m ./test/core $(TEST_FLAGS)
	$(GO) test -tags=core -vet=off -count=1 -parallel=4 -timeout=30m -run=^TestBulk ./test/e2e $(TEST_FLAGS)

test-clusters: ## Run the fault suite behind a balancer and with Events apart (CLUSTER_FAULTS=24, SEED=n), and the main tests on kine
	@$(TOOL) etcd etcdutl kine kube-apiserver >/dev/null
	$(GO) test -tags=clusters -vet=off -count=1 -parallel=2 -timeout=30m -run=^TestCluster ./test/robustness -faults=$(CLUSTER_FAULTS) $(if $(SEED),-seed=$(SEED)) $(TEST_FLAGS)

test-node: ## Test whole kubeadm nodes through outages and power cuts, in namespaces (needs root; NODE_ROUNDS=2, SEED=n)
	$(GO) test -tags=node -vet=off -count=1 -timeout=10m ./test/internal/realnode $(TEST_FLAGS)
	$(if $(RACE),CGO_ENABLED=1) $(GO) test $(if $(RACE),$(RACE) $(UNRACED)) -tags=node -vet=off -count=1 -parallel=8 -timeout=10m ./test/kubelet $(TEST_FLAGS)
	$(GO) test -tags=node -vet=off -count=1 -parallel=2 -timeout=$$((30 + 3 * $(NODE_ROUNDS)))m ./test/node -rounds=$(NODE_ROUNDS) $(if $(SEED),-seed=$(SEED)) $(TEST_FLAGS)

test-kubeedge: ## Test bin/cloudcore, and the migration of a fleet of stock edgecores, in namespaces (needs root)
	@$(TOOL) etcd kube-apiserver kube-controller-manager helm >/dev/null
	$(GO) test -tags=kubeedge -vet=off -count=1 -parallel=3 -timeout=40m ./test/kubeedge $(TEST_FLAGS)

test-clients: ## Test the official clients of other languages through a node
	@$(TOOL) etcd kube-apiserver python >/dev/null
	$(GO) test -tags=clients -vet=off -count=1 -timeout=30m ./test/clients $(TEST_FLAGS)

test-packaging: ## Test the chart, the monitoring files, dist and go install
	@$(TOOL) etcd kube-apiserver kube-controller-manager helm prometheus >/dev/null
	$(GO) test -tags=packaging -vet=off -count=1 -timeout=30m ./test/packaging $(TEST_FLAGS)

test-release: ## Test that what was released keeps working: stored data, the protocol, the API, flags and metrics
	@$(TOOL) etcd kube-apiserver kube-controller-manager helm apidiff >/dev/null
	$(GO) test -tags=release -vet=off -count=1 -parallel=4 -timeout=30m ./test/release $(TEST_FLAGS)

differential: ## Compare the node's verdicts with the apiserver's for long (REQUESTS=20000, SEED=n)
	$(GO) test -count=1 -timeout=0 -v ./test/differential -requests=$(REQUESTS) $(if $(SEED),-seed=$(SEED))

sim: ## Run the simulator for long (SIM_FAULTS=100000, SEED=n for the first seed)
	$(GO) test -count=1 -timeout=0 -v ./test/sim -faults=$(SIM_FAULTS) -faults-per-seed=200 $(if $(SEED),-seed=$(SEED))

soak: ## Run the fault suite for long (SOAK_FAULTS=500, SEED=n)
	$(GO) test -count=1 -timeout=0 -v -run=TestPromisesHoldUnderFaults ./test/robustness -faults=$(SOAK_FAULTS) $(if $(SEED),-seed=$(SEED))

fuzz: ## Fuzz each decoder for a minute
	$(GO) test -run='^$$' -fuzz=FuzzDecode -fuzztime=1m ./pkg/protocol
	$(GO) test -run='^$$' -fuzz=FuzzApply -fuzztime=1m ./pkg/protocol
	$(GO) test -run='^$$' -fuzz=FuzzAssembler -fuzztime=1m ./internal/link
	$(GO) test -run='^$$' -fuzz=FuzzAsked -fuzztime=1m ./internal/channel

bench: ## Measure the programs beside the apiserver, in about forty minutes (BENCH_FLAGS=-only=REGEXP)
	$(GO) test -run='^$$' -bench=Relay -benchtime=1x -timeout=0 -v ./test/bench $(BENCH_FLAGS)

bench-node: ## Measure a real node's IP bytes and disk writes beside a twin, in 75 minutes (needs root; IDLE_TIME=62m)
	$(GO) test -tags=node -vet=off -count=1 -timeout=0 -v -run=TestCost ./test/node -idle=$(IDLE_TIME)

# golangci-lint caches findings with their paths, so checkouts cannot share its cache.
lint: export GOLANGCI_LINT_CACHE = $(CURDIR)/bin/lint-cache
lint: ## Run go vet and golangci-lint
	$(GO) vet -tags=clients,clusters,core,kubeedge,node,packaging,release ./...
	"$$($(TOOL) golangci-lint)" run
	cd test/operator && $(GO) vet . && "$$(cd ../.. && $(TOOL) golangci-lint)" run
	cd $(CLOUDCORE) && $(GO) vet -tags=$(CLOUDCORE_TAGS) ./... && "$$(cd ../.. && $(TOOL) golangci-lint)" run --build-tags=$(CLOUDCORE_TAGS)

clean: ## Remove what was built
	rm -rf bin dist
