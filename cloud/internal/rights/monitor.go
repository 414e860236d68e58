package rights

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
)

const (
	// lookEvery is how often the essential needs are asked about.
	lookEvery = 10 * time.Second
	// reviewsPerLook is what the other needs may cost meanwhile, on average. They take turns.
	reviewsPerLook = 20
)

var (
	errNotAsked = errors.New("the apiserver has not been asked yet")
	errUnknown  = errors.New("the apiserver does not take the cloud's credential: its service account was deleted, or its kubeconfig has expired")
)

// Unmet returns the needs that the cloud lacks rights for, each with only those rights.
func Unmet(ctx context.Context, c *cluster.Cluster, needs []Need) (unmet []Need, err error) {
	for _, need := range needs {
		if need.Rights, err = Missing(ctx, c, need.Rights); err != nil {
			return nil, err
		}
		if len(need.Rights) > 0 {
			unmet = append(unmet, need)
		}
	}
	return unmet, nil
}

// Monitor keeps asking which rights the cloud lacks. While the apiserver cannot say, its last answer stands.
type Monitor struct {
	// Fixed.
	needs []Need
	ask   func(context.Context, []Right) (missing []Right, err error)

	// Owned by Run. turn is the next need that is not essential, and credit the reviews that such needs have left.
	turn, credit int

	mu sync.Mutex
	// missing is in the order of needs, and nil until the essential ones have been asked about.
	missing [][]Right
	// unknown says that the apiserver does not take the cloud's credential at all.
	unknown bool
}

// NewMonitor takes needs with the essential ones first.
func NewMonitor(c *cluster.Cluster, needs []Need) *Monitor {
	return &Monitor{needs: needs, ask: func(ctx context.Context, wanted []Right) ([]Right, error) { return Missing(ctx, c, wanted) }}
}

// Run asks until ctx ends. Its first look is at every need.
func (m *Monitor) Run(ctx context.Context) error {
	firstOther := slices.IndexFunc(m.needs, func(n Need) bool { return !n.Essential })
	m.turn = firstOther
	for _, need := range m.needs[firstOther:] {
		m.credit += len(need.Rights)
	}
	for {
		if err := m.look(ctx, firstOther); err != nil && ctx.Err() == nil {
			klog.V(1).InfoS("Cannot tell which permissions the cloud has", "cause", err.Error())
		}
		select {
		case <-time.After(lookEvery):
			m.credit = max(m.credit, min(m.credit+reviewsPerLook, reviewsPerLook))
		case <-ctx.Done():
			return nil
		}
	}
}

func (m *Monitor) look(ctx context.Context, firstOther int) error {
	if err := m.lookAtEssential(ctx, firstOther); err != nil {
		return err
	}
	for m.credit > 0 {
		need := m.needs[m.turn]
		missing, err := m.ask(ctx, need.Rights)
		if err != nil {
			return err
		}
		m.record(m.turn, missing)
		m.credit -= len(need.Rights)
		m.turn = max((m.turn+1)%len(m.needs), firstOther)
	}
	return nil
}

// lookAtEssential records its answers together, so that the cloud is not ready between two of them. It records even none.
func (m *Monitor) lookAtEssential(ctx context.Context, count int) error {
	var answers [][]Right
	defer func() { m.record(0, answers...) }()
	for _, need := range m.needs[:count] {
		missing, err := m.ask(ctx, need.Rights)
		if err == nil || apierrors.IsUnauthorized(err) {
			m.setUnknown(err != nil)
		}
		if err != nil {
			return err
		}
		answers = append(answers, missing)
	}
	return nil
}

func (m *Monitor) setUnknown(unknown bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if unknown && !m.unknown {
		klog.ErrorS(errUnknown, "The cloud has no permissions at all")
	}
	m.unknown = unknown
}

// record notes the answers for the needs from first on, and logs what has changed.
func (m *Monitor) record(first int, answers ...[]Right) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.missing == nil {
		m.missing = make([][]Right, len(m.needs))
	}
	for i, missing := range answers {
		before := m.missing[first+i]
		m.missing[first+i] = missing
		switch {
		case slices.Equal(before, missing):
		case len(missing) == 0:
			klog.InfoS("The cloud has permissions that it lacked", "granted", Describe(before))
		default:
			klog.ErrorS(nil, "The cloud lacks permissions", "lacking", Describe(missing), "effect", m.needs[first+i].Without)
		}
	}
}

// Essential names the essential rights that are missing.
func (m *Monitor) Essential() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.unknown:
		return errUnknown
	case m.missing == nil:
		return errNotAsked
	}
	return m.describe(true)
}

// Others names the other rights that are missing.
func (m *Monitor) Others() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.describe(false)
}

func (m *Monitor) describe(essential bool) error {
	var unmet []Need
	for i, missing := range m.missing {
		if need := m.needs[i]; need.Essential == essential && len(missing) > 0 {
			need.Rights = missing
			unmet = append(unmet, need)
		}
	}
	return AsError(unmet)
}

// AsError has a line for each unmet need, and is nil for none.
func AsError(unmet []Need) error {
	errs := make([]error, len(unmet))
	for i, need := range unmet {
		errs[i] = errors.New(need.String())
	}
	return errors.Join(errs...)
}
