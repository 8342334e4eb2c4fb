"""KV pools and batches for the tests of kernels."""

import math
import random

from quartet_server.kernels.batch import Batch, Span


def scattered_pool(backend, shape, dtype, lengths):
    """Returns a pool, and for each sequence a table of pages that are in no order."""
    page_counts = [math.ceil(length / backend.page_size) for length in lengths]
    pages = sum(page_counts)
    shuffled = random.Random(0).sample(range(pages), pages)
    tables = [[shuffled.pop() for _ in range(count)] for count in page_counts]
    return backend.pool(shape, pages, dtype), tables


def make_batch(backend, tables, rows, lengths):
    return Batch([Span(*span) for span in zip(tables, rows, lengths, strict=True)], backend.page_size)
