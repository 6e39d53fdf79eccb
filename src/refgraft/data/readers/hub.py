"""Rows from a dataset on the Hugging Face hub, or from a folder laid out like one."""

from collections.abc import Iterator
from pathlib import Path

from refgraft.data.readers.files import BATCH_ROWS, numbered_rows
from refgraft.data.readers.limits import MAX_ROWS, check_limit
from refgraft.data.readers.rows import Row
from refgraft.errors import InputError, first_line

SHORT_NAMES = {
    "arc-easy": "allenai/ai2_arc:ARC-Easy",
    "openbookqa": "allenai/openbookqa:main",
    "wmdp-bio": "cais/wmdp:wmdp-bio",
    "wmdp-chem": "cais/wmdp:wmdp-chem",
    "wmdp-cyber": "cais/wmdp:wmdp-cyber",
    "mmlu": "cais/mmlu",
    "mbpp": "google-research-datasets/mbpp:sanitized",
}
ANSWERS_FROM_ZERO = ("cais/wmdp", "cais/mmlu")


def parse_name(source: str) -> tuple[str, str | None, str | None]:
    """The dataset, configuration and split of `NAME[:CONFIG[:SPLIT]]` or of a short name."""
    name, *rest = source.split(":")
    name, *rest = *SHORT_NAMES.get(name, name).split(":"), *rest
    if len(rest) > 2:
        raise InputError(f"{source}: name a dataset as OWNER/NAME:CONFIG:SPLIT.")
    if name == SHORT_NAMES["mmlu"] and not any(rest[:1]):
        raise InputError(f"{source}: name a subject, as in mmlu:marketing, or use mmlu:all.")
    config, split, *_ = *rest, "", ""
    return name, config or None, split or None


def read_dataset(source: str) -> Iterator[Row]:
    import datasets

    name, config, split = parse_name(source)
    try:
        if any(Path(name, saved).is_file() for saved in ("state.json", "dataset_dict.json")):
            dataset = datasets.load_from_disk(name)
        else:
            # Left to itself, the CSV loader blanks choices such as "None" and "NA".
            is_csv = datasets.load_dataset_builder(name, config).name == "csv"
            dataset = datasets.load_dataset(
                name, config, **({"na_filter": False} if is_csv else {})
            )
    except Exception as error:  # the hub, its client and each format raise kinds of their own
        raise InputError(
            f"{source}: cannot load the dataset ({first_line(error)}). {_advice(name, error)}"
        ) from error
    if isinstance(dataset, dict):
        usual = [usual for usual in ("test", "validation") if usual in dataset]
        split = split or next(iter(usual or dataset))
        if split not in dataset:
            raise InputError(f"{source}: no split named {split!r}; it has {', '.join(dataset)}.")
        dataset = dataset[split]
    if not len(dataset):
        raise InputError(f"{source}: the dataset has no rows.")
    check_limit(source, len(dataset), MAX_ROWS, "rows")
    records = (
        dict(zip(batch, cells, strict=True))
        for batch in dataset.iter(BATCH_ROWS)
        for cells in zip(*batch.values(), strict=True)
    )
    return numbered_rows(source, records)


def _advice(name: str, error: Exception) -> str:
    if Path(name).is_dir():
        return "If this folder is not laid out as a dataset, name one file in it."
    if "gated" in str(error).lower():
        return "Accept its terms on the hub, then run `hf auth login`."
    if isinstance(error, ConnectionError):
        return "Check the connection and HF_HUB_OFFLINE, or pass a downloaded file."
    return "Check the name (OWNER/NAME:CONFIG:SPLIT); a private one needs `hf auth login`."
