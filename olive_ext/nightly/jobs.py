"""The jobs file."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from olive_ext.common.documents import Size, describe_invalid, listed, read_settings
from olive_ext.common.units import parse_duration
from olive_ext.errors import OliveExtError, nearest
from olive_ext.formats.footprint import file_name
from olive_ext.selection.budget import Budget

MAX_JOBS = 1000
_FOLDER = "nightly"
Share = Annotated[float, Field(ge=0, le=10)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(listed)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


class Tolerance(_Strict):
    """By what share of the accepted model's figure a new one may be worse."""

    size: Share = 0.02
    kl: Share = 0.1
    memory: Share = 0.15
    speed: Share = 0.1


class Retention(_Strict):
    models: Annotated[int, Field(ge=0)] = 2
    days: Annotated[float, Field(gt=0)] = 90
    cache: Size = 20 << 30


class _Settings(_Strict):
    timeout: Annotated[float, BeforeValidator(parse_duration), Field(gt=0, le=7 * 86_400)] = 4 * 3600
    select: Budget = Budget()
    tolerance: Tolerance = Tolerance()
    max_memory: Size | None = None
    text: Text | None = None
    tokens: Annotated[int, Field(ge=64, le=1 << 20)] = 4096


class Job(_Settings):
    workflow: Text
    model: Text | None = None
    adapter: Text | None = None
    name: Annotated[str, Field(pattern=r"^\w[\w.-]{0,79}$")] | None = None

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json") | {"timeout": f"{self.timeout:f}s"}


class _File(_Settings):
    models: Texts = []
    workflows: Texts = []
    jobs: list[Job] = []
    folder: Text = _FOLDER
    retention: Retention = Retention()


@dataclass(frozen=True)
class Night:
    home: Path
    """Where relative paths start: the jobs file's folder."""
    folder: Path
    jobs: dict[str, Job]
    retention: Retention


def _name(job: Job) -> str:
    parts = [PureWindowsPath(path).name for path in (job.model, job.adapter) if path]
    return job.name or file_name("-".join([*parts, PureWindowsPath(job.workflow).stem])).strip(".")


def _suggestions(error: ValidationError) -> str:
    known = {name for kind in (_File, Job, Budget, Tolerance, Retention) for name in kind.model_fields}
    unknown = (str(found["loc"][-1]) for found in error.errors() if found["type"] == "extra_forbidden")
    return "".join(nearest(name, known - {name}) for name in unknown)


def folder_of(path: Path) -> Path:
    """Where a jobs file's results go, as far as even a faulty one tells."""
    if not path.is_file():
        raise OliveExtError(f"There is no jobs file '{path}'.")
    named = None
    with suppress(OliveExtError):
        named = read_settings(path).get("folder")
    return path.absolute().parent / Path(named if named and isinstance(named, str) else _FOLDER).expanduser()


def read_night(path: Path) -> Night:
    folder = folder_of(path)
    try:
        file = _File(**read_settings(path))
    except ValidationError as error:
        raise OliveExtError(f"{path} cannot be honoured: {describe_invalid(error)}.{_suggestions(error)}") from None
    if (file.models and not file.workflows) or not (file.workflows or file.jobs):
        raise OliveExtError(f"{path} needs 'workflows' to run on its 'models', or a list of 'jobs'.")
    if max(len(file.models), 1) * len(file.workflows) + len(file.jobs) > MAX_JOBS:
        raise OliveExtError(f"{path} has more than {MAX_JOBS} jobs, the limit.")
    models: list[Any] = file.models or [None]
    matrix = [Job(model=model, workflow=workflow) for model in models for workflow in file.workflows]

    def completed(job: Job) -> Job:
        inherited = {key: getattr(file, key) for key in _Settings.model_fields if key not in job.model_fields_set}
        for key in {"select", "tolerance"} & job.model_fields_set:
            inherited[key] = getattr(file, key).model_copy(update=getattr(job, key).model_dump(exclude_unset=True))
        return job.model_copy(update=inherited)

    jobs = [(_name(job), completed(job)) for job in (*matrix, *file.jobs)]
    if twice := next((name for name, count in Counter(name.lower() for name, _ in jobs).items() if count > 1), None):
        raise OliveExtError(f"Two jobs in {path} have the name '{twice}'. List them under 'jobs', each with a 'name'.")
    return Night(path.absolute().parent, folder, dict(jobs), file.retention)
