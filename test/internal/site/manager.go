package site

// ControllerManager runs some of the cluster's own controllers until the test ends.
func (s *Site) ControllerManager(controllers string, flags ...string) {
	s.T.Helper()
	manager, err := s.Plane.ControllerManager(s.T.Context(), s.Dir, s.Cluster, controllers)
	s.Must(err)
	manager.Args = append(manager.Args, flags...)
	s.T.Cleanup(manager.Kill)
	s.Must(manager.Launch())
}

// Scheduler runs the cluster's scheduler until the test ends.
func (s *Site) Scheduler() {
	s.T.Helper()
	scheduler, err := s.Plane.Scheduler(s.T.Context())
	s.Must(err)
	s.T.Cleanup(scheduler.Kill)
	s.Must(scheduler.Launch())
}
