"""Why a language model's two likeliest next tokens, rather than all others.

python -m experiments.example_next_token [PROMPT]
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import effpath

NAME = "distilbert/distilgpt2"
model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
inputs = tokenizer(sys.argv[1:2] or ["The president of the United"], return_tensors="pt")

# All of GPT-2's logits share one large part, so without a contrast every token has much the same path.
(first,), (second,) = effpath.extract(model, inputs, task="next-token", rank=(1, 2), against="rest")

words = [tokenizer.decode(token) for token in inputs["input_ids"][0]]
for path in (first, second):
    print(f"{tokenizer.decode(path.target)!r}: {path.size():,} synapses")
    print(" ".join(f"{word.strip()}:{share:.0%}" for word, share in zip(words, path.input_map())))
print(f"Jaccard index of their weights: {first.jaccard(second, unit='weight'):.2f}")
