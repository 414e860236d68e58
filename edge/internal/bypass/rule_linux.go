package bypass

import (
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"
)

const (
	// priority is before that of kube-proxy's rules, in nftables and in iptables.
	priority = -120
	// Where the destination is in each header.
	inIPv4, inIPv6, inTCP = 16, 24, 2
)

// open translates an address to itself. Only a connection's first translation counts, and it outlasts the rule.
func open(to netip.AddrPort) (shut func(), err error) {
	address, port := to.Addr().Unmap().AsSlice(), binaryutil.BigEndian.PutUint16(to.Port())
	table, offset := &nftables.Table{Name: "metarelay-link-" + to.String(), Family: nftables.TableFamilyIPv4}, uint32(inIPv4)
	if !to.Addr().Unmap().Is4() {
		table.Family, offset = nftables.TableFamilyIPv6, inIPv6
	}
	conn := &nftables.Conn{}
	// A process that was killed may have left the table.
	conn.FlushTable(conn.AddTable(table))
	chain := conn.AddChain(&nftables.Chain{
		Name: "output", Table: table, Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityRef(priority),
	})
	conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: []byte{unix.IPPROTO_TCP}},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: inTCP, Len: 2},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: port},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: uint32(len(address))}, //nolint:gosec // 4 or 16
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: address},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(table.Family), RegAddrMin: 1},
	}})
	return func() {
		conn.DelTable(table)
		if err := conn.Flush(); err != nil {
			klog.ErrorS(err, "Cannot remove an nftables table of the edge's", "table", table.Name)
		}
	}, conn.Flush()
}
