"""Tiny transformers of many families, in float64 and without biases."""

import torch
import transformers

SIZES = dict(
    vocab_size=40,
    hidden_size=16,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=4,
    initializer_range=0.3,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    use_cache=False,
)
GROUPED = dict(num_key_value_heads=2)
T5 = dict(d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=4, decoder_start_token_id=0)
FAMILIES = {
    "llama": GROUPED,  # grouped queries, and the activation before its gate
    "phi3": GROUPED,  # the gate before its activation, from one fused projection
    "qwen3": GROUPED | dict(head_dim=4),  # norms of queries and keys
    "gemma2": GROUPED
    | dict(head_dim=4, final_logit_softcapping=3.0),  # norms after blocks, and capped logits
    "olmo": GROUPED,  # a layer norm without weights
    "cohere": GROUPED,  # a layer norm written by hand
    "nemotron": GROUPED | dict(head_dim=4),  # a squared ReLU
    "gpt2": {},  # a GELU written by hand
    "gpt_neox": {},  # attention and MLP side by side
    "opt": dict(ffn_dim=24, word_embed_proj_dim=16, init_std=0.3),  # tokens folded into the batch
    "mixtral": GROUPED | dict(num_local_experts=4),
    "qwen2_moe": GROUPED | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8),
    "t5": T5 | dict(feed_forward_proj="gated-gelu"),
    "bart": dict(
        decoder_layers=2, decoder_attention_heads=2, encoder_ffn_dim=24, decoder_ffn_dim=24, init_std=0.3
    ),
}
_POSITIONS = ("wpe", "embed_positions")


def build(family, attention="eager", biases=False, **more):
    sizes = {name: size for name, size in SIZES.items() if family != "t5" or "id" in name or "vocab" in name}
    config = transformers.AutoConfig.for_model(family, **sizes | FAMILIES[family])
    kind = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    if "expert" in "".join(FAMILIES[family]):
        more.setdefault("experts_implementation", "eager")
    model = kind.from_config(config, attn_implementation=attention, **more).double().eval()
    for name, parameter in model.named_parameters():
        if name.endswith(".bias") or any(each in name for each in _POSITIONS):
            parameter.data.normal_(0, 0.2 * biases)
        elif "norm" in name or "ln_" in name:
            parameter.data.uniform_(0.5, 1.5)
    return model


def prompts(model, samples=2, length=5):
    x = {"input_ids": torch.randint(3, 40, (samples, length))}
    if model.config.is_encoder_decoder:
        x["decoder_input_ids"] = torch.randint(3, 40, (samples, 3))
    return x
