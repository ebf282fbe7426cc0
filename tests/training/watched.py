"""Runs a training script, and writes down each batch that reaches the model.

Usage: watched.py FOLDER STOP SCRIPT ARGUMENTS... The process dies just before its forward pass number STOP.
"""

import json
import os
import runpy
import sys

import torch
from transformers import LlamaForCausalLM

from tests.training.inputs import predictions_in

folder, stop, *sys.argv = sys.argv[1:]
rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world_size > 1:
    # A file, because the usual TCP store listens on every interface.
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=world_size)
forward, passes = LlamaForCausalLM.__call__, 0


def watched(self, **options):
    global passes
    if self.training:
        if passes == int(stop):
            if world_size > 1:
                torch.distributed.barrier()  # so that the first rank has finished its checkpoint
            os._exit(9)
        passes += 1
        with open(f"{folder}/{rank}.jsonl", "a") as log:
            print(json.dumps(predictions_in(options)), file=log)
    return forward(self, **options)


LlamaForCausalLM.__call__ = watched
runpy.run_path(sys.argv[0], run_name="__main__")
