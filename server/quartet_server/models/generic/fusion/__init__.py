"""Puts the CPU's native blocks in the place of a model's modules, wherever they are seen to compute the same.

No module is known by its class. `recording` runs the model once on a few rows, with every matrix answering with random
numbers, and notes what each module was given and what it gave. What is left of a module is then just its own code:
which matrix gets what, the norms, the rotation, the activation. Each recogniser builds the native cores that might
match a call, runs them on the recorded numbers, and takes the one that gives the recorded result, if any does:

- `norms`, `feed_forward`, `attention`, `mixers` and `experts` each know one kind of module.
- `layers` knows a layer that only norms its rows, runs such blocks, and adds their results.
- `install` goes through the calls, and replaces the forward of each module that was recognised.

The rows differ in size by five orders of magnitude, and lie at the end of the context. So a clamp, another epsilon or a
scale that grows with the position shows as a difference. Such a module keeps transformers' code, and its parts are
still replaced one by one.

On a GPU the modules run in a CUDA graph, and `on_gpu` replaces only the norms and the rotations.
"""
