"""The paged KV cache: its shape, its pages, and its way between pods."""
