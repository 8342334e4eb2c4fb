"""Text decoders in GGUF, which is llama.cpp's format. `checkpoint` shows one as if it were a transformers checkpoint.

`config` makes its config and `tokenizer` its tokenizer from the file's metadata, `names` gives its tensors
transformers' names, and `blocks` reads each quantised one into a `QuantizedWeight`.
"""
