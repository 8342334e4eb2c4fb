"""The generic path: transformers' own decoder, on Quartet's matrices and paged cache.

Nothing here goes by a list of families. A model is found out by running it:

1. `skeleton` builds it from its config, with no memory behind its tensors.
2. `assembly` puts this rank's matrices, `experts` and `latent` attention in it, cut as `tp_plan` says.
3. `probe` does that with stand-ins for the weights, and runs a few tokens. The `Trace` says what each layer keeps and
   what the model holds, or else why it cannot be served. No weight is needed so far.
4. `decoder` assembles it again from the checkpoint, whose tensors `stored` finds. Each step is one call of the model
   on all sequences' rows, in which `paged` answers its attention, `recurrent` runs its mixers, and
   `sparse` its indexers.
5. On a CPU, `fusion` puts native blocks in the place of the modules that are seen to compute the same.

`vision`, `processing` and `image_trial` do as much for a model's images, and `audio` and `audio_processing` for its
sound.
"""
