"""Tuning records: the best schedule of a program, for each device and bucket of sizes.

A program's records are one JSON file, laid out as docs/tuning.md states. Users commit these files, so every later
release must read version 1: add keys freely, since readers keep those that they do not know, and change no meaning.
"""

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from itertools import count
from pathlib import Path
from typing import Any

from scanfold.dsl.errors import ArgumentError, ToolchainError
from scanfold.dsl.ir import Program, State, walk
from scanfold.runtime import cache
from scanfold.schedules.choice import Choices, backend
from scanfold.schedules.parsing import parse
from scanfold.schedules.steps import Schedule
from scanfold.schedules.targets import Target

FORMAT, VERSION = "scanfold tuning records", 1
Json = dict[str, Any]


@dataclass(frozen=True)
class Record:
    """`device` is empty, and `seconds` is the cost model's, where the record is not `measured`.

    `bucket` is the key, and `sizes` are those that were tuned. `date` is in UTC, so later ones sort later.
    """

    arch: str
    device: str
    bucket: dict[str, int]
    schedule: str
    measured: bool
    seconds: float
    sizes: dict[str, int]
    date: str
    release: str

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Record":
        """Raises `ValueError` with the reason."""
        kinds: dict[str, Any] = {"bucket": dict, "sizes": dict, "measured": bool, "seconds": int | float}
        for field in fields(cls):
            if not isinstance(entry, Mapping) or not isinstance(entry.get(field.name), kinds.get(field.name, str)):
                raise ValueError(f'a record has no proper "{field.name}"')
        if not all(type(size) is int and size >= 0 for size in entry["bucket"].values()):
            raise ValueError('a record has no proper "bucket"')
        return cls(**{field.name: entry[field.name] for field in fields(cls)})

    @property
    def key(self) -> tuple[str, str, list[tuple[str, int]]]:
        return self.arch, self.device, sorted(self.bucket.items())


def folder() -> Path:
    moved = os.environ.get("SCANFOLD_RECORDS_DIR")
    return Path(moved).expanduser().absolute() if moved else cache.root() / "records"


def bucket_of(choices: Choices) -> dict[str, int]:
    return {axis: choices.sizes[axis] for array in choices.program.arrays for axis in array.axes}


def facts(program: Program) -> Json:
    """The digest, and enough to tell the program by, should a later release spell the same one differently."""
    states = (node for node in walk(store.value for store in program.stores) if isinstance(node, State))
    folds = (
        f"{'reverse ' if state.fold.reverse else ''}{'reduce' if state.view == 'final' else 'scan'} "
        f"{state.fold.merge.name} over {state.fold.axis}"
        for state in states
    )
    return {
        "kernel": program.name,
        "digest": program.digest,
        "arrays": {array.name: f"{array.dtype}[{' '.join(array.axes)}]" for array in program.arrays},
        "folds": list(dict.fromkeys(folds)),
    }


def best(choices: Choices) -> Schedule | None:
    """The stored best schedule for this program, target and bucket of sizes."""
    found = lookup(choices)
    return found and found[1]


def lookup(choices: Choices) -> tuple[Record, Schedule] | None:
    """The record behind `best`. One whose schedule this release cannot read or use is passed over."""
    for record in _preferred(choices.program, choices.target):
        if choices.main is not None and record.bucket == bucket_of(choices):
            try:
                schedule = parse(record.schedule, choices.target)
                return record, backend(choices.target).adapt(choices.main, choices.sizes, schedule, choices.target)
            except ArgumentError as error:
                warnings.warn(f"ignoring a tuning record of `{choices.program.name}`: {error}", stacklevel=2)
    return None


def buckets(program: Program, target: Target) -> list[dict[str, int]]:
    """Each bucket of sizes that has a record which serves this target, the smallest first."""
    found = {tuple(sorted(record.bucket.items())): record.bucket for record in _preferred(program, target)}
    return [found[key] for key in sorted(found)]


def store(program: Json, record: Record) -> Path:
    """Adds a record to the file of the program with these `facts`. It replaces an older one with the same key."""
    from filelock import FileLock

    try:
        cache.root().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder().mkdir(parents=True, exist_ok=True)
        with FileLock(folder() / ".lock"):
            fresh: Json = {"format": FORMAT, "version": VERSION, "program": program, "records": []}
            path, content = next(_files(program["digest"]), None) or (_unused_path(program), fresh)
            entries = [*content["records"], asdict(record)]
            entries.sort(key=lambda entry: (Record.from_json(entry).key, entry["measured"], entry["date"]))
            content["records"] = list({repr(Record.from_json(entry).key): entry for entry in entries}.values())
            # Not the cache's private temporary file: whoever can read the folder should be able to read this.
            draft = path.with_suffix(".draft")
            draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
            draft.replace(path)
    except OSError as error:
        fix = f"Set SCANFOLD_RECORDS_DIR to a folder that you can write. The schedule was {record.schedule}"
        raise ToolchainError(f"cannot store a record in {folder()}: {error.strerror or error}. {fix}") from None
    return path


def _preferred(program: Program, target: Target) -> list[Record]:
    """Measurements on this very device first, then on others of its architecture, then estimates."""
    found = (Record.from_json(entry) for _, content in _files(program.digest) for entry in content["records"])
    usable = [record for record in found if record.arch == target.arch]
    device = device_name(target) if usable else ""
    if target.kind == "cpu" and device:  # Processors of one level differ too much, in cores and caches, to share.
        usable = [record for record in usable if record.device in (device, "")]
    return sorted(usable, key=lambda record: (record.measured, record.device == device, record.date), reverse=True)


def device_name(target: Target) -> str:
    """Empty for a bare architecture."""
    if target.kind != "cpu" or not target.device:
        return target.device
    details = Path("/proc/cpuinfo")
    model = re.search(r"^(?:model name|CPU part)\s*: (.*)", details.read_text() if details.exists() else "", re.M)
    return model[1] if model else target.arch


def _files(digest: str) -> Iterator[tuple[Path, Json]]:
    """The program's files. One that cannot be read is reported, and left as it is."""
    for path in sorted(folder().glob(f"*{digest}.json")):
        try:
            yield path, _checked(json.loads(path.read_bytes()))
        except (OSError, ValueError, RecursionError) as error:
            warnings.warn(f"ignoring the tuning records in {path}: {error}. Mend or delete that file", stacklevel=2)


def _checked(content: object) -> Json:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f'its "format" is not "{FORMAT}"')
    if content.get("version") != VERSION:
        raise ValueError(f"it has version {content.get('version')!r}, and this release of scanfold reads {VERSION}")
    if not isinstance(content.get("records"), list):
        raise ValueError('it has no list of "records"')
    for entry in content["records"]:
        Record.from_json(entry)
    return content


def _unused_path(program: Json) -> Path:
    name = re.sub(r"\W", "_", program["kernel"])[:60]
    paths = (folder() / f"{name}{f'.{number}' if number > 1 else ''}-{program['digest']}.json" for number in count(1))
    return next(path for path in paths if not path.exists())
