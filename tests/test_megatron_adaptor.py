"""The import line, in new interpreters."""

import os
import subprocess
import sys
import textwrap

import pytest

from mindspeed_ext.local_ranks import loopback_environment
from tests.ranks import RankError, run_ranks


def python(*command, path=None, **env):
    if path:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(path), os.getenv("PYTHONPATH")]))
    command = [sys.executable, *(textwrap.dedent(str(part)) for part in command)]
    return subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)


@pytest.mark.lane
@pytest.mark.smoke
def test_every_patch_applies_without_triton_and_beside_a_broken_apex(tmp_path):
    for name in ("apex", "transformer_engine"):
        (tmp_path / f"{name}.py").write_text("raise RuntimeError('this build needs a GPU')")
    code = """
        import sys
        sys.modules["triton"] = None
        from mindspeed_ext.megatron_adaptor import patch_manager
        assert "megatron.core" not in sys.modules
        patch_manager.import_targets()
        import megatron.core.models.gpt.gpt_layer_specs
        assert sys.modules["triton"] is None
        print(*sorted({patch_manager.state(patch).name for patch in patch_manager.patches}))
    """
    result = python("-c", code, path=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "ACTIVE" in result.stdout
    assert "WAITING" not in result.stdout


def test_an_unknown_device_is_refused():
    result = python("-c", "import mindspeed_ext.megatron_adaptor", MINDSPEED_EXT_DEVICE="gpu")
    assert "MINDSPEED_EXT_DEVICE='gpu' names no device; use one of npu, cpu, cuda" in result.stderr


def test_cuda_without_a_gpu_is_refused():
    env = {"MINDSPEED_EXT_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""}
    result = python("-c", "import mindspeed_ext.megatron_adaptor", **env)
    assert "the device is cuda, but torch" in result.stderr


def test_run_patches_an_unedited_script_and_keeps_its_arguments_and_folder(tmp_path):
    (tmp_path / "sibling.py").write_text("import torch\nx = torch.ones(1, device='cuda')")
    script = tmp_path / "my script.py"
    script.write_text("import sys, sibling\nprint(__name__, sys.argv[1:], sibling.x)\nsys.exit(3)")
    result = python("-m", "mindspeed_ext.run", script, "--help", "a b")
    assert (result.returncode, result.stdout) == (3, "__main__ ['--help', 'a b'] tensor([1.])\n")
    assert "there is no script gone.py" in python("-m", "mindspeed_ext.run", "gone.py").stderr


def test_a_process_that_the_script_spawns_is_patched_too(tmp_path):
    code = """
        import multiprocessing, torch
        def name():
            return torch.ones(1).type()
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(name))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(code))
    result = python("-m", "mindspeed_ext.run", tmp_path / "script.py")
    assert result.stdout == "torch.cuda.FloatTensor\n", result.stderr


def test_another_package_adds_a_feature(tmp_path):
    (tmp_path / "loud-1.0.dist-info").mkdir()
    (tmp_path / "loud-1.0.dist-info" / "METADATA").write_text("Name: loud\nVersion: 1.0\n")
    entry = "[mindspeed_ext.features]\nloud = loud:Loud\n"
    (tmp_path / "loud-1.0.dist-info" / "entry_points.txt").write_text(entry)
    feature = """
        from mindspeed_ext.errors import ConfigError
        from mindspeed_ext.features import Feature

        class Loud(Feature):
            name = "loud"

            def register_args(self, parser):
                parser.add_argument("--volume", type=int, default=0)

            def validate_args(self, args):
                if args.volume > 11:
                    raise ConfigError("--volume goes to 11")

            def register_patches(self, patch_manager, args):
                if args.volume and self.in_level(args):
                    shout = lambda original, text: original(text) + "!" * args.volume
                    patch_manager.register_patch("shlex.quote", shout, mode="wrap")
    """
    (tmp_path / "loud.py").write_text(textwrap.dedent(feature))
    code = """
        from shlex import quote
        from mindspeed_ext.megatron_adaptor import configure
        for flags in [{"volume": 2}, {"volume": 2}, {"volume": 2, "optimization_level": 1}, {}]:
            configure(**flags)
            print(quote("hi"))
        configure(volume=12)
    """
    result = python("-c", code, path=tmp_path)
    assert result.stdout.split() == ["hi!!", "hi!!", "hi", "hi"], result.stderr
    assert "ConfigError: --volume goes to 11" in result.stderr


def configure(flags):
    from mindspeed_ext import megatron_adaptor

    megatron_adaptor.configure(**flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"optimization_level": 5}, "--optimization-level is 5, not 0, 1 or 2"),
        ({"optimisation_level": 0}, "did you mean optimization_level"),
    ],
)
def test_configure_validates(flags, message):
    with pytest.raises(RankError, match=message):
        run_ranks(configure, 1, flags)


@pytest.mark.slow
def test_megatron_may_be_imported_first():
    pytest.importorskip("triton", reason="without it, recent releases cannot be imported alone")
    code = """
        import sys, torch
        from megatron.core.fusions.fused_bias_swiglu import swiglu
        from megatron.core.models.gpt import GPTModel, gpt_layer_specs
        from megatron.core.optimizer import get_megatron_optimizer
        assert hasattr(swiglu, "_torchdynamo_orig_callable")
        from megatron.core import parallel_state
        kept = {"initialize": parallel_state.initialize_model_parallel}
        sys.argv = []
        from mindspeed_ext.megatron_adaptor import repatch
        from mindspeed_ext.parity import Job, compare, trainer
        assert not hasattr(swiglu, "_torchdynamo_orig_callable")
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        repatch({"hccl_group_buffer": "tp:64"})
        kept["initialize"]()
        from mindspeed_ext.patches.process_groups import state
        assert state.current.config.hccl("tp")["hccl_buffer_size"] == 64
        parallel_state.destroy_model_parallel()
        job = Job(model={"num_moe_experts": 2, "bias_activation_fusion": True}, steps=1)
        oracle = trainer.train(job.oracle())
        parallel_state.destroy_model_parallel()
        print(compare(oracle, [trainer.train(job)]).failures(), dict(torch._dynamo.utils.counters))
    """
    result = python("-c", code, **loopback_environment())
    assert result.stdout.endswith("[] {}\n"), result.stdout + result.stderr
