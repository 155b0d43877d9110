"""65,536 small problems on a GPU, forward and backward, beside the CPU and qpth: `python benchmarks/gpu.py`."""

import sys

import numpy as np
import torch
from common import median_times, print_header, print_row
from layers import with_box
from problems import random_rows

import safe_wrappers as sw


def job(forward, device, *arrays):
    inputs = [torch.tensor(array, device=device, requires_grad=True) for array in arrays]

    def run():
        answer = forward(*inputs)
        gradients = torch.autograd.grad(answer.square().sum(), inputs)
        torch.cuda.synchronize()
        return answer.detach(), gradients[0]

    return run


def ours(*problem):
    return sw.project(*problem, low=-1, high=1)


def qpth(action, A, b):
    from qpth.qp import QPFunction

    none = action.new_empty(0)
    return QPFunction(verbose=-1, check_Q_spd=False)(torch.eye(2).to(A), -action, A, b, none, none)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    print_header(torch.cuda.get_device_name(), "ms", "on the CPU", "qpth", "largest difference", "other statuses")
    for batch in (1024, 4096, 65_536):
        action, A, b = problem = random_rows(batch, 2, 8)
        jobs = {where: job(lambda *each: ours(*each).action, where, *problem) for where in ("cuda", "cpu")}
        jobs["qpth"] = job(qpth, "cuda", action, *with_box(A, b))
        [jobs["cuda"]() for _ in range(3)]  # compiles, and records the CUDA graphs
        error = max((there.cpu() - here).abs().max() for there, here in zip(jobs["cuda"](), jobs["cpu"](), strict=True))
        statuses = ours(*(torch.tensor(array, device="cuda") for array in problem)).status.cpu().numpy()
        times = (f"{1000 * seconds:.2f}" for seconds in median_times(jobs).values())
        print_row(f"batch {batch:,}", *times, f"{error:.0e}", np.count_nonzero(statuses != ours(*problem).status))
