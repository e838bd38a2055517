"""Run the demo under torchrun, through `pretrain_gpt.py`, and follow its log."""

import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections import deque
from collections.abc import Callable
from pathlib import Path

from mindspeed_ext.demo import corpus, job
from mindspeed_ext.local_ranks import RankError, loopback_environment, torchrun
from mindspeed_ext.utils.flags import flag

_LOSS = re.compile(r"iteration +\d+/.* lm loss: (\S+)")


def flags(data: Path, steps: int, ranks: int) -> list[str]:
    values = {
        **job.MODEL,
        "num_experts": job.EXPERTS,
        "expert_model_parallel_size": ranks,
        "position_embedding_type": "rope",
        "seq_length": job.SEQ_LENGTH,
        "max_position_embeddings": job.SEQ_LENGTH,
        "micro_batch_size": job.MICRO_BATCH_SIZE,
        "lr": job.LEARNING_RATE,
        "train_iters": steps,
        "tokenizer_type": "NullTokenizer",
        "vocab_size": corpus.VOCAB_SIZE,
        "data_path": data,
        "split": "1,0,0",
        "eval_iters": 0,
        "eval_interval": steps + 1,
        "log_interval": 1,
        "num_workers": 0,
    }
    switches = ["--swiglu", "--group-query-attention", "--disable-bias-linear"]
    return [*switches, *(f"{flag(name)}={value}" for name, value in values.items())]


def train(text: bytes, steps: int, ranks: int, report: Callable[[float], None]) -> None:
    script = Path(__file__).with_name("pretrain_gpt.py")
    environment = {"OMP_NUM_THREADS": "1", **os.environ, **loopback_environment()}
    last_lines: deque[str] = deque(maxlen=80)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "text")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Megatron lists the NVIDIA libraries that it misses
            corpus.write_indexed(text, data)
        command = [*torchrun(ranks), str(script), *flags(data, steps, ranks)]
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            assert process.stdout is not None
            try:
                for line in process.stdout:
                    last_lines.append(line)
                    if found := _LOSS.search(line):
                        report(float(found[1]))
            except BaseException:
                process.terminate()
                raise
    if process.returncode:
        sys.stderr.writelines(last_lines)
        raise RankError(f"training ended with status {process.returncode}; its log ends as above")
