"""Tokens each second of a language model under transformers' tensor parallelism, on CPU ranks: topocomm against gloo.

It needs `pip install transformers`. Jobs with and without TOPOCOMM=1 take turns, and must give the same tokens.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from statistics import median

from bench.timing import machine
from topocomm.bootstrap import launch_env


def _generate(name: str, tokens: int) -> None:
    import torch
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.distributed import DistributedConfig

    dist.init_process_group("gloo")
    parallel = DistributedConfig(tp_size=dist.get_world_size())
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, distributed_config=parallel, use_kernels=False
    )
    prompt = AutoTokenizer.from_pretrained(name)("A reduction tree is", return_tensors="pt")
    for count in (2, tokens):
        started = time.perf_counter()
        output = model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
    if dist.get_rank() == 0:
        print(json.dumps([tokens / (time.perf_counter() - started), output[0].tolist()]))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=3, help="must divide the model's heads")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if launch_env.current() is not None:
        return _generate(given.model, given.tokens)
    launch = [sys.executable, "-m", "topocomm", "launch", "-n", str(given.ranks), "--", sys.executable, "-m"]
    rates, outputs = {"topocomm": list[float](), "gloo": list[float]()}, set[str]()
    for name in [*rates] * given.rounds:
        variables = {"TOPOCOMM": str(int(name == "topocomm")), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        command = [*launch, "bench.tensor_parallel", *sys.argv[1:]]
        printed = subprocess.check_output(command, env=os.environ | variables, timeout=1800)
        rate, output = json.loads(printed.splitlines()[-1])
        rates[name].append(rate)
        outputs.add(str(output))
    ours, theirs = map(median, rates.values())
    print(f"Measured on {machine()}: {given.ranks} ranks, {given.model}, float32, medians of {given.rounds} jobs")
    print(f"Tokens each second: topocomm {ours:.1f}, gloo {theirs:.1f} ({ours / theirs:.2f}x)")
    return None if len(outputs) == 1 else sys.exit("The jobs gave different tokens.")


if __name__ == "__main__":
    main()
