"""Tiny tokenizers of the two kinds that models use, so that awkward token boundaries are common."""

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

CONTROLS = ["<|start|>", "<|end|>", "<image>", "<|previous|>", "<|en|>"]
_CORPUS = ["the cat sat on the mat", "ab abc aab 日本語 日本 é🙂 🙂🙂\n\n", "naïve café, said the 猫"]


def byte_level():
    """Returns one like GPT-2's, Llama 3's, Qwen's and Whisper's, whose tokens may straddle two characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(_CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    tokenizer.add_special_tokens(CONTROLS)
    return tokenizer


def sentence_piece():
    """Returns one like Llama 2's, Mistral's and Gemma's: spaces belong to words, and rare characters are bytes."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abct日<>", "▁a", "ab", "▁▁", "▁ab"]
    merges = [("▁", "a"), ("a", "b"), ("▁", "▁"), ("▁a", "b")]
    tokenizer = Tokenizer(
        models.BPE({token: number for number, token in enumerate(tokens)}, merges, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens([AddedToken(control, normalized=True, special=True) for control in CONTROLS])
    return tokenizer
