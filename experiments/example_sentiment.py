"""Which tokens carry DistilBERT's verdict on a sentence.

python -m experiments.example_sentiment [SENTENCE ...]
"""

import sys

from transformers import AutoModelForSequenceClassification, AutoTokenizer

import effpath

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
model = AutoModelForSequenceClassification.from_pretrained(NAME)
sentences = sys.argv[1:] or ["A wonderful film.", "The plot is dull, and the ending takes far too long."]
inputs = AutoTokenizer.from_pretrained(NAME)(sentences, padding=True, return_tensors="pt")

for i, path in enumerate(effpath.extract(model, inputs)):
    print(f"{model.config.id2label[path.target]}: {path.size():,} synapses")
    print(" ".join(f"{token}:{share:.0%}" for token, share in zip(inputs.tokens(i), path.input_map())))
