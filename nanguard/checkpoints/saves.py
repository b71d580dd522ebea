"""Groups checkpoints into saves, and picks the last save that is clean as a whole."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nanguard.checkpoints import names
from nanguard.checkpoints.discovery import Checkpoint
from nanguard.checkpoints.verdicts import CLEAN, Verdict


class _Key(NamedTuple):
    """What the files of one save share. A save that is a whole folder has no label."""

    place: tuple[str, ...]
    label: names.Label | None

    def series(self) -> tuple[tuple[object, ...], set[int]]:
        """What it has in common with the next save of its run, and the numbers that differ."""
        if self.label:
            shape = (None if isinstance(each, int) else each for each in self.label)
            return (self.place, *shape), {each for each in self.label if isinstance(each, int)}
        name = "".join(self.place[-1:])
        numbers = set(map(int, re.findall(r"\d+", name)))
        return (self.place[:-1], re.sub(r"\d+", "#", name), self.label), numbers


@dataclass
class Save:
    """What one moment of training left: `path` is its folder, or else its main file."""

    key: _Key
    path: Path
    members: list[Verdict]
    clean: bool
    doubt: str | None = None  # Why a clean one may be incomplete.

    @property
    def holds_weights(self) -> bool:
        """Whether it does by its names. A file that could not be read may hold them too."""
        is_other = names.is_accessory if self.key.label is None else names.is_nondescript
        return any(not is_other(it.path) for it in self.members if it.tensors or it.problems)


def group(checkpoints: Sequence[Checkpoint], verdicts: Sequence[Verdict]) -> list[Save]:
    keys, folders = _keys(checkpoints)
    groups: dict[_Key, list[Verdict]] = defaultdict(list)
    for key, verdict in zip(keys, verdicts, strict=True):
        groups[key].append(verdict)
    faulty = [each.path for each in verdicts if each.status != CLEAN]
    spoiled = {around for path in faulty for around in (path, *path.parents)}
    saves = []
    for key, members in groups.items():
        path = folders.get(key) or max(members, key=_merit).path
        clean = path not in spoiled and all(each.status == CLEAN for each in members)
        saves.append(Save(key, path, members, clean))
    saves.sort(key=lambda save: names.natural_key(save.path))
    given = {each.path for each in checkpoints if not each.within}
    previous: dict[object, Save] = {}
    for save in sorted(
        saves, key=lambda save: [it for it in save.key.label or () if type(it) is int]
    ):
        series, _ = save.key.series()
        if save.clean and any(each.tensors for each in save.members):
            save.doubt = _lacks_shard(save, given) or _lacks_weights(save, previous.get(series))
        previous[series] = save
    return saves


def last_clean(saves: Sequence[Save]) -> Path | None:
    """Loose data, such as `stats.npy`, counts only where there are no weights at all."""
    with_weights = [save for save in saves if save.holds_weights]
    sound = [
        save.path
        for save in with_weights or saves
        if save.clean and not save.doubt and any(each.tensors for each in save.members)
    ]
    return sound[-1] if sound else None


def _keys(checkpoints: Sequence[Checkpoint]) -> tuple[list[_Key], dict[_Key, Path]]:
    """The key of each checkpoint, and the searched folders that stand for saves."""
    one_format = {each.path for each in checkpoints if each.parts and each.path.is_dir()}
    keys, folders = [], dict[_Key, Path]()
    for each in checkpoints:
        path = each.path.parent if each.path.parent in one_format else each.path
        if folder := names.save_folder(path, each.within):
            keys.append(_Key(names.place_of(folder), None))
            if each.within and folder.is_relative_to(each.within):
                folders.setdefault(keys[-1], folder)
        else:
            keys.append(_Key(names.place_of(path.parent), names.label_of(path)))
    return _without_bare_ranks(keys), folders


def _without_bare_ranks(keys: list[_Key]) -> list[_Key]:
    """In `model_500_0`, `model_500_1`, a last number that always counts from 0 is a rank."""
    lasts: dict[object, set[int]] = defaultdict(set)
    for key in keys:
        if key.label and [type(each) for each in key.label[-2:]] == [int, int]:
            lasts[key.series()[0]].add(int(key.label[-1]))
    ranked = {series for series, seen in lasts.items() if 0 < max(seen) == len(seen) - 1}
    return [
        key._replace(label=key.label[:-1]) if key.label and key.series()[0] in ranked else key
        for key in keys
    ]


def _merit(member: Verdict) -> tuple[bool, ...]:
    """How well a file stands for its save."""
    path = member.path
    signs = (path.is_dir(), "model" in path.name.casefold(), names.suggests_weights(path))
    return bool(member.tensors), not names.is_accessory(path), *signs


def _lacks_shard(save: Save, given: set[Path]) -> str | None:
    paths = [each.path for each in save.members]
    for path in (save.path, *paths):
        if names.is_unfinished(path):
            return f"{path.name} is named as unfinished"
    shards = {
        (path.parent, names.without_parts(path.name))
        for path in given.intersection(paths)
        if names.parts_of(path.name)
    }
    for folder, name in sorted(shards):
        for other in sorted(set(folder.glob("*")).difference(paths)):
            if names.without_parts(other.name) == name:
                return f"{other.name} belongs to it, and was not scanned"
    ranks: dict[tuple[str, int], set[int]] = defaultdict(set)
    for path in paths:
        name = f"{path.parent.name}/{path.name}"
        in_folder = names.without_parts(path.parent.name).strip("#_mp") == ""
        for at, rank in enumerate(names.ranks_of(name if in_folder else path.name)):
            ranks[names.without_parts(name), at].add(rank)
    for present in ranks.values():
        if absent := set(range(len(present))) - present:
            return f"it has a file for rank {max(present)}, but none for rank {min(absent)}"
    return None


def _lacks_weights(save: Save, before: Save | None) -> str | None:
    """A save that was cut off between two files has only some of those of the one before it."""
    if save.key.label is None and not save.holds_weights:
        return "it has no file of weights"
    have, had = _roles(save), _roles(before) if before else {}
    if have.keys() < had.keys():
        for role, member in had.items():
            is_optional = names.is_accessory(member.path) or "best" in member.path.name
            if role not in have and member.tensors and not is_optional:
                return f"it has nothing like {member.path}"
    return None


def _roles(save: Save) -> dict[tuple[str, ...], Verdict]:
    """Each member, under what its path has in common with its like in the next save."""
    _, numbers = save.key.series()
    roles = {}
    for member in save.members:
        below = "/".join(member.path.parts[len(save.key.place) :])
        common = re.sub(
            r"\d+", lambda it: "#" if int(it[0]) in numbers else it[0], names.without_parts(below)
        )
        component = member.path.parent.name if save.key.place[-1:] == ("#",) else ""
        roles[(component, common, *names.parts_of(member.path.as_posix()))] = member
    return roles
