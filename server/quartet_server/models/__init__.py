"""Turns a checkpoint into the encoders, decoders, scorers and vocoders that the engine runs.

`registry` opens a `checkpoint` and picks its adapter in `families/`, which describes the model as a `family.Family`.
The adapters are put together from the other modules:

- `llama` and `generic` are the two text decoders: our own fused one, and transformers' on paged attention.
- `sentence` runs the modules of embedding models, rerankers and classifiers.
- `weights` loads transformers' modules onto a backend, and `sharding` splits them for tensor parallelism.
- `configs` reads a decoder's dimensions, and `long_rope` rotates each sequence by its own length.
- `cards` gives the gateway a model's tokenizer and chat template.
- `blocks` and `resizing` put faster kernels into transformers' encoders and image processors.
"""
