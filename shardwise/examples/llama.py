"""Generate text with a Llama-style model, or fine-tune it, on any number of ranks.

shardwise run -n 2 -m shardwise.examples.llama generate --chat "What is the capital of France?"
shardwise run -n 4 -m shardwise.examples.llama finetune book.txt --fully-shard --checkpoint run
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import shardwise as sw
from shardwise import DistTensor, ProcessMesh, nn
from shardwise.errors import ArgumentError
from shardwise.examples.language.command import main
from shardwise.examples.language.decoder import Config, Decoder, Source
from shardwise.examples.language.settings import require_settings, warn_ignored

_LAYERS = {
    "input_layernorm": "attention_norm",
    "self_attn.q_proj": "attention.query",
    "self_attn.k_proj": "attention.key",
    "self_attn.v_proj": "attention.value",
    "self_attn.o_proj": "attention.output",
    "post_attention_layernorm": "mlp_norm",
    "mlp.gate_proj": "mlp.gate",
    "mlp.up_proj": "mlp.up",
    "mlp.down_proj": "mlp.down",
}


def _rotary_base(published: Mapping[str, Any]) -> float:
    """transformers has kept it in three places over the years, and reads them in this order."""
    scaling, parameters = published.get("rope_scaling"), published.get("rope_parameters")
    name, rotary = ("rope_scaling", scaling) if scaling else ("rope_parameters", parameters or {})
    if rotary.get("rope_type", rotary.get("type", None if scaling else "default")) != "default":
        raise ArgumentError(
            f"its {name} is {rotary!r}, but this example supports only the rope_type 'default'"
        )
    warn_ignored("config.json", name, rotary.keys() - {"rope_type", "type", "rope_theta"})
    base = rotary.get("rope_theta", published.get("rope_theta", 10000.0))
    if not isinstance(base, int | float) or not base > 0:
        raise ArgumentError(f"its rope_theta is {base!r}, which is not a positive number")
    return base


class GatedMLP(nn.Module):
    def __init__(self, width: int, hidden: int, mesh: ProcessMesh, **options: Any) -> None:
        self.gate = nn.Linear(width, hidden, mesh, bias=False, **options)
        self.up = nn.Linear(width, hidden, mesh, bias=False, **options)
        self.down = nn.Linear(hidden, width, mesh, bias=False, **options)

    def forward(self, x: DistTensor) -> DistTensor:
        return self.down(sw.silu(self.gate(x)) * self.up(x))


class Llama(Decoder):
    model_type, default_model, prefix = "llama", "HuggingFaceTB/SmolLM2-135M-Instruct", "model."
    norm_layer, mlp_layer, has_bias = nn.RMSNorm, GatedMLP, False
    table = "embed_tokens.weight"
    inert_settings = ("pretraining_tp", "is_llama_config", "rope_interleaved")
    inert_tensors = ("rotary_emb.inv_freq",)

    @staticmethod
    def read_config(published: Mapping[str, Any]) -> Config:
        require_settings(published, hidden_act="silu", attention_bias=False, mlp_bias=False)
        return Config(
            vocabulary=published["vocab_size"],
            width=published["hidden_size"],
            layers=published["num_hidden_layers"],
            heads=published["num_attention_heads"],
            hidden=published["intermediate_size"],
            context=published["max_position_embeddings"],
            kv_heads=published.get("num_key_value_heads"),
            head_size=published.get("head_dim"),
            rotary_base=_rotary_base(published),
            eps=published.get("rms_norm_eps", 1e-6),
            tied=published.get("tie_word_embeddings", False),
            attention_dropout=published.get("attention_dropout") or 0.0,
            padding_token=published.get("pad_token_id"),
        )

    def sources(self) -> Iterator[Source]:
        yield Source(self.table, ["tokens.weight"])
        yield Source("norm.weight", ["norm.weight"])
        if not self.config.tied:
            yield Source("lm_head.weight", ["head.weight"])
        for block in range(self.config.layers):
            for theirs, ours in _LAYERS.items():
                yield Source(
                    f"layers.{block}.{theirs}.weight", [f"blocks.{block}.{ours}.weight"], transposed=True
                )


if __name__ == "__main__":
    main(Llama, __doc__)
