import ast
import json
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import explain, inductor_config
from inductor_ext.calibrate.forms import FORMS
from inductor_ext.codegen import traits
from inductor_ext.codegen.strategies import STRATEGIES
from inductor_ext.dry_run import fake_gpu
from inductor_ext.errors import ProfileWarning
from inductor_ext.runtime import profile
from inductor_ext.runtime.devices import gpu_target, named_target
from inductor_ext.runtime.traits import TRAITS
from schedules.target import target_named
from tests.support.harness import check, meta, randn, weight

SAVED = json.loads((Path(__file__).parents[1] / "data" / "profile-1.json").read_text())
GPU = SAVED["machine"]["gpu"]
ALL = {"claim": "all"}


@pytest.fixture
def save(tmp_path, monkeypatch):
    def save(text=None, machine=(), **fields):
        here = vars(profile.machine_with(GPU)) | dict(machine)
        path.write_text(text or json.dumps(SAVED | {"machine": here} | fields))
        return path

    monkeypatch.setenv(profile.VARIABLE, str(path := tmp_path / "profile.json"))
    return save


def barring(*traits):
    return {"forms": {"a form": {"outcome": "failed", "traits": traits}}, "trusted": []}


def on_the_gpu():
    with fake_gpu.believing_in(replace(target_named("h100").chip, name=GPU)):
        return gpu_target(fake_gpu.CUDA)


def test_format_1_is_read_whole(save):
    save()
    for target in (named_target("h100"), on_the_gpu()):
        assert (target.rates.launch_us, target.trusts("ring")) == (3, True)
        assert target.calibration.barred == (("peeled",),)


def test_it_is_found_in_the_cache_folder(save, tmp_path, monkeypatch):
    saved = profile.read(save())
    monkeypatch.delenv(profile.VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert on_the_gpu().calibration is None
    (tmp_path / "inductor_ext").mkdir()
    profile.write(saved, profile.path_for(GPU))
    assert [each.name for each in (tmp_path / "inductor_ext").iterdir()] == ["nvidia-h100-80gb-hbm3.json"]
    assert on_the_gpu().calibration == saved.calibration


def test_a_file_saved_by_an_editor_with_a_bom_reads_alike(save):
    path = save()
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert on_the_gpu().rates.launch_us == 3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"text": '{"format": 1, "mach'}, "is damaged"),
        ({"text": "[" * 100_000}, "is damaged"),
        ({"text": "[]"}, "names no format"),
        ({"format": 2}, "the newer format 2"),
        ({"constants": {"launch_us": -1}}, "launch_us: should be greater than 0"),
        ({"constants": {"lunch_us": 1}}, "did you mean launch_us"),
        (barring("peled"), "'peled' is no trait; did you mean 'peeled'"),
        ({"trusted": ["rings"]}, "trusted.0"),
        ({"machine": {"gpu": "NVIDIA A100"}}, "made for gpu NVIDIA A100, not NVIDIA H100"),
        ({"machine": {"driver": "1.0"}}, "made for driver 1.0"),
        ({"machine": {"triton": "3.0.0"}}, "made for triton 3.0.0"),
    ],
)
def test_one_that_cannot_be_used_gives_one_warning_and_the_defaults(save, changes, cause):
    save(**changes)
    with warnings.catch_warnings(record=True, action="always", category=ProfileWarning) as caught:
        targets = [on_the_gpu() for _ in range(3)]
    [warning] = (each for each in caught if each.category is ProfileWarning)
    assert cause in str(warning.message)
    assert targets[0].rates == target_named("h100").rates


def test_a_profile_that_is_named_and_missing_gives_a_warning(save):
    with pytest.warns(ProfileWarning, match="that INDUCTOR_EXT_PROFILE names does not exist"):
        assert named_target("h100").calibration is None


def test_a_profile_of_another_edition_of_the_gpu_is_not_the_targets(save):
    save(machine={"gpu": "NVIDIA H100 PCIe"})
    with pytest.warns(ProfileWarning, match="made for gpu NVIDIA H100 PCIe"):
        assert named_target("h100").calibration is None


def test_a_profile_may_name_every_trait():
    source = ast.parse(Path(traits.__file__).read_text())
    keys = (key for node in ast.walk(source) if isinstance(node, ast.Dict) for key in node.keys)
    named = {key.value for key in keys if isinstance(getattr(key, "value", None), str)}
    assert named | {x for form in FORMS for x in form.traits} | {x.name for x in STRATEGIES} <= TRAITS


def test_it_is_part_of_the_cache_key(save):
    def key():
        return inductor_config({"simulate": "h100"})["post_grad_custom_pre_pass"].uuid()

    without = key()
    save()
    first = key()
    save(constants={"launch_us": 4})
    assert len({without, first, key()}) == 3


def large(**options):
    return explain(F.linear, (meta(2048, 4096), meta(4096, 4096)), options=ALL | options)


def test_a_trusted_ring_competes_by_price(save):
    save(constants={"ring_speed_share": 1.2, "tma_speed_share": 0.7, "pointers_speed_share": 0.7})
    report = large()
    assert report.kernels[0].language == "gluon"
    assert "this GPU's calibration profile" in str(report)
    assert json.loads(report.to_json())["calibrated"]
    save(constants={"ring_speed_share": 0.5})
    assert large().kernels[0].language == "triton"


def test_a_barred_main_loop_gives_way_to_another_even_on_request(save):
    save(**barring("tma"))
    assert "pointers" in large().kernels[0]._traits
    save(**barring("ring"))
    assert large(gluon=True).kernels[0].language == "triton"


def test_a_barred_launch_gives_way_to_a_plain_one(save):
    save(**barring("dependent launch"))
    [spec] = check(torch.mm, randn(8, 64), weight(64, 32))
    assert spec.calibration.barred == (("dependent launch",),)
    assert "gdc_wait" not in explain(torch.mm, (meta(8, 64), meta(64, 32)), options=ALL).kernels[0].source


def test_a_barred_form_with_no_alternative_is_declined_with_the_reason(save):
    save(**barring("float16"))
    [declined] = explain(torch.mm, (meta(8, 64), meta(64, 32)), options=ALL).declined
    assert "calibration found a fault on this GPU in kernels with float16" in declined.reason
