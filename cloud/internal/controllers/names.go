package controllers

import "github.com/metarelay/metarelay/pkg/protocol"

// The relay's own controllers.
const (
	Views               = "views"
	Forwarding          = "forwarding"
	ServingCertificates = "serving-certificates"
	NodeStatus          = protocol.StatusModule
	TokenCleaner        = "token-cleaner"
	Autonomy            = "autonomy"
	NodeLabels          = "node-labels"
	EdgeUpgrades        = "edge-upgrades"
)

// Own returns their names.
func Own() []string {
	return []string{Views, Forwarding, ServingCertificates, NodeStatus, TokenCleaner, Autonomy, NodeLabels, EdgeUpgrades}
}
