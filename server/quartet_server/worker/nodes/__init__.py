"""A group of pods that share their replicas' ranks. The first pod leads, and is the worker that gateways call.

`followers` is the leader's view of the other pods, and `follower` is all that one of those does.
"""
