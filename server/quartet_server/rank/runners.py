"""The runners of the models that a replica has loaded: which kind each part gets, and which one a command is for.

This is the only module of the rank that names the kinds of runner. A new kind needs an entry in `_RUNNER_FACTORIES`,
and its command one in `addressed_part`.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import WorkerSettings
from quartet_server.engine.decoder import Decoder
from quartet_server.engine.encoder import Encoder
from quartet_server.engine.encoder_runner import EncoderRunner
from quartet_server.engine.generation.generator import Generator, ModelHistory
from quartet_server.engine.generation.grammar import GrammarCompiler
from quartet_server.engine.generation.sampler import Sampler, TokenSampler
from quartet_server.engine.generation.scheduler import SchedulerConfig
from quartet_server.engine.generation.talker import FrameSampler, Talker
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.engine.oom import is_out_of_memory
from quartet_server.engine.pooling_runner import PoolingRunner, Scorer
from quartet_server.engine.runner import Runner, StartCommand
from quartet_server.engine.vocoder_runner import Codec, Synthesizer, VocoderRunner
from quartet_server.kernels.graphs import Graphs
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.failures import explain
from quartet_server.models.family import DECODER, SCORER, VOCODER
from quartet_server.rank.loader import LoadedModel, Loader
from quartet_server.wire import rank_messages
from quartet_server.wire.engine_events import Emit, RunnerStats
from quartet_server.wire.messages import Failure
from quartet_server.wire.modalities import MODALITIES
from quartet_server.wire.rank_messages import AllocatePool, Done, WarmedUp

log = logging.getLogger(__name__)

PartKey = tuple[str, str]
"""A model's name, and the name of one of its parts."""


@dataclass(frozen=True)
class RunnerCallbacks:
    """The ways in which a runner reaches the rank's loop."""

    emit: Emit
    """Adds an event to the next update. Only the inference thread may call it."""
    emit_from_any_thread: Emit
    """Sends an event at once."""
    wake: Callable[[], None]
    """Makes the loop take a turn, when another thread has made work ready."""


def _encoder_runner(encoder: Encoder, max_batch: int, callbacks: RunnerCallbacks) -> EncoderRunner:
    return EncoderRunner(encoder, max_batch, callbacks.wake, callbacks.emit_from_any_thread)


def _pooling_runner(scorer: Scorer, max_batch: int, callbacks: RunnerCallbacks) -> PoolingRunner:
    return PoolingRunner(scorer, max_batch, callbacks.emit)


def _vocoder_runner(vocoder: Codec | Synthesizer, _max_batch: int, callbacks: RunnerCallbacks) -> VocoderRunner:
    return VocoderRunner(vocoder, callbacks.emit)


_RUNNER_FACTORIES: dict[str, Callable[[Any, int, RunnerCallbacks], Runner[Any]]] = {
    Role.VISUAL: _encoder_runner,
    Role.AUDIO: _encoder_runner,
    SCORER: _pooling_runner,
    VOCODER: _vocoder_runner,
}
"""What makes each part's runner when its weights are loaded. A decoder gets its runner later, with its KV pool."""


def addressed_part(command: StartCommand) -> PartKey:
    """Returns the part whose runner takes this command."""
    match command:
        case rank_messages.StartGeneration():
            return command.generation.model, DECODER
        case rank_messages.StartEncode():
            return command.request.model, MODALITIES[command.request.kind].stage
        case rank_messages.StartScore():
            return command.request.model, SCORER
        case rank_messages.StartVoicing():
            return command.model, VOCODER


def _with_graphs(stats: RunnerStats, part: str, graphs: Graphs) -> RunnerStats:
    notes = [f"Its {part} part runs without CUDA graphs, since {graphs.problem}"] if graphs.problem else []
    return replace(
        stats,
        graph_bytes=graphs.nbytes,
        graph_steps=graphs.replays,
        eager_steps=graphs.eager_runs,
        notes=stats.notes + notes,
    )


class Runners:
    """Keeps the runners in step with what the loader holds. Only `find_for_listener` is for another thread."""

    def __init__(self, loader: Loader, settings: WorkerSettings, callbacks: RunnerCallbacks) -> None:
        self._loader = loader
        self._settings = settings
        self._callbacks = callbacks
        self._by_model: dict[str, dict[str, Runner[Any]]] = {}
        self._for_listener: dict[PartKey, Runner[Any]] = {}
        """The runners that take commands on the listener. It must not hold any other, which may be being freed."""
        self._histories: dict[str, ModelHistory] = {}
        """Each model's history, by fingerprint and name. It outlasts a release and an eviction."""

    def part_keys(self) -> list[PartKey]:
        """Returns the parts that have a runner, in the order of their steps."""
        return [(model, part) for model, runners in self._by_model.items() for part in runners]

    def part_keys_with_short_steps(self) -> list[PartKey]:
        return [(model, part) for model, part in self.part_keys() if self._by_model[model][part].has_short_steps]

    def find(self, key: PartKey) -> Runner[Any] | None:
        model, part = key
        return self._by_model.get(model, {}).get(part)

    def find_for_listener(self, key: PartKey) -> Runner[Any] | None:
        return self._for_listener.get(key)

    def longest_busy_seconds(self) -> float:
        """Returns how long the oldest unfinished task of any runner's own threads has run."""
        seconds = (runner.busy_seconds() for runners in self._by_model.values() for runner in runners.values())
        return max(seconds, default=0.0)

    def stats(self) -> dict[str, dict[str, RunnerStats]]:
        """Returns the stats of every loaded part, by model and part, even of a decoder that has no KV pool now."""
        stats_by_model = {}
        for model, runners in self._by_model.items():
            loaded = self._loader.models[model]
            stats_by_part = {part: runner.stats for part, runner in runners.items()}
            if DECODER in loaded.parts and DECODER not in runners:
                stats_by_part[DECODER] = self._history(model).stats_without_pool()
            for part, stats in stats_by_part.items():
                graphs = loaded.plan.parts[part].backend.graphs
                if graphs:
                    stats_by_part[part] = _with_graphs(stats, part, graphs)
            stats_by_model[model] = stats_by_part
        return stats_by_model

    def add_loaded_models(self) -> None:
        """Makes, for each model that the loader has newly committed, the runners of the parts that need no KV pool."""
        for model in self._loader.models.keys() - self._by_model.keys():
            loaded = self._loader.models[model]
            self._by_model[model] = {}
            for part, module in loaded.parts.items():
                if part != DECODER:
                    max_batch = loaded.plan.parts[part].max_batch
                    self._add(model, part, _RUNNER_FACTORIES[part](module, max_batch, self._callbacks))

    def open(self, command: AllocatePool) -> Done | Failure:
        """Gives a loaded decoder a KV pool and a runner, in place of any that it had."""
        self._remove(command.model, DECODER)
        problem = self._loader.open(command.model, command.pool)
        if problem:
            return problem
        loaded = self._loader.models[command.model]
        if loaded.model_runner:
            loaded.model_runner.decoder.context = command.context
            self._add(command.model, DECODER, self._generator(command, loaded, loaded.model_runner))
        return Done()

    def release(self, model: str) -> Done:
        """Frees a model's KV pool and CUDA graphs, and keeps its weights."""
        self._remove(model, DECODER)
        self._loader.release(model)
        return Done()

    def warm_up(self, model: str) -> WarmedUp | Failure:
        generator = self.find((model, DECODER))
        try:
            return WarmedUp(isinstance(generator, Generator) and generator.warm_up())
        except Exception as error:
            log.exception("A model failed its warm-up.")
            return Failure(
                503, f"Its first pass failed: {explain(error)}", "out_of_memory" if is_out_of_memory(error) else None
            )

    def drop_host_copy(self, model: str) -> Done:
        self._loader.drop_host_copy(model)
        return Done()

    def remove_all(self, model: str) -> None:
        """Drops a model's runners, before the loader gives up its weights."""
        for part in list(self._by_model[model]):
            self._remove(model, part)
        del self._by_model[model]

    def unload(self, model: str) -> Done:
        self.remove_all(model)
        self._loader.unload(model)
        return Done()

    def _add(self, model: str, part: str, runner: Runner[Any]) -> None:
        self._by_model[model][part] = runner
        if runner.takes_commands_on_listener:
            self._for_listener[model, part] = runner

    def _remove(self, model: str, part: str) -> None:
        self._by_model.get(model, {}).pop(part, None)
        self._for_listener.pop((model, part), None)

    def _generator(self, command: AllocatePool, loaded: LoadedModel, model_runner: ModelRunner) -> Generator:
        planned = loaded.plan.parts[DECODER]
        stage = self._settings.stages[planned.stages[-1]]
        config = SchedulerConfig(
            max_running=planned.max_batch,
            cached_pages=command.pool.prefix_pages,
            segment_tokens=stage.segment_tokens,
            admission=stage.admission,
            prompt_lookup=loaded.plan.model.speculation == "promptLookup",
        )
        sampler = self._sampler(loaded, model_runner.decoder)
        history = self._history(command.model)
        return Generator(model_runner, config, sampler, self._callbacks.emit, history, self._callbacks.wake)

    def _sampler(self, loaded: LoadedModel, decoder: Decoder) -> Sampler:
        if isinstance(decoder, Talker):
            return FrameSampler(decoder)
        checkpoint = loaded.plan.checkpoint

        def read_tokenizer_json() -> str:
            return str(load_tokenizer(checkpoint).backend_tokenizer.to_str())

        grammars = GrammarCompiler(read_tokenizer_json, decoder.vocabulary, loaded.end_tokens, self._callbacks.wake)
        return TokenSampler(decoder, loaded.end_tokens, grammars)

    def _history(self, model: str) -> ModelHistory:
        fingerprint = self._loader.models[model].plan.fingerprint
        return self._histories.setdefault(f"{fingerprint} {model}", ModelHistory())
