"""Saves a hybrid of about 0.5B random weights, with SmolLM2's tokenizer, for `peer.py`.

llama.cpp's converter reads it with `--no-mtp`.
"""

import argparse
from pathlib import Path

import torch
import transformers
from servers import TEXT_MODEL

# Three layers in four have the gated delta rule, and the fourth has attention.
SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=True,
        **SIZES,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # A stream of parts of characters would be held back, or refused by llama.cpp. So those tokens never win.
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    is_part = torch.tensor(["\ufffd" in text for text in texts])
    model.get_input_embeddings().weight.data[is_part] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main()
