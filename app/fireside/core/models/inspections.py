"""What the inspector said of each file, kept on disk, since reading one header can take a tenth of a second."""

import dataclasses
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import fireside_engine
from fireside.core.models.errors import explain
from fireside_engine import ModelInfo, inspect_model, shard_names

Stamp = tuple[tuple[int, int], ...]  # each shard's size and time of change; -1 for one that is missing


@dataclasses.dataclass(frozen=True)
class Inspection:
    stamp: Stamp
    info: ModelInfo | None
    problem: str | None


def shards(path: Path) -> list[Path]:
    return [path.with_name(name) for name in shard_names(path.name)]


def stamp(path: Path) -> Stamp:
    def one(shard: Path) -> tuple[int, int]:
        with suppress(OSError):
            status = shard.stat()
            return status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)
        return -1, -1

    return tuple(map(one, shards(path)))


def inspect(path: Path) -> Inspection:
    """One bad file never keeps the others from being listed."""
    before = stamp(path)
    try:
        return Inspection(before, inspect_model(path), None)
    except Exception as error:
        return Inspection(before, None, str(explain(error)))


def load(cache: Path) -> dict[str, Inspection]:
    """Empty if the cache is missing, damaged, or from another engine, which may judge files otherwise."""
    with suppress(Exception), cache.open("rb") as file:
        if _RecordsOnly(file).load() == _engine_version():
            return dict(_RecordsOnly(file).load())
    return {}


def save(cache: Path, inspections: dict[str, Inspection]) -> None:
    with suppress(OSError):  # the next scan is slower, no more
        cache.write_bytes(pickle.dumps(_engine_version()) + pickle.dumps(inspections))


def _engine_version() -> int:
    sources = [Path(sys.executable), *Path(fireside_engine.__file__).parent.rglob("*.py")]
    return max(source.stat().st_mtime_ns for source in sources)


class _RecordsOnly(pickle.Unpickler):
    """Builds plain data and Fireside's own dataclasses, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        found = getattr(sys.modules.get(module), name, None)
        if (module == __name__ or module.startswith("fireside_engine.")) and dataclasses.is_dataclass(found):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is not a record.")
