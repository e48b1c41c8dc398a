"""What the GPT-2 and Llama examples share: the decoder, its layouts, generation and fine-tuning."""

from shardwise.examples.language.decoder import Block, Config, Decoder
from shardwise.examples.language.generation import generate
from shardwise.examples.language.layouts import spread
from shardwise.examples.language.pretrained import Tokenizer, export, load_pretrained
from shardwise.examples.language.training import resume, save_run, train_step

__all__ = [
    "Block",
    "Config",
    "Decoder",
    "Tokenizer",
    "export",
    "generate",
    "load_pretrained",
    "resume",
    "save_run",
    "spread",
    "train_step",
]
