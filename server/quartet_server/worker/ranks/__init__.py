"""Starting, watching and calling the pod's rank processes."""
