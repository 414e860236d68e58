package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/cloud"
)

func newGreeter() cloud.Controller {
	return cloud.Controller{Name: "greeter", Handle: greet, Lead: countNamespaces, Run: greetStranger}
}

// greet answers each message, to the module "display" of the node that sent it.
func greet(ctx context.Context, shared *cloud.Shared, m cloud.Message) {
	if err := shared.Send(ctx, m.Node, "display", fmt.Appendf(nil, "%s said %s", m.Node, m.Content)); err != nil {
		log.Print("no answer: ", err)
	}
}

// countNamespaces runs on one replica, with the relay's own client.
func countNamespaces(ctx context.Context, shared *cloud.Shared) error {
	list, err := shared.Client.CoreV1().Namespaces().List(ctx, metav1.ListOptions{})
	if err == nil {
		log.Printf("leading in a cluster of %d namespaces", len(list.Items))
	}
	return err
}

// greetStranger shows that nothing is kept for a node that is away.
func greetStranger(ctx context.Context, shared *cloud.Shared) error {
	if err := shared.Send(ctx, "stranger", "display", []byte("hello")); errors.Is(err, cloud.ErrNotConnected) {
		log.Print("not sent: ", err)
	}
	return nil
}
