"""Folders that sentence-transformers saves, from a request's body to its answer, against that library."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

from quartet_server.engine.pooling_runner import PoolingRunner
from quartet_server.gateway.pipelines.scoring import ScoringInputs
from quartet_server.gateway.pipelines.scoring_prompts import PromptChoice
from quartet_server.models.errors import LoadError
from quartet_server.models.sentence.folders import open_sentence_folder
from quartet_server.wire.errors import ServingError
from quartet_server.wire.rank_messages import StartScore
from tests.support import sentence_models
from tests.support.quantizing import save_quantized
from tests.support.scorers import InProcess, save_tokenizer
from tests.support.sentence_models import EMBEDDERS, RERANKERS, WIDTH, edit
from tests.sweep.encoders import EQUAL, MODEL_TYPES, REFUSED, WRONG, sweep
from tests.unit.models.test_generic import plan_of

TEXTS = ["Cats purr.", "  Tax LAW is long. ", "x", "".join(f"Word {number}. " for number in range(30))]
QUERY = "Which pets?"
TOLERANCE = 1e-4
QUICK = ("prompted", "templated", "every_head", "routed_backbones", "nomic_bert", "modular_reranker")


def cases(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in names]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("sentence")


@pytest.fixture(scope="module")
def models(root):
    """Gives our model and the library's, by name."""

    @cache
    def both(name):
        reference = (EMBEDDERS | RERANKERS)[name](root / name)
        return InProcess(root / name, "rerank" if name == "language_model" else None), reference

    return both


@pytest.fixture
def copy_of(models, root, tmp_path):
    return lambda name: models(name) and shutil.copytree(root / name, tmp_path / name)


def assert_equal(ours, expected):
    assert np.ptp(expected, axis=0).max() > 30 * TOLERANCE
    np.testing.assert_allclose(ours, expected, atol=TOLERANCE)


@pytest.mark.parametrize("name", cases(EMBEDDERS))
def test_embeddings_are_the_librarys_for_each_type_of_input_and_prompt(models, name):
    ours, library = models(name)
    assert_equal(ours.embed(TEXTS), library.encode(TEXTS, batch_size=1))
    assert_equal(ours.embed(TEXTS, input_type="query"), library.encode_query(TEXTS, batch_size=1))
    assert_equal(ours.embed(TEXTS, input_type="search_document"), library.encode_document(TEXTS, batch_size=1))
    for prompt in ({"prompt_name": "query"}, {"prompt": "Mine: "}, {"prompt": ""}):
        assert_equal(ours.embed(TEXTS, **prompt), library.encode(TEXTS, batch_size=1, **prompt))
    expected = library.encode_query(TEXTS, batch_size=1, prompt="Mine: ")
    assert_equal(ours.embed(TEXTS, input_type="query", prompt="Mine: "), expected)


@pytest.mark.parametrize("name", cases(RERANKERS))
def test_scores_are_the_librarys(models, name):
    ours, library = models(name)
    pairs = [(QUERY, text) for text in TEXTS]
    for prompt in ({}, {"prompt": "Mine: "}, *({"prompt_name": name} for name in library.prompts)):
        assert_equal(ours.rerank(QUERY, TEXTS, **prompt), library.predict(pairs, batch_size=1, **prompt))
    logits = library.predict(pairs, batch_size=1, activation_fn=torch.nn.Identity())
    assert_equal(ours.rerank(QUERY, TEXTS, raw_scores=True), logits)


@pytest.mark.long
def test_a_model_for_another_task_embeds_with_its_encoder(tmp_path):
    sentence_models.save_plain(tmp_path, "t5", transformers.AutoModelForSeq2SeqLM, d_kv=16, d_ff=40)
    assert_equal(InProcess(tmp_path, "embed").embed(TEXTS), sentence_models.read(tmp_path).encode(TEXTS))


@pytest.mark.long
def test_a_quantised_checkpoint_embeds_with_its_weights_packed(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.1}
    sentence_models.save_plain(tmp_path / "plain", "qwen3", transformers.AutoModelForCausalLM, **sizes)
    unpacked = save_quantized(tmp_path / "plain", tmp_path / "fp8", "fp8 in blocks").base_model
    tokenizer = save_tokenizer(tmp_path / "fp8")
    with torch.inference_mode():
        states = [unpacked(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0] for text in TEXTS[:3]]
    ours = InProcess(tmp_path / "fp8", "embed")
    assert_equal(ours.embed(TEXTS[:3]), np.array([rows.mean(0) for rows in states]))
    assert ours.scorer.weight_bytes < 0.6 * 4 * unpacked.num_parameters()
    plan = plan_of(tmp_path / "fp8", task="embed")
    held = InProcess(tmp_path / "fp8", "embed", plan.parts["scorer"].backend).scorer.weight_bytes
    assert plan.profile().weight_bytes == pytest.approx(held, rel=0.1)


def test_a_cross_encoder_with_several_scores_classifies(tmp_path):
    library = sentence_models.modular_reranker(tmp_path / "model", outputs=3)
    results = InProcess(tmp_path / "model").classify(TEXTS)
    by_label = [sorted(result["scores"], key=lambda entry: entry["label"]) for result in results]
    with torch.inference_mode():  # `predict` takes only pairs
        expected = library(library.preprocess(TEXTS, prompt=library.prompts["topic"]))["scores"].softmax(1).numpy()
    assert_equal([[entry["score"] for entry in entries] for entries in by_label], expected)


@pytest.mark.parametrize("name", ["prompted", "routed_backbones"])
def test_requests_that_run_together_keep_their_own_prompts_and_routes(models, name):
    ours, library = models(name)
    rows = {}
    runner = PoolingRunner(ours.scorer, 8, rows.__setitem__)
    for number, input_type in enumerate(("query", "document")):
        inputs = ScoringInputs(ours.model, False, "input", PromptChoice(input_type))
        inputs.add(0, TEXTS[0])
        runner.submit(StartScore(number, inputs.request()))
    runner.admit()
    with torch.inference_mode():
        while runner.step():
            pass
    together = [np.frombuffer(rows[number].rows[0], "<f4") for number in range(2)]
    assert_equal(together, [library.encode_query(TEXTS[0]), library.encode_document(TEXTS[0])])


def test_a_model_that_ignores_padding_runs_a_batch_in_one_pass(models):
    ours, _ = models("prompted")
    ours.embed(TEXTS[:3])
    batch_sizes = []

    def note(module, arguments, _):
        if type(module).__name__ == "BertEncoder":
            batch_sizes.append(len(arguments[0]))

    with torch.nn.modules.module.register_module_forward_hook(note):
        ours.embed(TEXTS[:3])
    assert batch_sizes == [3]


def test_only_the_models_own_prompts_hold_special_tokens(models):
    ours, _ = models("prompted")

    def length(choice):
        inputs = ScoringInputs(ours.model, False, "input", choice)
        inputs.add(0, "x")
        return inputs.token_count

    spelt_out = length(PromptChoice(text=sentence_models.PROMPTS["document"]))
    assert spelt_out - length(PromptChoice(name="document")) == len("[SEP]") - 1


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("prompted", {"prompt_name": "poem"}, "needs one of these: query, document, topic"),
        ("prompted", {"input_type": "clustering"}, "needs one of these: query, document"),
        ("prompted", {"prompt_name": "query", "prompt": "a"}, "together with `prompt_name`"),
        ("prompted", {"prompt": "a" * 200}, "makes no token, besides the prompt's"),
        ("routed_backbones", {"truncate": False}, "reads 40 tokens"),
    ],
)
def test_a_request_that_the_model_cannot_obey_is_a_400(models, name, fields, words):
    with pytest.raises(ServingError, match=words) as refusal:
        models(name)[0].embed(TEXTS, **fields)
    assert refusal.value.status == 400


@pytest.mark.parametrize("name", cases(["every_head", "routed_backbones", "nomic_bert", "t5", "clip", "model2vec"]))
def test_the_size_of_the_weights_is_known_before_they_load(models, name):
    ours, _ = models(name)
    predicted = 4 * sum(tensor.size for tensor in ours.family.scorer.held(1))
    assert predicted == pytest.approx(ours.scorer.weight_bytes, rel=0.05)  # biases are not counted


@pytest.mark.long
def test_a_tower_that_text_does_not_need_is_left_out_with_a_note(models):
    assert models("clip")[0].family.scorer.notes == ["It scores only text, so it is served without vision_model."]


def test_the_fingerprint_follows_the_weights_of_every_route(copy_of):
    folder = copy_of("routed_backbones")
    fingerprints = {open_sentence_folder(folder).fingerprint()}
    for file in folder.glob("*/model.safetensors"):
        tensors = safetensors.torch.load(file.read_bytes())
        safetensors.torch.save_file({name: tensor + 1 for name, tensor in tensors.items()}, file)
        fingerprints.add(open_sentence_folder(folder).fingerprint())
    assert len(fingerprints) == 3


def change_module(index, **changes):
    def change(folder):
        entries = json.loads((folder / "modules.json").read_text())
        entries[index] |= changes
        (folder / "modules.json").write_text(json.dumps(entries))

    return change


def change_file(name, **changes):
    return lambda folder: edit(folder / name, **changes)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (change_file("config_sentence_transformers.json", model_type="SparseEncoder"), "gives a sparse vector"),
        (change_file("config_sentence_transformers.json", default_prompt_name="a"), "not among its prompts"),
        (change_module(0, type="custom_st.Transformer"), "Quartet runs none"),
        (change_module(0, type="sentence_transformers.models.BoW"), "first sentence-transformers module is BoW"),
        (change_module(1, type="sentence_transformers.models.SpladePooling"), "SpladePooling is not supported"),
        (change_module(1, path="../1_Pooling"), "outside the model's folder"),
        (change_module(5, type="sentence_transformers.models.Dropout"), "do not fit together"),
        (change_file("5_Pooling/config.json", pooling_mode="median"), '"median" is not one of'),
        (change_file("9_Dense/config.json", out_features=3), "do not make a Dense"),
        (change_file("9_Dense/config.json", activation_function="mine.Tanh"), "Quartet runs none"),
        (lambda folder: (folder / "9_Dense/model.safetensors").unlink(), "no model.safetensors in .*9_Dense"),
        (change_file("sentence_bert_config.json", transformer_task="retrieval"), 'transformer_task is "retrieval"'),
        (change_file("sentence_bert_config.json", processing_kwargs={"text": {"padding": "max_length"}}), "padding"),
        (change_file("sentence_bert_config.json", modality_config={"image": {}}), "takes image"),
        (change_file("config.json", num_hidden_layers=3), "no tensor encoder.layer.2"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(copy_of, change, words):
    folder = copy_of("every_head")
    change(folder)
    with pytest.raises(LoadError, match=words):
        InProcess(folder)


@pytest.mark.long
def test_routes_with_different_tokenizers_are_refused(tmp_path):
    routes = [
        [sentence_models.transformer(tmp_path / name, tokenizer={"additional_special_tokens": [name]})]
        for name in ("ab", "cd")
    ]
    sentence_models.save(tmp_path / "model", [modules.Router.for_query_document(*routes), modules.Pooling(WIDTH)])
    with pytest.raises(LoadError, match="different tokenizers"):
        InProcess(tmp_path / "model")


@pytest.mark.long
def test_a_language_model_whose_template_drops_the_query_is_refused(tmp_path):
    sentence_models.language_model(tmp_path, "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    with pytest.raises(LoadError, match="roles query, document"):
        InProcess(tmp_path, "rerank")


@pytest.mark.long
def test_a_model_that_needs_more_than_text_is_refused(tmp_path):
    sentence_models.save_plain(tmp_path, "vilt", transformers.AutoModel, image_size=32)
    with pytest.raises(LoadError, match="needs more than a text's tokens"):
        InProcess(tmp_path, "embed")


@pytest.mark.long
@pytest.mark.timeout(900)
def test_no_encoder_of_transformers_gives_other_numbers_than_in_the_library():
    outcomes = {(name, task): (verdict, detail) for name, task, verdict, detail in sweep(MODEL_TYPES)}
    assert {case: detail for case, (verdict, detail) in outcomes.items() if verdict == WRONG} == {}
    assert {name for (name, _), (verdict, _) in outcomes.items() if verdict == REFUSED} == {"canine"}
    assert sum(verdict == EQUAL for verdict, _ in outcomes.values()) > 0.9 * len(outcomes)
