"""Which checkpoint a folder gives, and which folders are fit for a first run."""

import pytest
import torch

from mindspeed_ext.checkpoints import sources, tracker
from mindspeed_ext.checkpoints.matching import compare
from mindspeed_ext.checkpoints.sources import Request
from mindspeed_ext.dist_train import checkpoints as sub_models
from mindspeed_ext.dist_train import config_file
from mindspeed_ext.errors import ConfigError
from tests.dist_train import configs

pytestmark = pytest.mark.lane


def fill(root, words):
    """`vit/4` is an iteration's folder, `vit/=4` its tracker, and any other word a file."""
    for word in words.split():
        parent, _, name = word.rpartition("/")
        path, text = root / word, ""
        if name.startswith("="):
            path, text = root / parent / tracker.NAME, name[1:]
        elif name.isdigit():
            path = tracker.folder(root / parent, int(name)) / "weights"
        elif name == "release":
            path /= "weights"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@pytest.mark.parametrize(
    "words",
    [
        "",
        "train.log tb/events.out.tfevents.1",
        "cache/a data.bin",
        "wgrads/2/a 0f-GPTDataset-train.npy",
    ],
)
def test_a_folder_with_only_the_jobs_own_files_is_a_first_run(tmp_path, words):
    fill(tmp_path, words)
    assert not sources.find(Request(tmp_path / "missing"))
    own = str(tmp_path / "cache"), str(tmp_path / "data")
    assert not sources.find(Request(tmp_path, own_paths=own))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("config.json model.safetensors", "is a Hugging Face model"),
        ("model.pt", "does hold .*model.pt"),
        ("run/=4 run/4", "does hold .*run/"),
        ("vit/=4 vit/4 gpt/=4 gpt/4 =", "should hold an iteration"),
        ("2 4", "iter_0000004 but no latest"),
        ("release", "release but no latest"),
        ("mp_rank_00/model_optim_rng.pt", "one iteration's folder"),
        (tracker.STATE_NAME, "is damaged"),
    ],
)
def test_anything_else_is_not(tmp_path, words, message):
    fill(tmp_path, words)
    with pytest.raises(ConfigError, match=message):
        sources.find(Request(tmp_path))


def test_a_file_or_a_broken_link_is_not_a_missing_folder(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    for name in ("file", "link", "file/run", "link/runs/run"):
        with pytest.raises(ConfigError, match="cannot read the folder"):
            sources.find(Request(tmp_path / name))


def test_the_tracker_that_users_edit_decides(tmp_path):
    fill(tmp_path, "2 4 6")
    torch.save({"step": torch.tensor(6)}, tmp_path / tracker.STATE_NAME)
    assert sources.find(Request(tmp_path)).iteration == 6
    fill(tmp_path, "=2")
    assert sources.find(Request(tmp_path)).iteration == 2
    assert sources.find(Request(tmp_path, step=4)).iteration == 4


def test_other_checkpoints_in_the_folder_do_not_block_a_restart_after_its_first_save(tmp_path):
    fill(tmp_path, "base/=4 base/4")
    tracker.prepare(tmp_path, writes_tracker=True)
    fill(tmp_path, "2")
    assert not sources.find(Request(tmp_path, own_paths=(str(tmp_path / "base"),)))


def start(tmp_path, models, save=None, **request):
    """By sub-model, the folder that it loads and the iteration at which it goes on."""
    config = config_file.read(configs.write(tmp_path, models))
    found = sub_models.find(Request(tmp_path / "run", **request), config)
    sub_models.check(found, config, save, strict=True)
    return [
        (source.folder.name, 0 if source.weights_only else source.iteration) if source else None
        for source in found.values()
    ]


FROZEN, RELEASE, FOURTH = "vit:1,frozen gpt:1", "vit/=release vit/release", "iter_0000004"


@pytest.mark.parametrize(
    ("words", "finetune", "expected"),
    [
        ("", False, [None, None]),
        (RELEASE, False, [("release", 0), None]),
        (f"{RELEASE} gpt/=4 gpt/4", False, [("release", 0), (FOURTH, 0)]),
        ("vit/=4 vit/4", True, [(FOURTH, 0), None]),
        ("=4 vit/=6 vit/4 vit/6 gpt/=4 gpt/4", False, [(FOURTH, 4)] * 2),
        ("=4 vit/=6 vit/4 vit/6 gpt/=4 gpt/4", True, [(FOURTH, 0)] * 2),
    ],
)
def test_sub_models_start_at_one_iteration(tmp_path, words, finetune, expected):
    fill(tmp_path / "run", words)
    assert start(tmp_path, FROZEN, weights_only=finetune) == expected


@pytest.mark.parametrize(
    ("before", "expected"), [("", [None, None]), (RELEASE, [("release", 0), None])]
)
@pytest.mark.parametrize("saved", ["vit/4", "vit/4 vit/=4 gpt/4", "vit/4 gpt/4 gpt/=4"])
def test_a_job_that_died_in_its_first_save_starts_as_it_did(tmp_path, before, saved, expected):
    fill(tmp_path / "run", before)
    tracker.prepare(tmp_path / "run", True, ["vit", "gpt"])
    fill(tmp_path / "run", saved)
    assert start(tmp_path, FROZEN, tmp_path / "run") == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("vit/=4 vit/4", "iter_0000004 but no latest.*'gpt' would then start from random"),
        ("vit/4", "iter_0000004 but no latest"),
        ("gpt/=4 gpt/4", "iter_0000004 but no latest"),
        ("=4 gpt/=4 gpt/4", "'vit'.*iter_0000004 is missing"),
        ("=4 4", "'vit'.*iter_0000004 is missing"),
        ("gpt/=release gpt/release", "'vit'.*frozen, and .*vit holds no checkpoint"),
        (f"{RELEASE} gpt/=4 gpt/4", "'gpt'.*would overwrite it"),
        ("vision/=release vision/release", "does hold .*vision"),
        ("=4 vit/4 gpt/4 audio/4", "the job lacks the sub-model .*audio"),
    ],
)
def test_no_sub_model_is_left_out_or_overwritten(tmp_path, words, message):
    fill(tmp_path / "run", words)
    with pytest.raises(ConfigError, match=message):
        start(tmp_path, FROZEN, tmp_path / "run")


def test_advice_never_hides_that_weights_stay_random():
    a, b = {"a": (2,)}, {"b": (2,)}
    assert "random" in compare(a | b, a).advice
    assert "To drop" in compare(a, a | b).advice
    assert "--" not in compare(a, b).advice + compare(a, {"a": (3,)}).advice
    assert not compare(a, a | {"a._extra_state": ()})
