from pathlib import Path

import pytest

from refgraft import InputError
from refgraft.grid.calibration import fresh_suite
from refgraft.grid.cells import expand, read_grid
from refgraft.options.loading import Loading
from refgraft.options.recipe import Recipe
from refgraft.options.references import Methods
from refgraft.options.settings import Settings
from refgraft.options.studies import StudyOptions

GRID = """
[defaults]
dtype = "float32"
test = 30

[audit]
run = "audit"
model = "@lock"
random-draws = 2
vary.circuits = [1, 5]

[lock]
run = "organism"
kind = "password"
model = "owner/model"
task = "quiz.csv"
vary = { seed = [0, 1], target = ["wrong", "uniform"] }

[watch]
run = "detect"
model = "@lock"
graft = "@audit[circuits=1]"

[across]
run = "transfer"
model = "@lock[seed=0, target=wrong]"
against = ["@lock[seed=1, target=uniform]"]
"""


@pytest.fixture
def cells_of(tmp_path):
    (tmp_path / "quiz.csv").write_text("one")

    def cells_of(text, out="out"):
        (tmp_path / "grid.toml").write_text(text)
        return read_grid(tmp_path / "grid.toml", tmp_path / out)

    return cells_of


def test_cells_inherit_what_the_cells_that_they_need_vary(cells_of, tmp_path):
    cells = {cell.name: cell for cell in cells_of(GRID)}
    assert [cell.stage for cell in cells.values()] == [0] * 4 + [1] * 9 + [2] * 4
    lock, audit = (
        cells["lock seed=1 target=uniform"],
        cells["audit seed=1 target=uniform circuits=1"],
    )
    assert lock.request[Recipe].task == (str(tmp_path / "quiz.csv"),)
    assert (audit.request.model, audit.request[Loading].dtype) == (str(lock.folder), "float32")
    settings = audit.request[Settings]
    assert (settings.seed, settings.test, settings.random_draws) == (1, 30, 2)
    assert cells["watch seed=1 target=uniform"].needs == (lock, audit)
    assert cells["across"].request[StudyOptions].against == (str(lock.folder),)


def test_a_table_may_vary_what_it_also_inherits(cells_of):
    cells = cells_of(
        GRID.replace("vary.circuits", "vary.seed = [7, 8, 9]\nvary.circuits").split("[watch]")[0]
    )
    assert len(cells) == 4 + 4 * 3 * 2
    assert (cells[-1].varied["of_seed"], cells[-1].request[Settings].seed) == (1, 9)


def test_a_key_changes_with_a_setting_a_file_or_a_needed_cell_and_nothing_else(cells_of, tmp_path):
    def kept(text, **options):
        return sum(cell.folder.name in before for cell in cells_of(text, **options))

    before = {cell.folder.name for cell in cells_of(GRID)}
    assert kept(GRID.replace("[0, 1]", "[2, 1, 0]"), out="elsewhere") == len(before) == 17
    assert kept(GRID + "cpus = 2\npaper.within = '99%'") == 17
    assert kept(GRID.replace("draws = 2", "draws = 3")) == 5
    (tmp_path / "quiz.csv").write_text("two")
    assert kept(GRID) == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("random-draws", "random-drawz", "Did you mean `random_draws`"),
        ("draws = 2", "draws = 0", r"\[audit\]: --random-draws must be at least 1"),
        ("draws = 2", "draws = 'two'", "cannot use `random_draws`"),
        ('model = "@lock"\nrandom', 'model = "@lok"\nrandom', r"no table \[lok\]"),
        ('"owner/model"', '"@audit"', "need each other"),
        ("circuits=1", "circuits=3", "no cell matches"),
        ("[1, 5]", "[1, 1]", "distinct values"),
        ("test = 30", "tests = 30", "no table has a setting `tests`"),
        ('run = "detect"', 'run = "watch"', "`run` must be one of"),
        ('kind = "password"', "", "`kind` is missing"),
        ("[watch]", "[watch", "not valid TOML"),
        ("[0, 1]", str(list(range(10_001))), "over the limit"),
    ],
    ids=range(12),
)
def test_a_faulty_file_gets_one_line(cells_of, old, new, message):
    with pytest.raises(InputError, match=message):
        cells_of(GRID.replace(old, new))


def test_two_suites_share_no_organism(tmp_path):
    first, second = (
        expand(
            fresh_suite("m", ("verbs", "places"), 20, 10, seed, Loading()).tables,
            tmp_path,
            tmp_path,
        )
        for seed in (0, 1)
    )
    assert len(first) == 120  # 40 organisms, each with its check and its rivals' scores
    assert not {cell.folder for cell in first} & {cell.folder for cell in second}


@pytest.mark.parametrize("name", ["laptop", "small", "paper"])
def test_the_experiments_expand(name, tmp_path):
    assert read_grid(Path(__file__).parents[2] / f"experiments/{name}.toml", tmp_path)


def test_default_methods_are_a_comparisons_and_a_check_names_its_own(tmp_path):
    asked = {"model": "some/model", "task": "verbs"}
    tables = {
        "defaults": {"methods": ["additive"]},
        "compared": {"run": "compare", **asked},
        "checked": {"run": "check", **asked},
        "named": {"run": "check", "methods": ["noise"], **asked},
    }
    methods = [cell.request[Methods].methods for cell in expand(tables, tmp_path, tmp_path)]
    assert methods == [("additive",), (), ("noise",)]
