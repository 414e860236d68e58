package authz

import (
	"fmt"
	"testing"

	"github.com/metarelay/metarelay/edge/internal/nodetest"
)

func TestEssentialIdentityKeepsItsRightsThoughItHasTheMost(t *testing.T) {
	table := newRights(nodetest.Store(t), func(*right) {}, func() []string { return []string{"node"} })
	give := func(ch *change, identity string, i int) {
		scope := nodetest.Scope(fmt.Sprint("shop/", i))
		ch.put(&right{Identity: identity, Scope: scope.Scope(), Verbs: []string{"get"}, selector: scope})
	}
	table.edit(func(ch *change) {
		for i := range protectedRights {
			give(ch, "node", i)
		}
		for i := range maxRights {
			give(ch, fmt.Sprint("pod", i%10), i)
		}
	})
	if table.count("node") != protectedRights || table.total != maxRights {
		t.Errorf("the node has %d of %d rights", table.count("node"), table.total)
	}
}
