"""The language-model examples on real weights, beside Hugging Face transformers and torch.

    python -m benchmarks.real_models [gpt2] [llama]

Prints a Markdown table for each model, and fails if a difference is above 1e-3 or a greedy token differs.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import shardwise as sw
from shardwise.examples import language
from shardwise.examples.gpt2 import GPT2
from shardwise.examples.language.pretrained import model_folder
from shardwise.examples.llama import Llama

FAMILIES = {"gpt2": GPT2, "llama": Llama}
PROMPT = "The quick brown fox jumps over the lazy dog, and then"
NEW_TOKENS, STEPS, BATCH, LENGTH, LR, TOLERANCE = 16, 10, 4, 12, 5e-5, 1e-3
DIMS = ("pp", "dp", "tp")

PLANS = {
    "one rank": ((1, 1, 1), {}),
    "data": ((1, 2, 1), {}),
    "tensor": ((1, 1, 3), {}),
    "sequence": ((1, 1, 2), {"sequence_parallel": True}),
    "fully sharded": ((1, 2, 1), {"fully_sharded": True}),
    "pipeline": ((2, 1, 1), {}),
    "fully sharded, sequence, recomputed": ((1, 2, 2), {"fully_sharded": True, "sequence_parallel": True}),
}


def record_reference(kind: str, path: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    name = FAMILIES[kind].default_model
    tokenizer = language.Tokenizer(name)
    prompt = tokenizer.encode(PROMPT)
    batches = np.array(tokenizer.encode(topics["assignment"])[: STEPS * BATCH * (LENGTH + 1)])
    batches = batches.reshape(STEPS, BATCH, LENGTH + 1)
    # In evaluation mode, so without dropout: no two libraries draw the same masks.
    model = AutoModelForCausalLM.from_pretrained(model_folder(name), dtype=torch.float32).eval()
    with torch.no_grad():
        ids = torch.tensor([prompt])
        logits = model(ids).logits.numpy()
        text = model.generate(ids, do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=None)[0]
    optimizer, losses = torch.optim.AdamW(model.parameters(), LR), []
    for batch in torch.tensor(batches):
        loss = torch.nn.functional.cross_entropy(
            model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten()
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    np.savez(
        path, prompt=prompt, batches=batches, logits=logits, text=text[len(prompt) :].numpy(), losses=losses
    )
    print(f"\n{name}: {tokenizer.decode(text.tolist())!r}; loss {losses[0]:.4f} to {losses[-1]:.4f}\n")


def compare(kind: str, plan: str, path: Path) -> None:
    """Runs on every rank."""
    (shape, options), family, expected = PLANS[plan], FAMILIES[kind], np.load(path)
    mesh = sw.init_mesh(shape, DIMS)
    model = language.load_pretrained(family, family.default_model, mesh, dropout=0.0, **options)
    model.config, model.recomputes = replace(model.config, end_tokens=()), "recomputed" in plan
    with sw.no_grad():
        logits = np.abs(model(expected["prompt"][None]).numpy(everywhere=True) - expected["logits"]).max()
    same = list(language.generate(model, expected["prompt"], NEW_TOKENS)) == expected["text"].tolist()
    optimizer = sw.optim.AdamW(model.parameters(), LR)
    losses = [
        language.train_step(model, optimizer, batch, micro_batches=shape[0]).numpy(everywhere=True)
        for batch in expected["batches"]
    ]
    loss = np.abs(losses / expected["losses"] - 1).max()
    if sw.rank() == 0:
        text = "same" if same else "DIFFERENT"
        print(f"| {plan} | {mesh.size()} | {logits:.1e} | {text} | {loss:.1e} |", flush=True)
    if not (logits <= TOLERANCE and same and loss <= TOLERANCE):
        sys.exit(f"{kind} differs from transformers under the plan {plan!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(FAMILIES), metavar="gpt2|llama")
    parser.add_argument("--plan", choices=PLANS, action="append", help="only this one; may be repeated")
    parser.add_argument("--against", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(FAMILIES):
        parser.error(f"there is no model {min(unknown)!r}")
    if options.against:
        compare(options.kinds[0], options.plan[0], options.against)
        return
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        for kind in options.kinds:
            record_reference(kind, path := Path(folder, f"{kind}.npz"))
            print(
                "| parallelism | ranks | logits | greedy text | losses |\n| --- | --- | --- | --- | --- |",
                flush=True,
            )
            for plan in options.plan or PLANS:
                launch = [sys.executable, "-m", "shardwise", "run", "-n", str(np.prod(PLANS[plan][0]))]
                job = ["-m", "benchmarks.real_models", kind, "--plan", plan, "--against", str(path)]
                failed |= subprocess.run([*launch, *job], check=False).returncode != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
