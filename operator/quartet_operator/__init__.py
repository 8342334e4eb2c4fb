"""The control plane: the ModelDeployment resource, its operator and the `quartet` command."""
