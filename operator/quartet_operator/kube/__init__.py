"""A ModelDeployment as Kubernetes objects. Rendering them needs neither kopf nor a cluster."""
