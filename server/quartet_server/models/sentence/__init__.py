"""Runs what sentence-transformers saves, without that library. A plain checkpoint is given its usual modules.

- `pipeline` reads which modules a text goes through, and `folders` opens those that hold a checkpoint.
- `transformer` and `static` are the two kinds of first module. `backbone` builds and judges transformers' model.
- `heads` are the modules that follow, such as pooling and dense layers.
- `forms` tells the gateway how a text becomes the model's tokens.
"""
