"""Batching, paged KV and sampling, for any model and device. `runner.py` is the place to start reading."""
