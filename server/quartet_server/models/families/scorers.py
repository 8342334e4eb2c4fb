"""Embedding models, rerankers and sequence classifiers, each as the modules that sentence-transformers would run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import torch
from msgspec.structs import replace
from torch import Tensor

from quartet_server.contract.settings import Task
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.family import Family, HeldTensor, Part
from quartet_server.models.sentence import forms
from quartet_server.models.sentence.folders import checkpoint_of
from quartet_server.models.sentence.heads import IDS, PROMPT_LENGTH, SCORES, SENTENCE, Pooling, load_head
from quartet_server.models.sentence.pipeline import SETTINGS_FILE, STATIC, Module, Pipeline, read_object, read_pipelines
from quartet_server.models.sentence.static import StaticEmbedding
from quartet_server.models.sentence.transformer import Transformer
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import Card, InputForm, ScoreActivation, ScoringCard

_ROLES_BY_TASK = {"embed": ("user",), "rerank": ("query", "document"), "classify": ()}
"""The roles whose texts a chat template must show. A classifier may take single texts or pairs."""


def family(checkpoint: Checkpoint, task: Task | None) -> Family:
    """Describes a scorer. Without a task it is a CrossEncoder, which reranks if it gives one score."""
    model = ScoringModel(checkpoint, task)
    first = next(iter(model.first_modules.values()))
    transformer_modules = [module for module in model.first_modules.values() if isinstance(module, Transformer)]
    scorer = Part(
        prefixes=first.prefixes,
        tensor_parallel_sizes=[1],
        load=lambda weights: PipelineScorer(model, weights),
        width=max(module.width for module in model.first_modules.values()),
        working_rows=max((module.context() for module in transformer_modules), default=1),
        checkpoint=first.checkpoint,
        held=lambda _: model.held_tensors(),
        notes=[note for module in model.first_modules.values() for note in module.notes],
    )
    return Family(encoders={}, decoder=None, card=model.card, scorer=scorer, files=model.further_files())


class ScoringModel:
    """A scorer's modules, as its small files describe them."""

    def __init__(self, checkpoint: Checkpoint, task: Task | None) -> None:
        self._folder = checkpoint.folder
        self._settings = read_object(checkpoint.folder / SETTINGS_FILE)
        self.output = SENTENCE if task == "embed" else SCORES
        self.pipelines = read_pipelines(checkpoint.folder)
        is_cross_encoder = self._settings.get("model_type") == "CrossEncoder"
        if not self.pipelines or is_cross_encoder == (task == "embed"):  # it lists no modules for this task
            self._settings = {}
            self.pipelines = dict.fromkeys(("", "query", "document"), _usual_modules(checkpoint, task))
        self.kept_width: int | None = self._settings.get("truncate_dim")
        self.heads = {module: load_head(module) for _, *modules in self.pipelines.values() for module in modules}
        self.first_modules = {
            first: _first_module(first, checkpoint_of(first, checkpoint))
            for first in dict.fromkeys(pipeline[0] for pipeline in self.pipelines.values())
        }
        self._width = max(map(self._output_width, set(self.pipelines.values())))
        self._task: Task = task or ("rerank" if self._width == 1 else "classify")
        if self._task == "rerank" and self._width > 2:
            raise LoadError(f"A reranker has one output or two, and this model has {self._width}.")

    def held_tensors(self) -> list[HeldTensor]:
        held = [tensor for module in self.first_modules.values() for tensor in module.held]
        return held + [HeldTensor(module.kind, tensor_bytes(head) // 4, False) for module, head in self.heads.items()]

    def further_files(self) -> tuple[Path, ...]:
        """Returns files for the fingerprint, if the model has a setting that pods of earlier releases would ignore."""
        has_routes = len(set(self.pipelines.values())) > 1
        if has_routes or self.kept_width or any(map(self._skips_prompt, self.pipelines.values())):
            return tuple(filter(Path.is_file, (self._folder / "modules.json", self._folder / SETTINGS_FILE)))
        return ()

    def card(self, fingerprint: str, most_tokens: int) -> Card:
        tokenizers = {
            first: module.tokenizer() if isinstance(module, Transformer) else module.tokenizer
            for first, module in self.first_modules.items()
        }
        form_by_type = {}
        for input_type, pipeline in self.pipelines.items():
            form = self._form(input_type, tokenizers[pipeline[0]])
            form_by_type[input_type] = replace(
                form,
                context=min(form.context, most_tokens),
                route=next(name for name, other in self.pipelines.items() if other == pipeline),
                skips_prompt=self._skips_prompt(pipeline) and not form.template,
            )
        prompts = {"query": "", "document": ""} if self._task == "embed" else {}
        prompts |= {name: text or "" for name, text in (self._settings.get("prompts") or {}).items()}
        default_name = self._settings.get("default_prompt_name")
        if default_name is not None and default_name not in prompts:
            raise LoadError(f'Its default_prompt_name is "{default_name}", which is not among its prompts.')
        scoring = replace(
            self._output_card(), prefix=prompts.get(default_name or "", ""), prompts=prompts, forms=form_by_type
        )
        context = max(form.context for form in form_by_type.values())
        return Card(fingerprint, self._task, context, _common_definition(tokenizers), scoring=scoring)

    def _form(self, input_type: str, tokenizer: Any) -> InputForm:
        module = self.first_modules[self.pipelines[input_type][0]]
        if isinstance(module, StaticEmbedding):
            return forms.static_form(module)
        return forms.transformer_form(module, tokenizer, input_type, _ROLES_BY_TASK[self._task])

    def _output_card(self) -> ScoringCard:
        if self._task == "embed":
            normalized = all(pipeline[-1].kind == "Normalize" for pipeline in self.pipelines.values())
            return ScoringCard(width=self._width, normalized=normalized)
        config = next(iter(self.first_modules.values())).checkpoint.config
        names = getattr(config, "id2label", None) or {}
        labels = [names[index] if len(names) == self._width else f"LABEL_{index}" for index in range(self._width)]
        multi_label = getattr(config, "problem_type", None) == "multi_label_classification" or self._width == 1
        card = ScoringCard(width=self._width, labels=labels, multi_label=multi_label)
        return replace(card, activation=self._activation(config)) if self._task == "rerank" else card

    def _activation(self, config: Any) -> ScoreActivation:
        """Returns what makes a reranker's score of its logit. A model that has none gets the sigmoid, for 0 to 1."""
        class_paths = (
            self._settings.get("activation_fn"),
            getattr(config, "sentence_transformers", {}).get("activation_fn"),
            getattr(config, "sbert_ce_default_activation_function", None),
        )
        # The library passes over one that is not torch's, unless it may run remote code.
        class_path: str = next((path for path in class_paths if path and path.startswith("torch.")), "Identity")
        name = class_path.rpartition(".")[2]
        supported: tuple[ScoreActivation, ...] = get_args(ScoreActivation)
        if name not in (*supported, "Identity"):
            raise LoadError(f"Its activation_fn is {name}. Save it with one of Identity, {', '.join(supported)}.")
        return next((activation for activation in supported if activation == name), "Sigmoid")

    def _skips_prompt(self, pipeline: Pipeline) -> bool:
        heads = [self.heads[module] for module in pipeline[1:]]
        return any(isinstance(head, Pooling) and head.skips_prompt for head in heads)

    @torch.inference_mode()
    def _output_width(self, pipeline: Pipeline) -> int:
        """Runs a pipeline's heads on a sample, which shows that they fit together."""
        first, *rest = pipeline
        module = self.first_modules[first]
        if not module.sample_features:  # a static table that is yet to be fetched
            return ScoringCard().width
        features = {**module.sample_features, PROMPT_LENGTH: 0}
        if isinstance(module, Transformer):
            features[IDS] = module.backbone.sample_ids()[0]
        try:
            for head in rest:
                self.heads[head](features)
            (width,) = features[self.output][: self.kept_width].shape
        except (KeyError, RuntimeError, IndexError, ValueError) as error:
            kinds = ", ".join(module.kind for module in pipeline)
            raise LoadError(f"Its modules ({kinds}) do not fit together to give a text's {self.output}.") from error
        return int(width)


def _first_module(module: Module, checkpoint: Checkpoint) -> Transformer | StaticEmbedding:
    return StaticEmbedding(checkpoint) if module.kind == STATIC else Transformer(module, checkpoint)


def _usual_modules(checkpoint: Checkpoint, task: Task | None) -> Pipeline:
    """Returns the modules for a checkpoint that lists none for this task."""
    folder = checkpoint.folder
    if not (folder / "config.json").is_file():
        raise LoadError("Its modules are for another task, and there is no config.json beside them.")
    if task == "embed":
        settings = (("transformer_task", "feature-extraction"),)
        return Module("Transformer", folder, settings), Module("Pooling", folder, (("pooling_mode", "mean"),))
    is_causal = any(name.endswith("ForCausalLM") for name in checkpoint.config.architectures or ())
    transformer_task = "text-generation" if is_causal else "sequence-classification"
    transformer = Module("Transformer", folder, (("transformer_task", transformer_task),))
    if not is_causal:
        return (transformer,)
    tokenizer = load_tokenizer(checkpoint)
    yes, no = map(tokenizer.backend_tokenizer.token_to_id, ("yes", "no"))
    if yes is None or no is None:
        raise LoadError('A language model reranks by its logits for "yes" and "no", and its tokenizer lacks those.')
    return transformer, Module("LogitScore", folder, (("true_token_id", yes), ("false_token_id", no)))


def _common_definition(tokenizers: Mapping[Module, Any]) -> str:
    """Returns the one tokenizer that the gateway uses for all routes. Only a transformer's adds special tokens."""
    transformers_first = sorted(tokenizers, key=lambda module: module.kind == STATIC)
    definitions: list[str] = [
        getattr(tokenizers[module], "backend_tokenizer", tokenizers[module]).to_str() for module in transformers_first
    ]
    for module, definition in zip(transformers_first[1:], definitions[1:], strict=True):
        unused = dict.fromkeys(["truncation", "padding", "decoder", *["post_processor"] * (module.kind == STATIC)])
        if json.loads(definition) | unused != json.loads(definitions[0]) | unused:
            raise LoadError("Its routes have different tokenizers. Serve each route's modules as a model of their own.")
    return definitions[0]


class PipelineScorer:
    """Runs a model's modules. An input's score is its embedding, or its logits."""

    def __init__(self, model: ScoringModel, weights: Weights) -> None:
        self.backend = weights.backend
        self._first_modules = {first: module.load(weights) for first, module in model.first_modules.items()}
        self._heads = {module: head.to(self.backend.device) for module, head in model.heads.items()}
        self._pipelines = model.pipelines
        self._output = model.output
        self._kept_width = model.kept_width
        described = model.first_modules.values()
        self.vocabulary = min(module.vocabulary for module in described)
        self.pad_token = next((module.pad_token for module in described if isinstance(module, Transformer)), 0)
        self.weight_bytes = tensor_bytes(*self._heads.values())
        self.weight_bytes += sum(module.weight_bytes for module in self._first_modules.values())

    def score(self, ids: Tensor, types: Tensor, mask: Tensor, route: str = "", prompt_tokens: int = 0) -> list[Tensor]:
        first, *rest = self._pipelines[route]
        inputs = zip(self._first_modules[first](ids, types, mask), ids, mask.sum(1).tolist(), strict=True)
        outputs = []
        for features, own_ids, length in inputs:
            features |= {IDS: own_ids[:length], PROMPT_LENGTH: prompt_tokens}
            for module in rest:
                self._heads[module](features)
            outputs.append(features[self._output][: self._kept_width])
        return outputs
