"""The command line of the language-model examples."""

from __future__ import annotations

import argparse
import hashlib
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import shardwise as sw
from shardwise.examples.common import add_device_option, fail, positive, read_text, say
from shardwise.examples.language.decoder import Decoder
from shardwise.examples.language.generation import generate
from shardwise.examples.language.pretrained import Tokenizer, export, load_pretrained
from shardwise.examples.language.training import resume, save_run, train_step


def parse_options(family: type[Decoder], description: str | None) -> argparse.Namespace:
    shared = argparse.ArgumentParser(add_help=False)
    add = shared.add_argument
    add("--model", default=family.default_model, help="a hub name or a folder (default: %(default)s)")
    add("--tp", type=positive, help="tensor-parallel ranks (default: all to generate, 1 to fine-tune)")
    add("--pp", type=positive, default=1, help="pipeline stages; the ranks left over are data parallel")
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="how weights are stored")
    add("--seed", type=int, default=0)
    add_device_option(shared)
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.set_defaults(cp=1, dropout=None, sequence_parallel=False, fully_shard=False)
    commands = parser.add_subparsers(dest="command", required=True)

    writing = commands.add_parser("generate", parents=[shared], help="continue a prompt")
    writing.set_defaults(run=write)
    add = writing.add_argument
    add("prompt")
    add("--tokens", type=positive, default=40, help="the most to add (default: %(default)s)")
    add("--temperature", type=float, default=0.0, help="0, the default, always takes the likeliest token")
    add("--chat", action="store_true", help="put the prompt as a question to a model tuned on ChatML")
    add("--checkpoint", type=Path, metavar="FOLDER", help="take the weights of this fine-tuning run")

    training = commands.add_parser("finetune", parents=[shared], help="train on a text file")
    training.set_defaults(run=finetune)
    add = training.add_argument
    add("text_file", type=Path, nargs="?", help="UTF-8 text (default: Python's language reference)")
    add("--checkpoint", type=Path, metavar="FOLDER", help="save here, and resume from here if it exists")
    add("--save-every", type=positive, default=50, metavar="STEPS")
    add("--steps", type=positive, default=100, help="the step to stop at (default: %(default)s)")
    add("--batch", type=positive, default=4, help="sequences a step (default: %(default)s)")
    add("--length", type=positive, default=128, help="tokens a sequence (default: %(default)s)")
    add("--micro-batches", type=positive, default=1, help="parts of a batch; a pipeline needs several")
    add("--lr", type=float, default=5e-5)
    add("--dropout", type=float, help="in place of the model's own rates")
    add("--cp", type=positive, default=1, help="context-parallel ranks, which split each sequence")
    add("--sequence-parallel", action="store_true", help="with --tp: split norms and residuals too")
    add("--fully-shard", action="store_true", help="split weights over the data- and context-parallel ranks")
    add("--recompute", action="store_true", help="keep only each block's input for backward")

    exporting = commands.add_parser("export", parents=[shared], help="turn a run into a Hugging Face folder")
    exporting.set_defaults(run=publish)
    exporting.add_argument("checkpoint", type=Path, help="the folder of a fine-tuning run")
    exporting.add_argument("destination", type=Path, help="a new folder")
    return parser.parse_args()


def build(family: type[Decoder], options: argparse.Namespace) -> Decoder:
    ranks = sw.world_size()
    tp = options.tp or (1 if options.run is finetune else max(1, ranks // options.pp))
    if ranks % (tp * options.pp):
        fail(f"--tp {tp} times --pp {options.pp} must divide the number of ranks, which is {ranks}")
    if (left := ranks // (tp * options.pp)) % options.cp:
        fail(f"--cp {options.cp} must divide the number of ranks that --tp and --pp leave, which is {left}")
    if options.sequence_parallel and tp == 1:
        fail("--sequence-parallel splits over the tensor-parallel ranks; give --tp 2 or more")
    mesh = sw.init_mesh((options.pp, -1, options.cp, tp), ("pp", "dp", "cp", "tp"))
    return load_pretrained(
        family,
        options.model,
        mesh,
        dropout=options.dropout,
        sequence_parallel=options.sequence_parallel,
        fully_sharded=options.fully_shard,
        dtype=sw.bfloat16 if options.dtype == "bfloat16" else np.float32,
        device=options.device,
        seed=options.seed,
    )


def write(family: type[Decoder], options: argparse.Namespace) -> None:
    tokenizer, prompt = Tokenizer(options.model), options.prompt
    if options.chat:
        if len(tokenizer.encode("<|im_start|>")) > len(tokenizer.encode("")) + 1:
            fail(f"{options.model} was not tuned on ChatML; leave --chat out")
        prompt = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    model = build(family, options)
    if options.checkpoint:
        resume(options.checkpoint, model)
    ids = tokenizer.encode(prompt)
    shown = len(tokenizer.decode(ids)) if options.chat else 0
    for token in generate(model, ids, options.tokens, temperature=options.temperature, seed=options.seed):
        ids.append(token)
        # A token can end in the middle of a character, which then waits for the next.
        text = tokenizer.decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")
        if sw.rank() == 0:
            print(text[shown:], end="", flush=True)
        shown = max(shown, len(text))
    say(tokenizer.decode(ids)[shown:])


def finetune(family: type[Decoder], options: argparse.Namespace) -> None:
    text, path = read_text(options.text_file), options.checkpoint
    ids = np.array(Tokenizer(options.model).encode(text))
    if len(ids) <= options.length:
        fail(f"the text has {len(ids)} tokens, too few for --length {options.length}; give a smaller one")
    model = build(family, options)
    model.recomputes = options.recompute
    optimizer = sw.optim.AdamW(model.named_parameters(), options.lr)
    data: dict[str, Any] = {
        name: getattr(options, name) for name in ("batch", "length", "micro_batches", "seed")
    }
    data["text"] = hashlib.sha256(text.encode()).hexdigest()
    done = 0
    if path and is_taken(path):
        progress = resume(path, model, optimizer)
        done, optimizer.lr = progress["step"], options.lr
        say(f"resuming from step {done} of {path}")
        if changed := [name for name in data if progress[name] != data[name]]:
            say(f"note: the saved run had another {' and '.join(changed)}, so its curve will differ")
    say(f"{len(ids):,} tokens of text, {sum(p.size for p in model.parameters()):,} parameters")

    windows = np.lib.stride_tricks.sliding_window_view(ids, options.length + 1)
    steps = range(done + 1, options.steps + 1)
    with noting_sigterm() if path else nullcontext(bool) as is_told_to_stop:
        for step in tqdm(
            steps, initial=done, total=max(done, options.steps), unit="step", disable=sw.rank() != 0
        ):
            # A batch depends on the step alone, so a resumed run sees the same ones.
            starts = np.random.default_rng([options.seed, step]).integers(len(windows), size=options.batch)
            loss = train_step(model, optimizer, windows[starts], micro_batches=options.micro_batches)
            value = float(loss.numpy(everywhere=True))
            if not np.isfinite(value):
                fail(f"the loss is {value} at step {step}, and nothing more was saved; try a smaller --lr")
            say(f"step {step:>5}  loss {value:.4f}")
            stops = is_told_to_stop()
            # Saving after the first step shows at once if the folder cannot be written.
            if path and (stops or step in (1, options.steps) or step % options.save_every == 0):
                save_run(path, model, optimizer, {"step": step, **data})
            if stops and step < options.steps:
                say(f"got SIGTERM, and saved step {step} in {path}; run the same command again to resume")
                sys.exit(128 + signal.SIGTERM)
    say(f"the run is in {path}" if path else "nothing was saved; give --checkpoint FOLDER to keep the result")


@contextmanager
def noting_sigterm() -> Iterator[Callable[[], bool]]:
    """A scheduler sends it before it kills a job. Gives a function that asks whether any rank has got it."""
    got = np.zeros((), bool)

    def has_any() -> bool:
        # It reaches the ranks at different times, and all must stop after the same step.
        return bool(sw.from_local(got.copy(), sw.init_mesh(), [sw.Partial("max")], shape=()))

    earlier = signal.signal(signal.SIGTERM, lambda *_: got.fill(True))
    try:
        yield has_any
    finally:
        signal.signal(signal.SIGTERM, earlier)


def publish(family: type[Decoder], options: argparse.Namespace) -> None:
    if is_taken(options.destination):
        fail(f"{options.destination} exists already; name a new folder")
    model = build(family, options)
    resume(options.checkpoint, model)
    export(model, options.model, options.destination)
    say(f"wrote {options.destination}")


def is_taken(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


def main(family: type[Decoder], description: str | None) -> None:
    options = parse_options(family, description)
    try:
        options.run(family, options)
    except ModuleNotFoundError as error:
        fail(f"{error.name} is not installed; install shardwise with the extra [examples]")
    except sw.ShardwiseError as error:
        fail(str(error))
