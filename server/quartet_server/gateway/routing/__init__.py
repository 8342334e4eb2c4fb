"""Finding the worker pods, choosing among them, and going on when one is lost."""
