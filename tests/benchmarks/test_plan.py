import pickle

from benchmarks import parts
from benchmarks.run import plan
from benchmarks.run.rehearsal import Rehearsal
from inductor_ext.calibrate.forms import FORMS


def keys(*arguments):
    return [job.key for stage in plan.stages(*arguments) for job in stage.jobs]


def test_the_most_telling_evidence_comes_first():
    forms, families, models, calibration, *rest = plan.stages(parts.NAMES)
    assert [job.name for job in forms.jobs] == [form.name for form in FORMS]
    assert {job.part for job in families.jobs} >= {
        "unaligned",
        "aligned",
        "skinny",
        "gluon",
        "softmax",
        "norms",
    }
    assert all(parts.PARTS[job.part].models for job in models.jobs)
    assert not any(parts.PARTS[job.part].models for job in families.jobs)
    assert {job.part for job in calibration.jobs} == {"calibration"}
    assert all(len(stage.jobs) <= 16 for stage in (families, models, calibration)), "one wave each"
    assert not any(stage.first for stage in rest)
    assert {job.part for job in rest[-1].jobs} == {"max-autotune"}


def test_every_case_is_planned_once_and_can_be_sent_to_a_worker():
    planned = [key for key in keys(parts.NAMES) if key[0] in parts.PARTS]
    assert sorted(planned) == sorted(
        (name, case.name) for name, part in parts.PARTS.items() for case in part.cases
    )
    assert all(pickle.dumps(job) for stage in plan.stages(parts.NAMES) for job in stage.jobs)


def test_the_first_cases_of_a_part_are_its_own():
    for part in parts.PARTS.values():
        assert set(part.first) <= {case.name for case in part.cases}


def test_a_named_part_is_followed_by_max_autotune_on_its_cases():
    name = "rms_norm-32768x4096"
    assert keys(["norms"], "rms_norm and x4096") == [("norms", name), ("max-autotune", name)]
    assert keys(["max-autotune"], name) == [("max-autotune", name)]


def test_every_part_can_be_rehearsed():
    assert {part for part, _ in keys(parts.NAMES, "", Rehearsal())} == set(parts.NAMES)
