"""Releasing, evicting and reloading models by the memory that the pods report."""
