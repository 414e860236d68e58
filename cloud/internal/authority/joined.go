package authority

// HasJoined says whether a node has ever joined under a name, even if it was revoked since. It reads only memory.
func (a *Authority) HasJoined(name string) bool {
	record := a.cache.Get(ObjectName(name))
	return record != nil && record.Type == nodeType
}

// OnJoin has notify called, until stop is, whenever HasJoined may have changed. It takes one caller at a time, whose notify must not block.
func (a *Authority) OnJoin(notify func()) (stop func()) {
	a.onJoin.Store(&notify)
	return func() { a.onJoin.Store(nil) }
}

func (a *Authority) notifyOfJoin() {
	if notify := a.onJoin.Load(); notify != nil {
		(*notify)()
	}
}
