"""Tiny checkpoints of the models that answer in one pass, with their makers' own classes to compare against."""

from operator import itemgetter

import msgspec
import numpy as np
import tokenizers
import torch
import transformers

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.pooling_runner import PoolingRunner
from quartet_server.gateway.openai import score_routes
from quartet_server.gateway.pipelines.scoring import ScoringInputs
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.models.opening import open_checkpoint
from quartet_server.models.registry import family_of
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import Card, Scores
from quartet_server.wire.rank_messages import StartScore
from tests.support.engine import save_tiny, torch_backend

SPECIAL_TOKENS = ["[PAD]", "[CLS]", "[SEP]", "<<LABEL>>", "<<SEP>>"]
BACKBONE = {
    "vocab_size": 261,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "max_position_embeddings": 128,
}


def save_tokenizer(folder, **options):
    """Saves a tokenizer of single bytes that frames its input as BERT's does."""
    words = [*SPECIAL_TOKENS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    backend.add_special_tokens(SPECIAL_TOKENS)
    options = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "model_max_length": 128, **options}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_entailment(folder):
    """Saves an entailment model, a BART like the best known one, and returns transformers' zero-shot pipeline."""
    labels = ["contradiction", "neutral", "entailment"]
    config = transformers.BartConfig(
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=40,
        decoder_ffn_dim=40,
        d_model=32,
        vocab_size=261,
        init_std=0.3,
        pad_token_id=0,
        id2label=dict(enumerate(labels)),
        label2id={label: index for index, label in enumerate(labels)},
    )
    model = save_tiny(folder, config, transformers.AutoModelForSequenceClassification)
    return transformers.pipeline("zero-shot-classification", model, tokenizer=save_tokenizer(folder), device="cpu")


def save_gliclass(folder, **options):
    """Saves a GLiClass model, and returns a function that scores a text's labels with the gliclass package."""
    import gliclass

    encoder = {"model_type": "deberta-v2", **BACKBONE, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
    config = gliclass.GLiClassModelConfig(encoder, "none", class_token_index=3, text_token_index=4, **options)
    torch.manual_seed(0)
    model = gliclass.GLiClassModel(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer = save_tokenizer(folder)

    def scores(text, labels, multi_label):
        pipeline = gliclass.ZeroShotClassificationPipeline(model, tokenizer, device="cpu", progress_bar=False)
        independent = {entry["label"]: entry["score"] for entry in pipeline(text, labels, threshold=0)[0]}
        if multi_label:
            return independent
        logits = torch.tensor([independent[label] for label in labels], dtype=torch.float64).logit()
        return dict(zip(labels, logits.softmax(0).tolist(), strict=True))

    return scores


def save_embedder(folder, model_type, modes, dense):
    """Saves and returns a `SentenceTransformer` with these pooling modes, and with a dense layer if `dense`."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    head_sizes = {"num_key_value_heads": 2, "head_dim": 16} if model_type == "qwen3" else {}
    save_tiny(
        folder / "plain",
        transformers.AutoConfig.for_model(model_type, **BACKBONE, **head_sizes),
        transformers.AutoModel,
    )
    save_tokenizer(folder / "plain")
    steps = [modules.Transformer(str(folder / "plain")), modules.Pooling(32, pooling_mode=modes)]
    if dense:
        steps += [modules.Dense(32 * len(modes), 12), modules.Normalize()]
    model = SentenceTransformer(modules=steps, device="cpu", prompts={"q": "query: "}, default_prompt_name="q")
    model.save(str(folder), create_model_card=False)
    return model


class InProcess:
    """A folder's scorer, with the gateway's routes and the pooling runner around it, and no pod."""

    def __init__(self, folder, task=None, backend=None):
        self.checkpoint = open_checkpoint(folder)
        self.family = family_of(self.checkpoint, task)
        card = self.family.card("f", 2**31)
        self.model = ServedModel.of("m", msgspec.msgpack.decode(msgspec.msgpack.encode(card), type=Card))
        part = self.family.scorer
        backend = backend or torch_backend(step_tokens=512)
        with torch.inference_mode():
            self.scorer = part.load(Weights(part.checkpoint or self.checkpoint, backend, TensorParallelGroup()))

    def embed(self, texts, **fields):
        answer = self._answer(score_routes.embed, input=texts, **fields)
        return np.array([entry["embedding"] for entry in answer["data"]])

    def rerank(self, query, documents, **fields):
        results = self._answer(score_routes.rerank, query=query, documents=documents, **fields)["results"]
        return np.array([result["relevance_score"] for result in sorted(results, key=itemgetter("index"))])

    def classify(self, texts, **fields):
        return list(self._answer(score_routes.classify, input=texts, **fields)["data"])

    @torch.inference_mode()
    def _answer(self, route, **fields):
        request = route.body.parse({"model": "m", "truncate": True, **fields})
        self.model.require_task(route.task)
        inputs = ScoringInputs(self.model, request.truncate, route.param, request.prompt_choice)
        route.add_inputs(request, inputs)
        events = []
        runner = PoolingRunner(self.scorer, 8, lambda _, event: events.append(event))
        runner.submit(StartScore(0, inputs.request()))
        runner.admit()
        while runner.step():
            pass
        assert isinstance(events[-1], Scores), events[-1]
        return route.shape(request, inputs.card, [np.frombuffer(row, "<f4").tolist() for row in events[-1].rows])
