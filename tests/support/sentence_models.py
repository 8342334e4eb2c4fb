"""Tiny models that sentence-transformers saves, with each of its modules and settings. Each is read back by it."""

import json

import safetensors.torch
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.engine import save_tiny
from tests.support.scorers import BACKBONE, save_tokenizer

WIDTH = BACKBONE["hidden_size"]
PROMPTS = {"query": "Find: ", "document": "[SEP]Text: ", "topic": "What is this about? "}
ALL_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
WITH_TYPES = ["input_ids", "token_type_ids", "attention_mask"]
TEMPLATE = (
    "{% if task %}{{ task }}/{% endif %}{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content | upper }}"
    "{% else %}[CLS]{{ message.role }}: {{ message.content | trim }}{% endif %}"
    "{% endfor %}[SEP]{% if add_generation_prompt %}So{{ mark }}{% endif %}"
)


def save_plain(folder, model_type="bert", auto=transformers.AutoModel, tokenizer=None, **changes):
    """Saves a checkpoint as transformers does, and returns its path."""
    head_sizes = {"num_key_value_heads": 2, "head_dim": 16} if model_type in ("qwen3", "gemma3_text") else {}
    save_tiny(folder, transformers.AutoConfig.for_model(model_type, **BACKBONE | head_sizes | changes), auto)
    save_tokenizer(folder, **tokenizer or {})
    return str(folder)


def transformer(folder, model_type="bert", tokenizer=None, config=None, **settings):
    plain = save_plain(folder.with_name(f"{folder.name}-plain"), model_type, tokenizer=tokenizer, **config or {})
    return modules.Transformer(plain, **settings)


def shaken(module):
    """Returns a module whose weights have left their starting values, which are often ones or zeros."""
    for parameter in module.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return module


def save(folder, steps, library_class=SentenceTransformer, **options):
    library_class(modules=steps, device="cpu", **options).save(str(folder), create_model_card=False)
    return read(folder, library_class)


def read(folder, library_class=SentenceTransformer):
    return library_class(str(folder), device="cpu", local_files_only=True)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def prompted(folder):
    steps = [transformer(folder), modules.Pooling(WIDTH, ALL_MODES, include_prompt=False)]
    return save(folder, steps, prompts=PROMPTS, default_prompt_name="topic")


def templated(folder):
    options = {"chat_template": {"add_generation_prompt": True, "mark": ":"}}
    first = transformer(folder, "qwen3", {"chat_template": TEMPLATE}, processing_kwargs=options, query_length=50)
    pooling = modules.Pooling(WIDTH, ("lasttoken", "mean"), include_prompt=False)
    return save(folder, [first, pooling], prompts=PROMPTS)


def every_head(folder):
    first = transformer(folder, config={"output_hidden_states": True})
    words = sorted(first.tokenizer.get_vocab(), key=first.tokenizer.get_vocab().get)
    steps = [
        first,
        shaken(modules.WeightedLayerPooling(WIDTH, num_hidden_layers=2, layer_start=1)),
        modules.Dense(WIDTH, 16, activation_function=torch.nn.SiLU(), module_input_name="token_embeddings"),
        modules.CNN(16, 4, [1, 3]),
        modules.WordWeights(words, {"a": 3.0, "s": 0.2}, unknown_word_weight=0.7),
        modules.Pooling(8, ALL_MODES),
        modules.Dropout(0.5),
        shaken(modules.LayerNorm(48)),
        modules.Dense(48, 48, bias=False, activation_function=torch.nn.PReLU(), use_residual=True),
        modules.Dense(48, 20, use_residual=True),
        modules.Normalize(),
    ]
    return save(folder, steps, truncate_dim=12)


def routed_heads(folder):
    first = transformer(folder)
    router = modules.Router.for_query_document([modules.Dense(WIDTH, 8)], [modules.Dense(WIDTH, 8)])
    return save(folder, [first, modules.Pooling(WIDTH), router], prompts=PROMPTS)


def routed_backbones(folder):
    """A static table for queries, and a transformer for documents."""
    first = transformer(folder, max_seq_length=40)
    table = modules.StaticEmbedding(first.tokenizer, embedding_dim=WIDTH)
    router = modules.Router.for_query_document([table], [first, modules.Pooling(WIDTH)])
    return save(folder, [router, modules.Normalize()], prompts=PROMPTS)


def static(folder):
    torch.manual_seed(0)
    table = modules.StaticEmbedding(save_tokenizer(folder), embedding_dim=WIDTH)
    return save(folder, [table, modules.Dense(WIDTH, 8)], prompts=PROMPTS)


def model2vec(folder):
    """Model2Vec's layout, in which tokens share rows, and each has a weight."""
    static(folder)
    tokens = BACKBONE["vocab_size"]
    table = {"embeddings": torch.randn(9, WIDTH), "mapping": torch.arange(tokens) % 9, "weights": torch.rand(tokens)}
    safetensors.torch.save_file(table, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "model2vec"}))
    return read(folder)


def early_layout(folder):
    """The layout of the library's first releases: a transformer in a subfolder, and flags for the pooling's modes."""
    save_plain(folder / "0_Transformer", "roberta", transformers.AutoModelForMaskedLM)
    (folder / "1_Pooling").mkdir()
    files = {
        "config.json": {"__version__": "0.3.0"},
        "modules.json": [
            {
                "idx": index,
                "name": str(index),
                "path": f"{index}_{kind}",
                "type": f"sentence_transformers.models.{kind}",
            }
            for index, kind in enumerate(("Transformer", "Pooling"))
        ],
        "0_Transformer/sentence_roberta_config.json": {"max_seq_length": 30, "do_lower_case": True},
        "1_Pooling/config.json": {"word_embedding_dimension": WIDTH, "pooling_mode_max_tokens": True},
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    return read(folder)


def cut_from_the_start(folder):
    options = {"text": {"add_special_tokens": False, "max_length": 33}}
    first = transformer(folder, tokenizer={"truncation_side": "left"}, processing_kwargs=options)
    return save(folder, [first, modules.Pooling(WIDTH)], prompts=PROMPTS)


def two_way_decoder(folder):
    """As EmbeddingGemma is."""
    config = {"use_bidirectional_attention": True, "sliding_window": 16}
    steps = [transformer(folder, "gemma3_text", config=config), modules.Pooling(WIDTH), modules.Dense(WIDTH, 8)]
    return save(folder, steps, prompts=PROMPTS)


def changed_config(folder):
    save(folder, [transformer(folder, "qwen3"), modules.Pooling(WIDTH)])
    edit(folder / "sentence_bert_config.json", config_args={"is_causal": False})
    return read(folder)


def of_family(model_type, **config):
    return lambda folder: save(folder, [transformer(folder, model_type, config=config), modules.Pooling(WIDTH)])


def clip(folder):
    sizes = {name: BACKBONE[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads")}
    vision = {**sizes, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.CLIPConfig(
        text_config={**BACKBONE, "bos_token_id": 1, "eos_token_id": 4}, vision_config=vision
    )
    plain = folder.with_name(f"{folder.name}-plain")
    save_tiny(plain, config, transformers.AutoModel)
    tokenizer = save_tokenizer(plain)
    # CLIP pools at its end token, unless that is token 2.
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.BertProcessing(("<<SEP>>", 4), ("[CLS]", 1))
    transformers.CLIPProcessor(transformers.CLIPImageProcessorPil(), tokenizer).save_pretrained(plain)
    return save(folder, [modules.Transformer(str(plain))], prompts=PROMPTS)


EMBEDDERS = {
    **{
        saver.__name__: saver
        for saver in (
            prompted,
            templated,
            every_head,
            routed_heads,
            routed_backbones,
            static,
            model2vec,
            early_layout,
            cut_from_the_start,
            two_way_decoder,
            changed_config,
            clip,
        )
    },
    "nomic_bert": of_family("nomic_bert"),
    "gte": of_family("gte"),
    "t5": of_family("t5", d_kv=16, d_ff=40),
    "convbert": of_family("convbert", embedding_size=WIDTH),  # its convolutions reach into the padding
}


def modular_reranker(folder, outputs=1):
    steps = [
        transformer(folder, tokenizer={"model_input_names": WITH_TYPES}),
        modules.Pooling(WIDTH, "cls"),
        modules.Dense(WIDTH, WIDTH, activation_function=torch.nn.GELU()),
        shaken(modules.LayerNorm(WIDTH)),
        modules.Dense(WIDTH, outputs, activation_function=None, module_output_name="scores"),
    ]
    return save(
        folder, steps, CrossEncoder, prompts=PROMPTS, default_prompt_name="topic", activation_fn=torch.nn.Tanh()
    )


def reranker_without_token_types(folder):
    auto = transformers.AutoModelForSequenceClassification
    tokenizer = {"model_input_names": ["input_ids", "attention_mask"]}
    plain = save_plain(folder.with_name(f"{folder.name}-plain"), auto=auto, tokenizer=tokenizer, num_labels=1)
    return save(folder, [modules.Transformer(plain, transformer_task="sequence-classification")], CrossEncoder)


def language_model(folder, template=TEMPLATE):
    """A checkpoint that only transformers has saved, which a CrossEncoder asks for its logits of "yes" and "no"."""
    save_plain(
        folder,
        "qwen3",
        transformers.AutoModelForCausalLM,
        vocab_size=263,
        initializer_range=0.1,
        tie_word_embeddings=True,
    )
    tokenizer = save_tokenizer(folder, chat_template=template)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    return read(folder, CrossEncoder)


RERANKERS = {saver.__name__: saver for saver in (modular_reranker, reranker_without_token_types, language_model)}
