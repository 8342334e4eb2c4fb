"""Batching, paged KV and sampling, for any model and device."""
