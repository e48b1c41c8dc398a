"""Generate text with GPT-2, or fine-tune it, on any number of ranks.

shardwise run -n 2 -m shardwise.examples.gpt2 generate "The meaning of life is"
shardwise run -n 4 -m shardwise.examples.gpt2 finetune book.txt --tp 2 --checkpoint run
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import shardwise as sw
from shardwise import DistTensor, ProcessMesh, nn
from shardwise.examples.language.command import main
from shardwise.examples.language.decoder import Config, Decoder, Source
from shardwise.examples.language.settings import require_settings

_LAYERS = {
    "ln_1": ["attention_norm"],
    # No even cut of the fused matrix follows the heads, so it is taken apart.
    "attn.c_attn": ["attention.query", "attention.key", "attention.value"],
    "attn.c_proj": ["attention.output"],
    "ln_2": ["mlp_norm"],
    "mlp.c_fc": ["mlp.up"],
    "mlp.c_proj": ["mlp.down"],
}


def _aliased(published: Mapping[str, Any], key: str, alias: str) -> Any:
    """Where both are given, transformers takes the name that all its models share."""
    return published.get(alias, published.get(key)) or published[key]


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int, mesh: ProcessMesh, **options: Any) -> None:
        self.up = nn.Linear(width, hidden, mesh, **options)
        self.down = nn.Linear(hidden, width, mesh, **options)

    def forward(self, x: DistTensor) -> DistTensor:
        return self.down(sw.gelu(self.up(x), approximate=True))


class GPT2(Decoder):
    model_type, default_model, prefix = "gpt2", "distilbert/distilgpt2", "transformer."
    norm_layer, mlp_layer, has_bias = nn.LayerNorm, MLP, True
    table = "wte.weight"
    inert_settings = (
        *("n_ctx", "n_special", "predict_special_tokens", "output_past", "reorder_and_upcast_attn"),
        *(f"summary_{key}" for key in ("type", "use_proj", "activation", "proj_to_labels", "first_dropout")),
        "add_cross_attention",
    )
    inert_tensors = (".attn.bias", ".attn.masked_bias")

    @staticmethod
    def read_config(published: Mapping[str, Any]) -> Config:
        require_settings(
            published,
            activation_function="gelu_new",
            scale_attn_weights=True,
            scale_attn_by_inverse_layer_idx=False,
        )
        width = _aliased(published, "n_embd", "hidden_size")
        return Config(
            vocabulary=published["vocab_size"],
            width=width,
            layers=_aliased(published, "n_layer", "num_hidden_layers"),
            heads=_aliased(published, "n_head", "num_attention_heads"),
            hidden=published.get("n_inner") or 4 * width,
            context=_aliased(published, "n_positions", "max_position_embeddings"),
            eps=published.get("layer_norm_epsilon", 1e-5),
            tied=published.get("tie_word_embeddings", True),
            embedding_dropout=published.get("embd_pdrop", 0.1),
            attention_dropout=published.get("attn_pdrop", 0.1),
            residual_dropout=published.get("resid_pdrop", 0.1),
        )

    def sources(self) -> Iterator[Source]:
        yield Source(self.table, ["tokens.weight"])
        yield Source("wpe.weight", ["positions.weight"])
        if not self.config.tied:
            yield Source("lm_head.weight", ["head.weight"])
        for kind in ("weight", "bias"):
            yield Source(f"ln_f.{kind}", [f"norm.{kind}"])
            for block in range(self.config.layers):
                for theirs, ours in _LAYERS.items():
                    yield Source(
                        f"h.{block}.{theirs}.{kind}", [f"blocks.{block}.{name}.{kind}" for name in ours]
                    )


if __name__ == "__main__":
    main(GPT2, __doc__)
