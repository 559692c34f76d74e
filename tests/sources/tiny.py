"""Tiny language models and tokenizers, saved to the folder "model"."""

import pytest

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}


def saved(model, tokenizer, folder="model"):
    model.eval().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def byte_tokenizer():
    """A token for each byte. Its chat template ends in a line break, as those of most chat models do."""
    pieces = ["<|endoftext|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = transformers.GPT2Tokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[])
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}{{ 'A:\\n' }}{% endif %}"
    )
    return tokenizer


def gpt2(head="GPT2LMHeadModel", **settings):
    ends = {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=257, **ends, **settings)
    return saved(getattr(transformers, head)(config), byte_tokenizer())


def llama(**settings):
    """Its SentencePiece vocabulary has "M" at the start of a word, inside one, and as a byte."""
    tokens = [
        "<unk>",
        "<s>",
        "</s>",
        "▁",
        "M",
        "J",
        "a",
        "▁M",
        "▁J",
        "▁a",
        "<0x4D>",
        "<0xC3>",
        "<0xBC>",
        "<0x0A>",
    ]
    tokenizer = transformers.LlamaTokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[("▁", "M"), ("▁", "J"), ("▁", "a")],
        add_bos_token=True,
    )
    tokenizer.chat_template = "{{ bos_token }}{% for each in messages %}{{ each.content }}{% endfor %}"
    config = transformers.LlamaConfig(**SIZES, vocab_size=len(tokens), **settings)
    return saved(transformers.LlamaForCausalLM(config), tokenizer)
