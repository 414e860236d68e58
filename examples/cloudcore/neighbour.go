package main

import (
	"log"

	"github.com/kubeedge/beehive/pkg/core"
	beehive "github.com/kubeedge/beehive/pkg/core/context"
	"github.com/kubeedge/beehive/pkg/core/model"
)

// neighbour stands for one of CloudCore's own modules. It says hello to itself, and prints what reaches its inbox.
type neighbour string

func (n neighbour) Name() string                             { return string(n) }
func (n neighbour) Group() string                            { return string(n) }
func (n neighbour) Enable() bool                             { return true }
func (n neighbour) RestartPolicy() *core.ModuleRestartPolicy { return nil }

func (n neighbour) Start() {
	beehive.Send(n.Name(), model.Message{Content: "hello"})
	for message, err := beehive.Receive(n.Name()); err == nil; message, err = beehive.Receive(n.Name()) {
		log.Printf("module %s got %v", n, message.Content)
	}
}
