"""Tiny random models with a real tokenizer, saved as users save theirs."""

import torch
import transformers

from splitward.data.example import Example
from splitward.testing import BLOCKS, VOCABULARY, WIDTH, byte_tokenizer
from splitward.testing import random_examples as random_examples

_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": BLOCKS, "num_attention_heads": 4}
_GROUPED = _SIZES | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
FAMILIES = {
    "gpt2": {"n_embd": WIDTH, "n_layer": BLOCKS, "n_head": 4},
    "llama": _GROUPED,
    "qwen2": _GROUPED | _MIXED | {"use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 5},
    "gemma": _GROUPED,
    "gemma2": _GROUPED | _MIXED | {"attn_logit_softcapping": 0.05, "final_logit_softcapping": 2.0},
    "gemma3_text": _GROUPED | _MIXED,
    "gpt_neox": _SIZES | {"intermediate_size": 96},
}


def save_model(folder, family="llama", seed=0, **changes):
    special = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": VOCABULARY - 1}
    settings = FAMILIES[family] | special | {"vocab_size": VOCABULARY} | changes
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def opening_alike(count, opening, seed=0):
    """Records that start with the same `opening` tokens, of which the later ones are trained."""
    (first,) = random_examples(1, 99, opening, opening)
    return [
        Example(first.ids + each.ids, first.parts + each.parts, first.trained + each.trained)
        for each in random_examples(count, seed, 4, 12)
    ]
