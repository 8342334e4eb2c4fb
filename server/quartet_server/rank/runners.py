"""The queues of the models that a group has loaded, in its leading rank."""

from collections.abc import Callable
from dataclasses import dataclass

from quartet_server.contract.settings import WorkerSettings
from quartet_server.engine.decoder import Decoder
from quartet_server.engine.encoder_runner import EncoderRunner
from quartet_server.engine.generation.generator import Generator, ModelHistory
from quartet_server.engine.generation.grammar import Grammars
from quartet_server.engine.generation.sampler import Sampler, TokenSampler
from quartet_server.engine.generation.scheduler import SchedulerConfig
from quartet_server.engine.generation.talker import FrameSampler, Talker
from quartet_server.engine.pooling_runner import PoolingRunner
from quartet_server.engine.vocoder_runner import VocoderRunner
from quartet_server.models.cards import load_tokenizer
from quartet_server.rank.loader import Loader, Resident
from quartet_server.rank.plan import DECODER, SCORER, VOCODER
from quartet_server.wire.engine_events import Emit, RunnerStats
from quartet_server.wire.messages import Failure
from quartet_server.wire.rank_messages import Done, Load, Loaded, Open

Runner = EncoderRunner | Generator | PoolingRunner | VocoderRunner


@dataclass(frozen=True)
class Outlets:
    emit: Emit
    emit_at_once: Emit
    """For other threads than the inference thread."""
    wake: Callable[[], None]


class Runners:
    def __init__(self, loader: Loader, settings: WorkerSettings, outlets: Outlets) -> None:
        self.by_model: dict[str, dict[str, Runner]] = {}
        self._loader = loader
        self._settings = settings
        self._outlets = outlets
        self._records: dict[str, ModelHistory] = {}
        """By fingerprint and name. They outlast a release and an eviction."""

    def places(self) -> list[tuple[str, str]]:
        return [(model, part) for model, parts in self.by_model.items() for part in parts]

    def find(self, model: str, part: str) -> Runner | None:
        return self.by_model.get(model, {}).get(part)

    def runner_stats(self) -> dict[str, dict[str, RunnerStats]]:
        found = {model: {name: it.stats for name, it in parts.items()} for model, parts in self.by_model.items()}
        for model, parts in found.items():
            if DECODER not in parts and DECODER in self._loader.models[model].parts:
                parts[DECODER] = self._record(model).without_pool()
            for name, stats in parts.items():
                graphs = self._loader.models[model].plan.parts[name].backend.graphs
                stats.graph_bytes = graphs.nbytes if graphs else 0
        return found

    def load(self, command: Load) -> Loaded | Failure:
        before = set(self._loader.models)
        loaded = self._loader.load(command.entry, command.folder, command.fingerprint)
        for model in self._loader.models.keys() - before:
            resident, outlets = self._loader.models[model], self._outlets
            runners: dict[str, Runner] = {}
            for name, part in resident.parts.items():
                batch = resident.plan.parts[name].batch
                if name == SCORER:
                    runners[name] = PoolingRunner(part, batch, outlets.emit)
                elif name == VOCODER:
                    runners[name] = VocoderRunner(part, outlets.emit)
                elif name != DECODER:
                    runners[name] = EncoderRunner(part, batch, outlets.wake, outlets.emit_at_once)
            self.by_model[model] = runners
        return loaded

    def open(self, command: Open) -> Done | Failure:
        self.by_model[command.model].pop(DECODER, None)
        if problem := self._loader.open(command.model, command.pool):
            return problem
        resident = self._loader.models[command.model]
        if resident.paged:
            placed, record = resident.plan.parts[DECODER], self._record(command.model)
            stage = self._settings.stages[placed.stages[-1]]
            guessing = resident.plan.model.speculation == "promptLookup"
            policy = SchedulerConfig(
                placed.batch, command.pool.prefix_pages, stage.segment_tokens, stage.admission, guessing
            )
            resident.paged.decoder.context = command.context
            self.by_model[command.model][DECODER] = Generator(
                resident.paged, policy, self._chooser(resident, resident.paged.decoder), self._outlets.emit, record
            )
        return Done()

    def release(self, model: str) -> Done:
        self.by_model.get(model, {}).pop(DECODER, None)
        self._loader.release(model)
        return Done()

    def unload(self, model: str) -> Done:
        del self.by_model[model]
        self._loader.unload(model)
        return Done()

    def _chooser(self, resident: Resident, decoder: Decoder) -> Sampler:
        if isinstance(decoder, Talker):
            return FrameSampler(decoder)
        checkpoint, ends = resident.plan.checkpoint, resident.end_tokens
        grammars = Grammars(
            lambda: load_tokenizer(checkpoint).backend_tokenizer.to_str(), decoder.vocabulary, ends, self._outlets.wake
        )
        return TokenSampler(decoder, ends, grammars)

    def _record(self, model: str) -> ModelHistory:
        return self._records.setdefault(f"{self._loader.models[model].plan.fingerprint} {model}", ModelHistory())
