"""A ModelDeployment as processes on this machine, for `quartet serve`."""
