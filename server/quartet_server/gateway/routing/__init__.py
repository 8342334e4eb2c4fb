"""Finding the worker pods, choosing among them, and failing over when one is lost."""
