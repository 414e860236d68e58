package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/metarelay/metarelay/cloud"
	"github.com/metarelay/metarelay/cloud/internal/nodestatus"
	"github.com/metarelay/metarelay/internal/command"
)

// listedNode is one node of `node list`. Its JSON is a public format.
type listedNode struct {
	Name string `json:"name"`
	// State is online, offline, revoked or, with no record, unknown, and Since when the link came or went.
	State              string    `json:"state"`
	Since              time.Time `json:"since,omitzero"`
	Replica            string    `json:"replica,omitempty"`
	Version            string    `json:"version,omitempty"`
	Views              int       `json:"views"`
	CertificateExpires time.Time `json:"certificateExpires,omitzero"`
	// Problem is what the operator has to mend, if anything.
	Problem string `json:"problem,omitempty"`
}

func newNodeListCommand(config *cloud.Config) *cobra.Command {
	return command.Report(&cobra.Command{Use: "list", Short: "List the nodes, with what each last reported"},
		func(ctx context.Context) ([]listedNode, error) { return listNodes(ctx, config) }, printNodes)
}

func listNodes(ctx context.Context, config *cloud.Config) ([]listedNode, error) {
	ca, kube, err := openAuthority(ctx, config)
	if err != nil {
		return nil, err
	}
	joined, err := ca.Nodes(ctx)
	if err != nil {
		return nil, err
	}
	records, err := nodestatus.List(ctx, kube.Leases.Leases(config.SystemNamespace))
	nodes := make([]listedNode, len(joined))
	for i, node := range joined {
		s, recorded := records[node.Name]
		nodes[i] = listedNode{node.Name, "offline", s.Since, s.Replica, s.Version, s.Views, s.CertificateExpires, ""}
		if s.Rival.Current() && !node.Revoked {
			nodes[i].Problem = fmt.Sprintf("another machine uses this name, from %s", s.Rival.Address)
		}
		switch {
		case node.Revoked:
			nodes[i].State = "revoked"
		case s.Replica != "":
			nodes[i].State = "online"
		case !recorded:
			nodes[i].State = "unknown"
		}
	}
	return nodes, err
}

func printNodes(to io.Writer, nodes []listedNode) error {
	rows := [][]string{{"NAME", "STATE", "SINCE", "REPLICA", "VERSION", "VIEWS", "CERTIFICATE EXPIRES"}}
	problems := slices.ContainsFunc(nodes, func(n listedNode) bool { return n.Problem != "" })
	if problems {
		rows[0] = append(rows[0], "PROBLEM")
	}
	for _, n := range nodes {
		expires := "-"
		if !n.CertificateExpires.IsZero() {
			expires = n.CertificateExpires.Format(time.RFC3339)
		}
		row := []string{n.Name, n.State, command.Age(n.Since), cmp.Or(n.Replica, "-"), cmp.Or(n.Version, "-"), strconv.Itoa(n.Views), expires}
		if problems {
			row = append(row, cmp.Or(n.Problem, "-"))
		}
		rows = append(rows, row)
	}
	return command.PrintTable(to, rows)
}
