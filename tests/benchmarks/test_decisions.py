import pytest

from benchmarks import decisions
from tests.support.recordings import SAMPLE


def test_layers_are_taken_for_one_row_and_declined_where_they_would_lose(capsys):
    assert decisions.main([str(SAMPLE), "--weights", "4096x4096", "--rows", "1", "512", "3"]) == 0
    note, _, *rows, summary, mean = capsys.readouterr().out.splitlines()
    assert note.startswith("Left out: 1")
    assert [row.split()[2] for row in rows] == ["taken", "declined"] * 2
    assert summary.endswith("0 are below 0.97x.")
    assert mean.startswith("Over all of them the geometric mean is 1.")


def test_a_loss_fails_the_command(tmp_path, capsys):
    (tmp_path / "fast.csv").write_text("gpu,dtype,m,n,k,us\nh100,bfloat16,1,4096,4096,5\n")
    assert decisions.main([str(tmp_path / "fast.csv")]) == 1
    assert "2 are below" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "there is no file"),
        ([str(SAMPLE), "--target", "rtx4090"], "none of these sizes for rtx4090"),
        ([str(SAMPLE), "--weights", "4096"], "not a shape"),
    ],
)
def test_bad_input_is_explained(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        decisions.main(arguments)
    assert message in capsys.readouterr().err
