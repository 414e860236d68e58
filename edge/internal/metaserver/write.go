package metaserver

// write answers a request with any method but GET.
func (c *call) write() error { return c.forward(nil) }
