"""Generate text with GPT-2, or fine-tune it, on any number of ranks.

shardwise run -n 2 -m shardwise.examples.gpt2 generate "The meaning of life is"
shardwise run -n 4 -m shardwise.examples.gpt2 finetune book.txt --tp 2 --checkpoint run
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any

import numpy as np

import shardwise as sw
from shardwise import DistTensor, ProcessMesh, nn
from shardwise.examples.language.command import main
from shardwise.examples.language.decoder import Config, Decoder, Source
from shardwise.examples.language.pretrained import require_settings

_LAYERS = {
    "attention_norm": "ln_1",
    "attention.output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int, mesh: ProcessMesh, **options: Any) -> None:
        self.up = nn.Linear(width, hidden, mesh, **options)
        self.down = nn.Linear(hidden, width, mesh, **options)

    def forward(self, x: DistTensor) -> DistTensor:
        return self.down(sw.gelu(self.up(x), approximate=True))


class GPT2(Decoder):
    model_type, default_model, prefix = "gpt2", "distilbert/distilgpt2", "transformer."
    norm_layer, mlp_layer, has_bias = nn.LayerNorm, MLP, True

    @staticmethod
    def read_config(published: Mapping[str, Any]) -> Config:
        require_settings(
            published,
            activation_function="gelu_new",
            scale_attn_weights=True,
            scale_attn_by_inverse_layer_idx=False,
            tie_word_embeddings=True,
        )
        return Config(
            vocabulary=published["vocab_size"],
            width=published["n_embd"],
            layers=published["n_layer"],
            heads=published["n_head"],
            hidden=published.get("n_inner") or 4 * published["n_embd"],
            context=published["n_positions"],
            eps=published.get("layer_norm_epsilon", 1e-5),
            embedding_dropout=published.get("embd_pdrop", 0.1),
            attention_dropout=published.get("attn_pdrop", 0.1),
            residual_dropout=published.get("resid_pdrop", 0.1),
        )

    def sources(self) -> Iterator[Source]:
        width = self.config.width
        yield "tokens.weight", "wte.weight", DistTensor.detach
        yield "positions.weight", "wpe.weight", DistTensor.detach
        for kind in ("weight", "bias"):
            yield f"norm.{kind}", f"ln_f.{kind}", DistTensor.detach
            for block in range(self.config.layers):
                for ours, theirs in _LAYERS.items():
                    yield f"blocks.{block}.{ours}.{kind}", f"h.{block}.{theirs}.{kind}", DistTensor.detach
                # The published matrix has q, k and v side by side, so no even cut of it follows the heads.
                for third, ours in enumerate(("query", "key", "value")):
                    columns = itemgetter(np.s_[..., third * width : (third + 1) * width])
                    yield f"blocks.{block}.attention.{ours}.{kind}", f"h.{block}.attn.c_attn.{kind}", columns


if __name__ == "__main__":
    main(GPT2, __doc__)
