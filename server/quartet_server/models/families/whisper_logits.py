"""Limits what Whisper may generate next, by its header, the suppressed tokens, and the order of timestamps."""

from typing import Any

import torch
from torch import Tensor

from quartet_server.models.errors import LoadError
from quartet_server.wire.messages import TranscriptionOptions


def language_tokens(generation_config: Any) -> dict[str, int]:
    """Returns the token of each language code. An English-only model has none."""
    if not getattr(generation_config, "is_multilingual", True):
        return {}
    if not hasattr(generation_config, "lang_to_id"):
        raise LoadError("generation_config.json lists no languages. Take it from the Whisper that this was tuned from.")
    return {token.strip("<|>"): token_id for token, token_id in generation_config.lang_to_id.items()}


class WhisperLogitsProcessor:
    """Does the work of transformers' logits processors for Whisper. It keeps no state for a sequence.

    After the start token comes a header: the language, the task, and `<|notimestamps|>` unless timestamps are wanted.
    The header is generated like any other tokens, so detecting the language takes no pass of its own.
    """

    def __init__(self, generation_config: Any, device: torch.device) -> None:
        self._config = generation_config
        self._language_tokens = list(language_tokens(generation_config).values())
        self._suppressed = _token_ids(generation_config.suppress_tokens, device)
        self._suppressed_at_start = _token_ids(generation_config.begin_suppress_tokens, device)

    def constrain(self, tokens: list[int], logits: Tensor, options: TranscriptionOptions) -> None:
        """Sets to -inf, in `logits` of shape [vocabulary], each token that may not follow `tokens`."""
        start_token = self._config.decoder_start_token_id
        header = self._header_choices(options)
        generated = tokens
        if start_token in tokens:  # what comes before the last one is the caller's prompt
            generated = tokens[len(tokens) - tokens[::-1].index(start_token) :]
        if len(generated) < len(header):  # the header is chosen greedily, whatever the temperature
            allowed = header[len(generated)]
            best = allowed[int(logits[allowed].argmax())]
            logits.fill_(-torch.inf)
            logits[best] = 0
            return
        logits[self._suppressed] = -torch.inf
        if len(generated) == len(header):
            logits[self._suppressed_at_start] = -torch.inf
        if options.timestamps:
            self._order_timestamps(generated[len(header) :], logits)

    def header_length(self, options: TranscriptionOptions) -> int:
        return len(self._header_choices(options))

    def _header_choices(self, options: TranscriptionOptions) -> list[list[int]]:
        """Returns the tokens that are allowed at each position of the header."""
        no_timestamps = [] if options.timestamps else [[self._config.no_timestamps_token_id]]
        if not self._language_tokens:
            return no_timestamps
        languages = self._language_tokens if options.language is None else [options.language]
        task = self._config.task_to_id["translate" if options.translate else "transcribe"]
        return [languages, [task], *no_timestamps]

    def _order_timestamps(self, transcript: list[int], logits: Tensor) -> None:
        """Keeps the transcript a series of segments, each of which is a timestamp, text, and a later timestamp."""
        # The vocabulary is text, then the end token and the other special ones, then <|notimestamps|>, then timestamps.
        first_timestamp = self._config.no_timestamps_token_id + 1
        text_logits = logits[:first_timestamp]
        time_logits = logits[first_timestamp:]
        text_logits[-1] = -torch.inf  # <|notimestamps|>
        if not transcript:  # the first segment opens, and not too late
            text_logits[:] = -torch.inf
            latest_start = getattr(self._config, "max_initial_timestamp_index", None)
            if latest_start is not None:
                time_logits[latest_start + 1 :] = -torch.inf
            return
        last_time = next(token for token in reversed(transcript) if token >= first_timestamp) - first_timestamp
        if transcript[-1] < first_timestamp:  # inside a segment, which can only close after it opened
            time_logits[: last_time + 1] = -torch.inf
        elif len(transcript) > 1 and transcript[-2] < first_timestamp:
            # A segment has closed, so another opens or the window ends.
            text_logits[: self._config.eos_token_id] = -torch.inf
            time_logits[:last_time] = -torch.inf
        else:  # a segment has just opened, and needs text
            time_logits[:] = -torch.inf
        # The chance of a boundary is spread over many neighbouring times, so their sum competes with the best text.
        if time_logits.logsumexp(0) > text_logits.max():
            text_logits[:] = -torch.inf


def _token_ids(tokens: list[int] | None, device: torch.device) -> Tensor:
    return torch.tensor(list(tokens or ()), dtype=torch.int64, device=device)
