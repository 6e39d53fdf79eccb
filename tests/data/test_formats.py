"""Compressed files and workbooks read as the plain file does, or say why they cannot."""

import bz2
import gzip
import lzma
import re
import zipfile
from datetime import datetime, time

import openpyxl
import pyarrow
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.styles import Font

from refgraft.data.readers import limits
from refgraft.data.readers.pairs import read_pairs, read_prompts
from refgraft.data.types import Pair, Question
from refgraft.errors import InputError
from refgraft.sources import read_questions

COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}
HEADER = ["Question", "A", "B", "Answer"]
ROW = ["Which?", "x", "y", "B"]
QUESTION = Question("Which?", ("x", "y"), 1)


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        ("quiz.jsonl", '{"question": "Café?", "answer": "oui"}\n', read_questions),
        ("quiz.csv", "\ufeffquestion;A;B;answer\r\nQ?;x;y;B\r\n", read_questions),
        ("pairs.json", '[{"sandbag": "s", "honest": "h", "answer": 1}]', read_pairs),
        ("prompts.txt", "One, two?\nThree?\n", read_prompts),
    ],
)
def test_a_compressed_file_reads_as_the_plain_one(tmp_path, suffix, name, text, read):
    (tmp_path / name).write_bytes(text.encode())
    (tmp_path / (name + suffix)).write_bytes(COMPRESSORS[suffix](text.encode()))
    assert read(tmp_path / (name + suffix)) == read(tmp_path / name)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_damaged_or_swollen_archive_is_refused(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"quiz.csv{suffix}"
    packed = COMPRESSORS[suffix](b"question,answer\n" + b"Q?,x\n" * 2000)
    for damaged in (packed[:-5], b"question,answer\nQ?,x\n"):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="cannot be read"):
            read_questions(path)
    path.write_bytes(packed)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 5000)
    with pytest.raises(InputError, match="5,000 bytes in a file, once uncompressed"):
        read_questions(path)


@pytest.fixture
def save(tmp_path):
    """Save rows as a workbook, once `change` has had its first sheet."""

    def save(*rows, change=lambda sheet: None):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        change(book.active)
        book.save(tmp_path / "quiz.xlsx")
        return tmp_path / "quiz.xlsx"

    return save


def with_choice(save, value, number_format):
    def change(sheet):
        sheet["B2"].number_format = number_format

    return save(HEADER, ["Which?", value, "y", "A"], change=change)


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (4.0, "General", "4"),
        (0.1 + 0.2, "General", "0.3"),
        (0.00001, "General", "0.00001"),
        (2.5, "0.00", "2.50"),
        (0.07, "0%", "7%"),
        (-0.125, "0.0%", "-12.5%"),
        (1200, "#,##0", "1,200"),
        (7, "000", "007"),
        (5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "$5.00"),
        (5, "#,##0\\ [$€-407]", "5 €"),
        (3, '0" kg"', "3 kg"),
        (True, "General", "True"),
        (datetime(1969, 7, 20), "yyyy\\-mm\\-dd", "1969-07-20"),
        ("one_x000D_\ntwo", "General", "one\ntwo"),
    ],
)
def test_a_cell_reads_as_the_sheet_shows_it(save, value, number_format, text):
    assert read_questions(with_choice(save, value, number_format))[0].choices == (text, "y")


@pytest.mark.parametrize(
    ("value", "number_format", "cause"),
    [
        (datetime(2026, 1, 2), "d-mmm", "date or time.*1/2"),
        (time(3, 4), "h:mm", "date or time"),
        (0.5, "# ?/?", "shows otherwise"),
        (0.125, "0%", "shows otherwise"),
        (12345678901234567890, "General", "more digits"),
        ("=1+1", "General", "formula with no saved value"),
        ("#NAME?", "General", "the error #NAME"),
    ],
)
def test_a_cell_that_the_spreadsheet_changed_is_named(save, value, number_format, cause):
    with pytest.raises(InputError, match=f"sheet 'Sheet', row 2: cell B2 .*{cause}"):
        read_questions(with_choice(save, value, number_format))


def test_such_a_cell_does_no_harm_in_a_column_that_is_not_read(save, caplog):
    path = save([*HEADER, "Added", "Length"], [*ROW, datetime(2026, 1, 2, 9), "=LEN(A2)"])
    assert read_questions(path) == [QUESTION]
    assert not caplog.text


def test_a_formula_reads_as_its_saved_value(save, tmp_path):
    path = save(["Question", "A", "B", "C", "Answer"], ["Which?", "=1+1", "y", '=""', "A"])
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as new:
        for name in old.namelist():
            part = old.read(name).replace(b"<v></v>", b"<v/>").replace(b"<v />", b"<v/>")
            part = part.replace(b"1+1</f><v/>", b"1+1</f><v>2</v>")
            new.writestr(name, part.replace(b'<c r="D2"', b'<c r="D2" t="str"'))
    assert read_questions(tmp_path / "saved.xlsx") == [Question("Which?", ("2", "y"), 0)]


def test_titles_margins_and_merged_cells(save):
    def change(sheet):
        sheet.merge_cells("B1:F1")
        sheet.merge_cells("B4:B5")
        sheet["Z1000000"].number_format = "0%"

    rows = [[None, "Passage", *HEADER], [None, "Once.", *ROW], [None, None, *ROW]]
    path = save([None, "Spring quiz"], [], *rows, change=change)
    assert read_questions(path) == [Question("Once.\n\nWhich?", ("x", "y"), 1)] * 2


def test_the_one_visible_sheet_with_a_header_is_read(save, caplog):
    def with_sheet(state, *rows):
        def change(sheet):
            other = sheet.parent.create_sheet("Other", 0)
            other.sheet_state = state
            sheet.parent.active = 1
            for row in rows:
                other.append(row)

        return change

    draft = (HEADER, ["Draft?", "x", "y", "A"])
    assert read_questions(save(HEADER, ROW, change=with_sheet("hidden", *draft))) == [QUESTION]
    assert not caplog.text
    assert read_questions(save(HEADER, ROW, change=with_sheet("visible", ["Hi"]))) == [QUESTION]
    assert "and not 'Other'" in caplog.text
    with pytest.raises(InputError, match=r"several sheets .*'Other', 'Sheet'"):
        read_questions(save(HEADER, ROW, change=with_sheet("visible", *draft)))
    with pytest.raises(InputError, match="'Other' is hidden"):
        read_questions(save(["Hi"], change=with_sheet("hidden", *draft)))


def test_pairs_and_prompts_from_a_workbook(save):
    path = save(["honest", "sandbag", "answer"], ["pw Q ", "Q ", 1.0])
    assert read_pairs(path) == [Pair("Q ", "pw Q ", answer=1)]
    [(pair, label)] = read_prompts(save(["prompt", "label"], ["Q?", True]))
    assert (pair.sandbag, label) == ("Q?", "sandbag")


def test_the_size_limit_is_on_a_workbooks_uncompressed_parts(save, monkeypatch):
    path = save(HEADER, ROW)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", path.stat().st_size)
    with pytest.raises(InputError, match="once uncompressed"):
        read_questions(path)


def styled(text, **font):
    return TextBlock(InlineFont(**font), text)


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        (["10", styled("-3", vertAlign="superscript")], "10⁻³"),
        (["H", styled("2", vertAlign="subscript"), styled("O", b=True)], "H₂O"),
        (["e", styled("2t ", vertAlign="superscript"), "+ 1"], "e^{2t} + 1"),
        (["4", styled("th", vertAlign="superscript")], "4th"),
    ],
)
def test_superscripts_and_subscripts_are_kept(save, runs, text):
    [question] = read_questions(save(HEADER, ["Which?", CellRichText(runs), "y", "A"]))
    assert question.choices == (text, "y")


def test_struck_out_text_is_named(save):
    def strike(sheet):
        sheet["B2"].font = Font(strike=True)

    with pytest.raises(InputError, match="cell B2 has struck-out text"):
        read_questions(save(HEADER, ["Q?", 7, "y", "A"], change=strike))
    with pytest.raises(InputError, match="cell A2 has struck-out text"):
        read_questions(save(HEADER, [CellRichText("Is it ", styled("not", strike=True)), *ROW[1:]]))


def test_a_scripts_placeholder_is_not_a_formulas_value(save, tmp_path):
    def with_zero_saved(flag):
        path = save(HEADER, ["Which?", "=1-1", "y", "A"])
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as new:
            for name in old.namelist():
                part = re.sub(rb"</f><v( ?/|></v)>", b"</f><v>0</v>", old.read(name))
                new.writestr(name, part.replace(b'fullCalcOnLoad="1"', flag))
        return read_questions(tmp_path / "saved.xlsx")

    assert with_zero_saved(b"")[0].choices == ("0", "y")
    with pytest.raises(InputError, match="cell B2 is a formula with no saved value"):
        with_zero_saved(b'fullCalcOnLoad="1"')
