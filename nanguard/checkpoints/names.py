"""What names say: the order of checkpoints, which files make one save, and which hold weights."""

from __future__ import annotations

import re
from pathlib import Path

Label = tuple[str | int, ...]

_STEP = re.compile(r"(?:checkpoint|ckpt|steps?|epoch|iter|iteration|snapshot)[-_=. ]?(\d+)", re.I)
_STEP_FOLDER = re.compile(rf"(global_?|model[-_.]|tmp[-_.])?{_STEP.pattern}", re.I)
# The number of a rank or a shard. Meta's `consolidated.00.pth` gives it no word.
_PART = re.compile(
    r"\d+[-_]of[-_]\d+|(?<=consolidated\.)\d+|layer_\d+-model_\d+|(?<![a-z])(?<!lora.)"
    r"(?:(?:[a-z]p|global|local)?rank|shard|part|partition|worker|host|process|proc|node|gpu|device"
    r"|replica|[tpde]p|mp|layer|expert|rng_state|random_states|custom_checkpoint)[-_=.]?\d+(?:_\d{3}(?!\d))*"
)
_RANK = re.compile(r"(?<!lora.)rank[-_=.]?(\d+)")
_LABEL = re.compile(r"\d+|best|last|latest|final")
_WEIGHTS = re.compile(
    r"(?<!hyper)(?<!h)param|weight|model|checkpoint|ckpt|variables|policy|agent|actor|critic"
    r"|generator|discriminator|encoder|decoder|consolidated|adapter|(?<![a-z])(ema|net|network)(?![a-z])"
    r"|train_?state|state_dict|^state(?![a-z])"
)
_RUN = re.compile(r"(?<![a-z])(?:seed|fold|run|trial|split|lora.rank)[-_=.]?\d+")
_ACCESSORY = re.compile(
    r"optim|(?<![a-z])(opt|rng)(?![a-z]|.[\d.]+[mb]\b)|schedul|scaler|random_state|sampler"
)
_RECORD = re.compile(
    r"metric|losses|histor|result|stats|predictions|logits"
    r"|(?<![a-z])(mean|std|logs?|preds?|samples?)(?![a-z])"
)
# Folders that each hold one component of a save, as those of Diffusers and Accelerate do.
_COMPONENT = re.compile(
    r"((pytorch_)?models?(_fsdp)?|weights|params|optim(izers?)?|opt_state|ema|actor|critic|unet|vae"
    r"|transformer|generator|discriminator|(text_|image_)?encoder|decoder)(_\d)?"
)
_UNFINISHED = re.compile(r"(?<![a-z])(tmp|temp|partial|incomplete|unfinished)(?![a-z])|\.part$")
_SUFFIXES = re.compile(r"(\.(h5|hdf5|bz2|(?!best|last|latest|final)[a-z]+))+$")
_GENERAL_SUFFIX = re.compile(r"\.(np[yz]|pkl|pickle|p|h5|hdf5)(\.\w+)?$")
# Only content makes a file readable. A name is evidence that an unreadable one was meant to be.
_CHECKPOINT_SUFFIX = re.compile(
    r"\.(safetensors|pth?|ckpt|bin|np[yz]|keras|h5|hdf5|msgpack|flax|eqx|dy|dynet|model|weights"
    r"|params|onnx|gguf|pkl|pickle|joblib|pdparams|index\.json)"
    r"(\.(tar|gz|bz2|xz|zst|lz4|zip|tmp|part))*$"
)
_NO_WEIGHTS = re.compile(
    r"^\.|(tokenizer|piece|bpe|spm)\.model$|tfevents|^(saved_model|keras_metadata|fingerprint|graph)\.pb"
    r"|\.(png|jpe?g|gif|webp|bmp|tiff?|svg|pdf|mp[34]|avi|wav|flac|log|pyc?|md|html|meta|wandb)(\.gz)?$"
)


def natural_key(path: Path) -> tuple[list[list[str | int]], str]:
    """Sorts epoch 9 before epoch 10, in either case."""
    runs = (re.split(r"([0-9]+)", part.casefold()) for part in path.parts)
    parts = [[int(run) if at % 2 else run for at, run in enumerate(part)] for part in runs]
    return parts, str(path)


def is_numbered(name: str) -> bool:
    """Whether the name gives a point in training: `epoch=3.ckpt`, `checkpoint-500`."""
    return bool(_steps(name))


def _steps(name: str) -> list[int]:
    return [int(number) for number in _STEP.findall(without_parts(name))]


def series_of(path: Path) -> str:
    """The name without its numbers."""
    return re.sub(r"\d+", "#", path.name.casefold())


def without_parts(name: str) -> str:
    """The name that all ranks and shards have in common."""
    return _PART.sub("#", name.casefold())


def parts_of(name: str) -> list[str]:
    return _PART.findall(name.casefold())


def ranks_of(name: str) -> list[int]:
    return [int(number) for number in _RANK.findall(name.casefold())]


def _stem(path: Path) -> str:
    name = without_parts(path.name)
    return _SUFFIXES.sub("", name) or name


def place_of(folder: Path) -> tuple[str, ...]:
    """What the folders of one save have in common: `rank0/step_5` and `rank1/step_5`."""
    parts = tuple(map(without_parts, folder.parts))
    return (*parts[:-1], "#") if _COMPONENT.fullmatch(folder.name.casefold()) else parts


def label_of(path: Path) -> Label:
    """What files of one save share when they lie among others: `model_10` and `optimizer_10`."""
    stem = _stem(path)
    if labels := _steps(stem) or _LABEL.findall(stem):
        return (*_RUN.findall(stem), *(int(it) if str(it).isdigit() else it for it in labels))
    if "#" in stem or _ACCESSORY.search(stem) or _COMPONENT.fullmatch(stem):
        return ()
    # `model` goes with `optimizer`, but `model_a` is not `model_b`.
    words = re.findall(r"[a-z]+", re.sub("pytorch|diffusion", "", stem))
    return () if all(map(_WEIGHTS.search, words)) or _WEIGHTS.fullmatch(stem) else (stem,)


def suggests_weights(path: Path) -> bool:
    return bool(_WEIGHTS.search(_stem(path))) and not is_accessory(path)


def is_accessory(path: Path) -> bool:
    """Whether the name says that it holds no weights: `optimizer.pt`, `input_mean.npy`."""
    stem = _stem(path)
    if re.search(
        "model|weight|^(bf16_)?zero_", stem
    ):  # ZeRO keeps weights in its optimizer's files.
        return False
    if _ACCESSORY.search(stem) or path.parent.name.casefold() in ("optim", "optimizer"):
        return True
    return _is_general(path) and bool(_RECORD.search(stem))


def is_nondescript(path: Path) -> bool:
    """Whether nothing in the name speaks for weights: an accessory, or `table.npy`."""
    return is_accessory(path) or (_is_general(path) and not _LABEL.search(_stem(path)))


def _is_general(path: Path) -> bool:
    """Whether its format serves any data, and its name does not say weights."""
    name = path.name.casefold()
    return bool(_GENERAL_SUFFIX.search(name)) and not _WEIGHTS.search(name)


def is_unfinished(path: Path) -> bool:
    return bool(_UNFINISHED.search(re.sub(r"temp[-_=]?\d", "", path.name.casefold())))


def has_checkpoint_suffix(path: Path) -> bool:
    return bool(_CHECKPOINT_SUFFIX.search(path.name.casefold()))


def holds_no_weights(path: Path) -> bool:
    return bool(_NO_WEIGHTS.search(path.name.casefold()))


def is_named_like_checkpoint(path: Path) -> bool:
    if holds_no_weights(path):
        return False
    has_own_suffix = re.fullmatch(r"\.[A-Za-z]\w{0,7}", path.suffix) and not is_numbered(
        path.suffix
    )
    return has_checkpoint_suffix(path) or (is_numbered(path.name) and not has_own_suffix)


def save_folder(path: Path, within: Path | None) -> Path | None:
    """The folder, such as `checkpoint-500`, if all that it holds makes one save with `path`.

    Folders above what was given may be named anything, so only the nearest few are tried.
    """
    around = [path, *path.parents] if path.is_dir() else list(path.parents)
    folders = [
        folder
        for at, folder in enumerate(around)
        if (at < 2 or folder.is_relative_to(within) if within else at < 4)
    ]
    named = {it: set(_steps(name_of(it))) for it in folders if _STEP_FOLDER.match(name_of(it))}
    if nearest := next((folder for folder, steps in named.items() if steps), None):
        own = _steps(path.relative_to(nearest).name)
        if not own or named[nearest].intersection(own):
            # Transformers puts DeepSpeed's `global_step500` inside `checkpoint-500`.
            return [folder for folder, steps in named.items() if steps & named[nearest]][-1]
    # The number of any other folder may be that of a job or a seed, with many saves in it.
    for folder in folders[:2]:
        is_save = name_of(folder).isdigit() or is_numbered(name_of(folder))
        if is_save and (folder == path or not _LABEL.search(_stem(path))):
            return folder
    return None


def name_of(folder: Path) -> str:
    """Also for `.` and `..`."""
    return folder.resolve().name if folder.name in ("", "..") else folder.name
