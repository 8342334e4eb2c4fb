"""Tiny checkpoints of the models that answer in one pass, with their makers' own classes to compare against."""

import tokenizers
import torch
import transformers

from tests.support.engine import save_tiny

SPECIALS = ["[PAD]", "[CLS]", "[SEP]", "<<LABEL>>", "<<SEP>>"]
BODY = {"vocab_size": 261, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
BODY |= {"initializer_range": 0.3, "pad_token_id": 0, "max_position_embeddings": 128}


def save_tokenizer(folder):
    words = [*SPECIALS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({word: index for index, word in enumerate(words)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    core.add_special_tokens(SPECIALS)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", model_max_length=128)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_entailment(folder):
    """A BART, like the best known of its kind. Returns transformers' zero-shot pipeline."""
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    sizes |= {"encoder_ffn_dim": 40, "decoder_ffn_dim": 40, "d_model": 32, "vocab_size": 261, "init_std": 0.3}
    labels = dict(enumerate(["contradiction", "neutral", "entailment"]))
    config = transformers.BartConfig(
        **sizes, pad_token_id=0, id2label=labels, label2id={v: k for k, v in labels.items()}
    )
    model = save_tiny(folder, config, transformers.AutoModelForSequenceClassification)
    return transformers.pipeline("zero-shot-classification", model, tokenizer=save_tokenizer(folder), device="cpu")


def save_gliclass(folder, **options):
    """Returns a function from a text, its labels and a kind of classification to the makers' scores."""
    import gliclass

    encoder = {"model_type": "deberta-v2", **BODY, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
    config = gliclass.GLiClassModelConfig(encoder, "none", class_token_index=3, text_token_index=4, **options)
    torch.manual_seed(0)
    model = gliclass.GLiClassModel(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer = save_tokenizer(folder)

    def scores(text, labels, multi_label):
        pipeline = gliclass.ZeroShotClassificationPipeline(model, tokenizer, device="cpu", progress_bar=False)
        each = {it["label"]: it["score"] for it in pipeline(text, labels, threshold=0)[0]}
        logits = torch.tensor([each[label] for label in labels], dtype=torch.float64).logit()
        return each if multi_label else dict(zip(labels, logits.softmax(0).tolist(), strict=True))

    return scores


def save_embedder(folder, model_type, modes, dense):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    more = {"num_key_value_heads": 2, "head_dim": 16} if model_type == "qwen3" else {}
    save_tiny(folder / "plain", transformers.AutoConfig.for_model(model_type, **BODY, **more), transformers.AutoModel)
    save_tokenizer(folder / "plain")
    steps = [modules.Transformer(str(folder / "plain")), modules.Pooling(32, pooling_mode=modes)]
    steps += [modules.Dense(32 * len(modes), 12), modules.Normalize()] if dense else []
    model = SentenceTransformer(modules=steps, device="cpu", prompts={"q": "query: "}, default_prompt_name="q")
    model.save(str(folder), create_model_card=False)
    return model
