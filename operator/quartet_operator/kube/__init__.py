"""A ModelDeployment as Kubernetes objects. Only `api`, `reconciler` and `__main__` need the `operator` extra."""
