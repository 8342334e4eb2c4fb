"""The KV connector: a prompt's KV goes from prefill's ranks straight to decode's, on threads of its own.

The bytes stay in prefill's pages until decode has taken them, so a slow reader holds pages and makes nothing else grow.
Each decode rank fetches its own heads from the prefill ranks that hold them, one block at a time, through a buffer on
each side. No other process ever writes to a page, or reads one.
"""
