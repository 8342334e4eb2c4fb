"""Which models are in the pod's memory, and how room is made for the others."""
