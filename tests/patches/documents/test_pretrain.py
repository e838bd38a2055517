"""Through the entry script, whose middle stages read no data."""

import re
import resource
from functools import partial

import pytest
import torch

from mindspeed_ext.patches import release
from tests.checkpoints.loop import NO_DROPOUT, assert_close, pretrain, wrap
from tests.patches.context_parallel.test_pretrain import _use_chats, corpus  # noqa: F401
from tests.ranks import run_ranks
from tests.training.launch import (
    CHECKOUT,
    EXAMPLE,
    LLAMA,
    SCRIPT,
    arguments,
    losses,
    needs_script,
    under_torchrun,
)

pytestmark = needs_script
slow = pytest.mark.slow

SHORT = f"{NO_DROPOUT} --train-iters 2 --eval-iters 1 --init-method-std 0.3"
RESET = "--reset-attention-mask"
PP2, PP3 = "--pipeline-model-parallel-size 2", "--pipeline-model-parallel-size 3"
VIRTUAL = f"{PP2} --num-layers-per-virtual-pipeline-stage 1"
TP2, CP2 = "--tensor-model-parallel-size 2", "--context-parallel-size 2"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
_DATASETS = "megatron.core.datasets.gpt_dataset"


def _stock_mask():
    """Megatron's loader builds its own mask of documents, for a job without the flag."""

    def reset(original, data, eod, positions, _, loss, create):
        return original(data, eod, positions, True, loss, True)

    def item(original, dataset, index):
        dataset.masks_and_position_ids_are_cacheable = False
        return original(dataset, index)

    wrap(f"{_DATASETS}._get_ltor_masks_and_position_ids", reset)
    wrap(f"{_DATASETS}.GPTDataset.__getitem__", item)


def _pad_with_eod(then=None):
    def build(original, dataset, *args, **kwargs):
        original(dataset, *args, **kwargs)
        dataset._pad_token_id = dataset.config.tokenizer.eod

    wrap(f"{_DATASETS}.GPTDataset.__init__", build)
    if then:
        then()


def _validation_loss(run):
    return float(re.findall(r"validation set.* lm loss value: (\S+)", run[-1].log)[0])


def _assert_close(actual, expected):
    assert_close(actual, expected)
    assert _validation_loss(actual) == pytest.approx(_validation_loss(expected), rel=1e-5)


@pytest.mark.parametrize(
    ("model", "layout", "world_size"),
    [
        (f"{LLAMA} --num-layers 3", f"{PP3} --no-create-attention-mask-in-dataloader", 3),
        pytest.param("--reset-position-ids --eod-mask-loss", f"{VIRTUAL} {TP2}", 4, marks=slow),
        pytest.param(f"{LLAMA} --mtp-num-layers 1", f"{PP2} {RECOMPUTE}", 2, marks=slow),
        pytest.param(LLAMA, f"{VIRTUAL} {CP2} --num-workers 1", 4, marks=slow),
    ],
    ids=["pp", "vpp-tp-positions", "mtp-recompute", "vpp-cp"],
)
def test_matches_megatrons_mask(tmp_path, corpus, model, layout, world_size):  # noqa: F811
    flags = f"{SHORT} {model}"
    expected = pretrain(tmp_path / "one", corpus, f"{flags} --optimization-level 0", 1, _stock_mask)
    actual = pretrain(tmp_path / "many", corpus, f"{flags} {RESET} {layout}", world_size)
    _assert_close(actual, expected)


@slow
def test_documents_that_end_in_the_padding_token(tmp_path, corpus):  # noqa: F811
    masked = partial(_pad_with_eod, _stock_mask)
    expected = pretrain(tmp_path / "mask", corpus, f"{SHORT} --optimization-level 0", 1, masked)
    actual = pretrain(tmp_path / "bounds", corpus, f"{SHORT} {RESET} {PP2}", 2, _pad_with_eod)
    _assert_close(actual, expected)


@pytest.mark.skipif(not (CHECKOUT and release.at_least("0.16")), reason="needs a script with --sft")
@pytest.mark.parametrize(
    ("layout", "check"), [(TP2, _assert_close), (CP2, assert_close)], ids=["tp", "cp"]
)
def test_packed_fine_tuning_reaches_every_stage(tmp_path, corpus, layout, check):  # noqa: F811
    flags = f"{SHORT} {LLAMA} --sft --micro-batch-size 1"
    expected = pretrain(tmp_path / "one", corpus, flags, setup=_use_chats)
    actual = pretrain(tmp_path / "many", corpus, f"{flags} {VIRTUAL} {layout}", 4, _use_chats)
    check(actual, expected)


@pytest.mark.skipif(not (CHECKOUT and release.at_least("0.19")), reason="needs a script with it")
def test_inter_document_masking_reaches_every_stage(tmp_path, corpus):  # noqa: F811
    flags = f"{SHORT} {LLAMA} --num-layers 3 --dataloader-inter-document-masking"
    flags += " --micro-batch-size 1"
    expected = pretrain(tmp_path / "one", corpus, flags)
    _assert_close(pretrain(tmp_path / "many", corpus, f"{flags} {PP3}", 3), expected)


def _write_long(prefix):
    """Documents of 50 to 450 tokens. By release, 98 or 99 ends them."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    torch.manual_seed(0)
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for length in torch.randint(50, 450, [1200]).tolist():
        builder.add_item(torch.cat([torch.randint(98, [length]), torch.tensor([98, 99])]))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


def _report_growth():
    """Log how far the step raises the resident peak. An s x s tensor fails to allocate."""

    def kilobytes(name):
        with open("/proc/self/status") as status:
            return int(re.search(rf"{name}:\s+(\d+)", status.read())[1])

    def step(original, *args, **kwargs):
        limit = kilobytes("VmData") * 1024 + 2**31
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        before, result = kilobytes("VmRSS"), original(*args, **kwargs)
        print("grew by", kilobytes("VmHWM") - before, flush=True)
        return result

    wrap("megatron.training.training.train_step", step)


@slow
def test_memory_is_linear_in_the_sequence(tmp_path):
    run_ranks(_write_long, 1, tmp_path / "long")

    def growth(length, layout, world_size):
        flags = f"""{LLAMA} {NO_DROPOUT} {RESET} --reset-position-ids {layout} --vocab-size 99
            --num-layers 2 --train-iters 1 --micro-batch-size 1 --global-batch-size 1 --split 1,0,0
            --seq-length {length} --max-position-embeddings {length}"""
        run = pretrain(tmp_path / "run", tmp_path / "long", flags, world_size, _report_growth)
        return max(int(re.search(r"grew by (\d+)", rank.log)[1]) for rank in run)

    for layout in (PP2, CP2):
        short, long = growth(2**15, layout, 2), growth(2**17, layout, 2)
        assert long < 6 * short  # 4 if linear, 16 if quadratic


@slow
@pytest.mark.skipif(not (CHECKOUT and release.at_least("0.16")), reason="needs a script with plans")
@pytest.mark.parametrize(("flag", "setup"), [(RESET, None), ("--sft", _use_chats)])
def test_overlapped_experts_keep_documents_apart(tmp_path, corpus, flag, setup):  # noqa: F811
    flags = (
        f"{SHORT} {LLAMA} {flag} --micro-batch-size 1 --bf16 --num-experts 2 --moe-router-topk 2"
    )
    flags += " --moe-token-dispatcher-type alltoall --expert-model-parallel-size 2"
    expected = pretrain(tmp_path / "plain", corpus, flags, 2, setup)
    flags += " --overlap-moe-expert-parallel-comm"
    assert_close(pretrain(tmp_path / "overlap", corpus, flags, 2, setup), expected, 1e-3)


@slow
@pytest.mark.skipif(not (CHECKOUT and release.at_least("0.16")), reason="needs a script with plans")
def test_overlapped_experts_may_get_no_token(tmp_path, corpus):  # noqa: F811
    flags = f"""{SHORT} {LLAMA} --micro-batch-size 1 --bf16 --num-experts 4 --moe-router-topk 1
        --moe-router-pre-softmax --moe-token-dispatcher-type alltoall --train-iters 6
        --expert-model-parallel-size 2"""
    expected = pretrain(tmp_path / "plain", corpus, flags, 2)
    flags += " --overlap-moe-expert-parallel-comm"
    assert_close(pretrain(tmp_path / "overlap", corpus, flags, 2), expected, 1e-2)


_PADS_WITH_EOD = """
import multiprocessing, runpy, sys
sys.path.append({root!r})
from tests.patches.documents.test_pretrain import _pad_with_eod
if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver", force=True)
    _pad_with_eod()
    runpy.run_path({script!r}, run_name="__main__")
"""


@slow
@pytest.mark.skipif(bool(CHECKOUT), reason="it starts our own script")
def test_workers_that_are_not_forked_find_the_documents(tmp_path, corpus):  # noqa: F811
    """Python 3.14 starts them from a server, without this job's settings."""
    script = tmp_path / "script.py"
    script.write_text(_PADS_WITH_EOD.format(script=str(SCRIPT), root=str(EXAMPLE.parents[1])))
    flags = f"{SHORT} {RESET} --vocab-size 500 --train-iters 1 --eval-iters 0 --num-layers 1"
    runs = [
        under_torchrun(tmp_path, 1, "-m", "mindspeed_ext.run", script, *arguments(corpus, workers))
        for workers in (flags, f"{flags} --num-workers 1")
    ]
    assert losses(runs[0].stdout) == losses(runs[1].stdout) != [], runs[1].stdout
