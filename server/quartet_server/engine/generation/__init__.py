"""Continuous batching: scheduling, batching and sampling for models that generate."""
