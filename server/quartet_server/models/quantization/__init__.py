"""Quantised checkpoints. `settings` judges one by its config, `layers` finds its quantised weights by their tensors'
names, and `formats` reads each into a `QuantizedWeight`, which every backend multiplies without widening it in memory.
"""
