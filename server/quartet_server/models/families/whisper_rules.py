"""Which tokens Whisper may write next: its header, the checkpoint's bans, and the order of timestamps."""

from typing import Any

import torch
from torch import Tensor

from quartet_server.models.checkpoint import LoadError
from quartet_server.wire.messages import TranscriptionOptions


def languages(generation: Any) -> dict[str, int]:
    if not getattr(generation, "is_multilingual", True):
        return {}
    if not hasattr(generation, "lang_to_id"):
        raise LoadError("generation_config.json lists no languages. Take it from the Whisper that this was tuned from.")
    return {token.strip("<|>"): token_id for token, token_id in generation.lang_to_id.items()}


class Rules:
    def __init__(self, generation: Any, device: torch.device) -> None:
        self._generation = generation
        self._languages = list(languages(generation).values())
        self._never, self._not_first = (
            torch.tensor(list(tokens or ()), dtype=torch.int64, device=device)
            for tokens in (generation.suppress_tokens, generation.begin_suppress_tokens)
        )

    def constrain(self, tokens: list[int], logits: Tensor, listening: TranscriptionOptions) -> None:
        start, header = self._generation.decoder_start_token_id, self._header(listening)
        written = tokens[len(tokens) - tokens[::-1].index(start) :] if start in tokens else tokens
        if len(written) < len(header):
            allowed = header[len(written)]
            best = allowed[int(logits[allowed].argmax())]
            logits.fill_(-torch.inf)[best] = 0
            return
        logits[self._never] = -torch.inf
        if len(written) == len(header):
            logits[self._not_first] = -torch.inf
        if listening.timestamps:
            self._order_timestamps(written[len(header) :], logits)

    def _header(self, listening: TranscriptionOptions) -> list[list[int]]:
        """The choices for each of its places."""
        header = [] if listening.timestamps else [[self._generation.no_timestamps_token_id]]
        if not self._languages:
            return header
        task = self._generation.task_to_id["translate" if listening.translate else "transcribe"]
        return [self._languages if listening.language is None else [listening.language], [task], *header]

    def _order_timestamps(self, written: list[int], logits: Tensor) -> None:
        """A segment is a time, text and a later time."""
        zero = self._generation.no_timestamps_token_id + 1
        words, times = logits[:zero], logits[zero:]
        words[-1] = -torch.inf
        if not written:
            words[:] = -torch.inf
            if (latest := getattr(self._generation, "max_initial_timestamp_index", None)) is not None:
                times[latest + 1 :] = -torch.inf
            return
        last = next(token for token in reversed(written) if token >= zero) - zero
        if written[-1] < zero:
            times[: last + 1] = -torch.inf
        elif len(written) > 1 and written[-2] < zero:  # a segment has closed, so another opens or the window ends
            words[: self._generation.eos_token_id] = times[:last] = -torch.inf
        else:
            times[:] = -torch.inf
        if times.logsumexp(0) > words.max():  # the chance of a boundary is spread over many neighbouring times
            words[:] = -torch.inf
