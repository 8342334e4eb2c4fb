"""One small adapter for each family of models."""
