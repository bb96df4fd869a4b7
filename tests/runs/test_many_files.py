"""`fix FILE... --output-dir`."""

import gzip

import pytest
from torch import nn

from tests.models import trained
from tests.oracle import assert_identical, stock_load

MODEL = "--model", "tests.models:Net"


@pytest.fixture
def files(save):
    return [save(nn.DataParallel(trained(n)).state_dict(), f"e{n}.pth").name for n in range(3)]


@pytest.mark.parametrize(
    "flags", [(), MODEL, ("--keep-container", *MODEL), ("--like", "plain.pth")]
)
def test_each_keeps_its_name(files, run_cli, save, tmp_path, flags):
    save(trained().state_dict(), "plain.pth")
    result = run_cli("fix", *files, "--output-dir", "new/fixed", *flags, "--json").json["result"]
    assert [one["output"]["path"] for one in result["files"]] == [f"new/fixed/{f}" for f in files]
    for n, name in enumerate(files):
        assert_identical(stock_load(tmp_path / "new/fixed" / name), trained(n).state_dict())


def test_one_input_is_a_list_too(files, run_cli):
    assert (
        len(run_cli("fix", files[0], "--output-dir", "out", "--json").json["result"]["files"]) == 1
    )


def test_it_goes_on_past_bad_files(files, run_cli, tmp_path):
    (tmp_path / "e1.pth").write_bytes((tmp_path / "e1.pth").read_bytes()[:500])
    done = run_cli("fix", "gone{0}.pth", *files, "--output-dir", "out", "--json", expect=2)
    codes = [one["error"] and one["error"]["code"] for one in done.json["result"]["files"]]
    assert (done.error, codes) == ("some-failed", ["not-found", None, "truncated", None])
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["e0.pth", "e2.pth"]
    quiet = run_cli("fix", *files, "--output-dir", "out", "--force", "--quiet", expect=2)
    assert "e1.pth" in quiet.stderr and not quiet.stdout


def test_a_file_that_does_not_fit(files, run_cli, save, tmp_path):
    save(trained(classes=9).state_dict(), files[0])
    run_cli("fix", *files, "--output-dir", "out", *MODEL, expect=1)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == files[1:]


def test_refusals_come_before_any_work(files, refusal, tmp_path):
    (tmp_path / "e2.pth.gz").write_bytes(gzip.compress((tmp_path / "e2.pth").read_bytes()))
    for more in (["./e2.pth"], ["e2.pth.gz"], ["-o", "x.pth"], ["--save-recipe", "r.toml"]):
        assert refusal("fix", *files, *more, "--output-dir", "out") == "usage"
    assert refusal("fix", *files) == refusal("fix", *files, "--output-dir", "-") == "usage"
    assert refusal("fix", *files, "--output-dir", "e0.pth/x") == "unwritable"
    assert refusal("fix", *files, "--output-dir", "out", "--model", "gone.py") == "bad-model"
    assert len(list(tmp_path.iterdir())) == 4


def test_a_dry_run_leaves_no_folder(files, run_cli, tmp_path):
    run_cli("fix", *files, "--output-dir", "new/fixed", "--dry-run")
    assert not (tmp_path / "new").exists()


def test_no_input_is_replaced(files, run_cli, save, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "last.pth").symlink_to(save(nn.DataParallel(trained(7)).state_dict(), "out/e0.pth"))
    before = {path: path.read_bytes() for path in tmp_path.glob("*.pth")}
    run_cli("fix", *files, "--output-dir", ".", "--force", expect=2)
    run_cli("fix", *files, "last.pth", "--output-dir", "out", "--force", expect=2)
    assert {path: path.read_bytes() for path in before} == before


def test_nothing_in_another_inputs_folder_is_replaced(files, run_cli, refusal, save, tmp_path):
    (tmp_path / "old/more").mkdir(parents=True)
    paths = [save(trained(7).state_dict(), f"old/{name}") for name in ("model.pt", "more/e0.pth")]
    before = [path.read_bytes() for path in paths]
    assert refusal("fix", *files, "old", "--output-dir", "old", "--force") == "output-is-input"
    run_cli("fix", *files, "old", "--output-dir", "old/more", "--force", expect=2)
    (tmp_path / "latest").symlink_to("old/more")
    run_cli("fix", *files, "--output-dir", "latest", "--force", expect=2)
    assert [path.read_bytes() for path in paths] == before


def test_a_folder_stays_a_folder(samples, run_cli, tmp_path):
    run_cli("fix", samples["dcp"], f"{samples['shards']}/", "--output-dir", "out")
    assert {path.parent.name for path in tmp_path.glob("out/*/model.safetensors")} == {
        "dcp",
        "shards",
    }


def test_a_runs_folder_stands_for_its_files(files, run_cli, tmp_path):
    run_cli("fix", ".", "--output-dir", "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == files
