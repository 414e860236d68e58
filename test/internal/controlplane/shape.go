package controlplane

import "net"

// Shape is one of the ways in which real clusters are put together.
type Shape string

// The shapes.
const (
	// Plain is one apiserver on one etcd.
	Plain Shape = ""
	// Balanced is two apiservers on one etcd, behind a balancer. The caches of one trail by up to MostLag.
	Balanced Shape = "balanced"
	// EventsAhead and EventsBehind have Events in an etcd of their own, whose versions are VersionGap from the main one's.
	EventsAhead  Shape = "events-ahead"
	EventsBehind Shape = "events-behind"
	// Kine has kine on SQLite in place of etcd, as k3s does.
	Kine Shape = "kine"
)

// ShapeVariable names the variable that gives Start's control planes another shape than Plain.
const ShapeVariable = "METARELAY_CLUSTER"

// VersionGap is more than any run writes, so that the two etcds never use the same version.
const VersionGap = 1_000_000_000

// Options say what differs from the usual control plane.
type Options struct {
	Shape Shape
	// Address is for real kubelets, and only for a network namespace that the test has made. The
	// apiserver then listens on every address, advertises this one, and is set up as kubeadm's is.
	Address net.IP
	// APIServerFlags come after the usual ones, and so win.
	APIServerFlags []string
}
