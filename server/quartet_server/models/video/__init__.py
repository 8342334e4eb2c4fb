"""Video, for any vision model whose transformers processor takes it.

The model's own processor samples the frames and writes the prompt's text, timestamps and all.

1. `processors` builds that processor, with a few lines of torch in place of torchvision.
2. `layout` runs it on a video that has a shape but no pixels. That gives frame sizes, text and positions.
3. `encoder` decodes one pod's share of the frames, and gives them to the model's tower a *unit* at a time: a frame, or
   the pair that Qwen's towers take as one. Each unit is an embedding of its own.
"""
