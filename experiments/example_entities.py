"""Why a tagger calls a word a person or a place: a path for each token, from one forward pass.

python -m experiments.example_entities [SENTENCE ...]
"""

import sys

from transformers import AutoModelForTokenClassification, AutoTokenizer

import effpath

NAME = "dslim/bert-base-NER"
model, tokenizer = AutoModelForTokenClassification.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
inputs = tokenizer(
    sys.argv[1:] or ["Charles Darwin sailed to Chile", "We flew to Darwin"], padding=True, return_tensors="pt"
)
names = [model.config.id2label[k] for k in range(model.config.num_labels)]

# The model's own tags stand in for labels here. -100 marks the tokens that are left out.
tags = model(**inputs).logits.argmax(2)
labels = tags.masked_fill((tags == names.index("O")) | (inputs["attention_mask"] == 0), -100)

paths = effpath.extract(model, inputs, task="tokens", positions=labels >= 0, against="rest")
for path in paths.annotate(class_names=names):
    words = inputs.tokens(path.id)
    print(f"{words[path.position]}: {path.explains}")
    print("  " + " ".join(f"{word}:{share:.0%}" for word, share in zip(words, path.input_map())))

classes = effpath.profile(
    model, [(inputs, labels)], task="tokens", against="rest", units=("weight", "channel"), class_names=names
)
print({name: int(count) for name, count in zip(classes.names, classes.samples) if count})
