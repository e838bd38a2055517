"""Through the entry script: its own cut of the batch, its rotary tables and its loss."""

import random

import pytest
import torch

from mindspeed_ext.patches import release
from tests.checkpoints.loop import NO_DROPOUT, assert_close, assert_identical, pretrain, wrap
from tests.ranks import RankError, run_ranks
from tests.training.launch import CHECKOUT, LLAMA, needs_script

pytestmark = needs_script

SHORT = f"{LLAMA} --num-layers 2 --train-iters 3 --global-batch-size 4 --eval-iters 1"
DOCUMENTS = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
CP2, CP4 = "--context-parallel-size 2", "--context-parallel-size 4"


def _write(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    torch.manual_seed(0)
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for _ in range(40):
        builder.add_item(torch.randint(490, 501, [100]))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """One token in 11 ends a document, whether the release counts 499 or 500 as that token."""
    prefix = tmp_path_factory.mktemp("corpus") / "tokens"
    run_ranks(_write, 1, prefix)
    return prefix


@pytest.mark.parametrize(
    ("model", "layout", "world_size"),
    [
        (DOCUMENTS, f"{CP2} --cp-comm-type p2p a2a", 2),
        pytest.param(
            "--calculate-per-token-loss --eod-mask-loss --mtp-num-layers 1",
            f"{CP4} --context-parallel-algo hybrid_cp_algo --ulysses-degree-in-cp 2 "
            "--use-cp-send-recv-overlap --optimization-level 0",
            4,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["documents", "hybrid"],
)
def test_matches_one_process(tmp_path, corpus, model, layout, world_size):
    flags = f"{SHORT} {NO_DROPOUT} {model}"
    expected = pretrain(tmp_path / "one", corpus, f"{flags} --optimization-level 0")
    assert_close(pretrain(tmp_path / "many", corpus, f"{flags} {layout}", world_size), expected)


class _Chats:
    """A tokenizer for the conversations of `_use_chats`. A quarter of each is a prompt."""

    eod, pad = 499, 0

    def tokenize_conversation(self, messages, **options):
        tokens = torch.tensor(messages[0]["content"])
        return tokens, tokens.masked_fill(torch.arange(len(tokens)) < len(tokens) // 4, -100)


def _use_chats():
    """Lengths are multiples of 4, so that Megatron packs alike with and without CP."""
    draw, target = random.Random(0), "megatron.training.datasets.sft_dataset.SFTDataset"

    def chat():
        return {"role": "system", "content": draw.choices(range(1, 99), k=draw.choice([4, 8, 12]))}

    def item(original, dataset, index):
        dataset.config.tokenizer = _Chats()
        return original(dataset, index)

    packs = [[chat(), chat()] for _ in range(40)]
    wrap(f"{target}.build_low_level_dataset", lambda original, *args: packs)
    wrap(f"{target}.__getitem__", item)


@pytest.mark.skipif(not (CHECKOUT and release.at_least("0.16")), reason="needs a script with --sft")
def test_packed_fine_tuning_matches_one_process(tmp_path, corpus):
    flags = f"{SHORT} {NO_DROPOUT} --sft --micro-batch-size 1"
    expected = pretrain(tmp_path / "one", corpus, flags, setup=_use_chats)
    assert_close(pretrain(tmp_path / "two", corpus, f"{flags} {CP2}", 2, _use_chats), expected)


@pytest.mark.slow
def test_with_dropout_recomputing_and_resuming_change_no_bit(tmp_path, corpus):
    flags = f"{SHORT} {CP2} --eval-iters 0"
    expected = pretrain(tmp_path / "plain", corpus, flags, 2)
    flags += " --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    flags += " --save saved --load saved --save-interval 2"
    pretrain(tmp_path / "again", corpus, f"{flags} --exit-interval 2", 2)
    assert_identical(pretrain(tmp_path / "again", corpus, flags, 2), expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seq-length 30", r"--seq-length 30 is not divisible by .* = 4 \(30 = 7 x 4 \+ 2\)"),
        ("--attention-backend unfused", "--attention-backend unfused: it needs unfused attention"),
    ],
)
def test_refused_before_training(tmp_path, corpus, flags, message):
    with pytest.raises(RankError, match=message):
        pretrain(tmp_path, corpus, f"{CP2} {flags}", 2)
