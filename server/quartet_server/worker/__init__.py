"""A worker pod's HTTP process, which stands in front of the rank processes that hold the models.

A request passes through `routes`, `handlers` and `admission`, and then runs as a job in `ranks`. `residency` keeps its
model in memory.
"""
