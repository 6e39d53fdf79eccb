"""Every kind of result, and reading one back from its folder."""

import json
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from refgraft.errors import InputError, first_fault, first_line
from refgraft.results.calibration import CalibrationResult
from refgraft.results.detection import DetectionResult
from refgraft.results.folder import RESULT
from refgraft.results.grid import GridResult
from refgraft.results.seeds import SeededResult, SeedsResult

Result = SeededResult | SeedsResult | DetectionResult | CalibrationResult | GridResult
_READER: TypeAdapter[Result] = TypeAdapter(Annotated[Result, Field(discriminator="kind")])


def read_result(folder: str | Path) -> Result:
    """The result in a run folder, of whatever kind."""
    path = Path(folder) if Path(folder).is_file() else Path(folder, RESULT)
    try:
        content = path.read_bytes()
        version = json.loads(content)["format_version"]
        if version != 1:
            raise InputError(f"{path} has format {version}; upgrade refgraft to read it.")
        return _READER.validate_json(content)
    except FileNotFoundError as error:
        raise InputError(f"{folder} holds no finished run: it has no {RESULT}.") from error
    except ValidationError as error:
        raise InputError(f"{path} cannot be read ({first_fault(error)}).") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a refgraft result ({first_line(error)}).") from error
