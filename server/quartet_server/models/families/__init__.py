"""One adapter for each family of models. `models/registry.py` says how to add one.

`audio_towers`, `pocket_codec` and `whisper_logits` are not adapters, but code that adapters use.
"""
