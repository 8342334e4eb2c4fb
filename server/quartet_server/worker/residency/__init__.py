"""Which models are in the pod's memory, and how room is made for the others.

The work goes round in a loop. The `inventory` of model entries is copied into a `snapshot`, the `planner` turns that
into `actions`, and the `controller` carries them out and measures again. The planner and all that it calls
(`accounting`, `reports`, `kv_sizing`, `turns`) are pure functions.
"""
