"""Writes recorded.json for the tests here. Needs torch: python -m tests.torch_numbers.record"""

import json
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from tests.torch_numbers import cases


def loss(options):
    logits = torch.tensor(cases.LOGITS, requires_grad=True)
    if "weight" in options:
        options = options | {"weight": torch.tensor(options["weight"])}
    value = torch.nn.functional.cross_entropy(logits, torch.tensor(cases.LABELS), **options)
    value.sum().backward()
    return {"loss": value.tolist(), "gradient": logits.grad.tolist()}


def trained(name):
    params = [torch.tensor(array, requires_grad=True) for array in cases.PARAMS]
    optimizer = cases.optimizer(torch.optim, name, params)
    for _ in range(cases.STEPS):
        cases.step(optimizer, params)
    return [param.tolist() for param in params]


def compressed(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    layer = torch.nn.Linear(cases.INPUTS.shape[1], cases.SLOPES.shape[1], bias=False)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    model.register_comm_hook(None, fp16_compress_hook)
    inputs, slopes = (torch.tensor(array).chunk(2)[rank] for array in (cases.INPUTS, cases.SLOPES))
    (model(inputs) * slopes).mean().backward()
    with open(f"{folder}/{rank}", "w") as file:
        json.dump(layer.weight.grad.T.tolist(), file)
    dist.destroy_process_group()


def main():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(compressed, (folder,), 2, start_method="fork")
        with open(f"{folder}/0") as file:
            recorded = {"torch": torch.__version__, "float16 reduction": json.load(file)}
    recorded |= {name: loss(options) for name, options in cases.LOSSES.items()}
    recorded |= {name: trained(name) for name in cases.GROUPS}
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in recorded.items()]
    cases.RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
