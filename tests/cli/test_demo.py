import json

import pytest


@pytest.mark.slow
def test_the_demo_trains_once_and_keeps_its_lock(run, base, tmp_path):
    status, out, err = run("demo", "--model", base, "--out", tmp_path)
    assert (status, "Training, step 60" in err, "Verdict:" in out) == (0, True, True)
    first = json.loads((tmp_path / "audit" / "result.json").read_text())
    status, again, err = run("demo", "--model", base, "--out", tmp_path)
    assert (status, "Training" in err, again) == (0, False, out)
    card = json.loads((tmp_path / "lock" / "organism.json").read_text())
    assert first["provenance"]["model"]["name"] == card["base"]["name"]
