"""Which of a folder's files is its checkpoint."""

import re
from collections.abc import Callable, Iterable

from tensorferry._storage.header import FormatError

_USUAL = ("model.safetensors", "diffusion_pytorch_model.safetensors")
# A variant, such as ".fp16", may come before the index's last suffix.
_INDEX = re.compile(r"(.*)\.safetensors\.index(.*)\.json")
_NUMBERING = re.compile(r"[-_.]?(\d+)[-_.]?of[-_.]?(\d+)", re.IGNORECASE)
# A save adds this and eight hex digits to its shards' names, so that they overwrite no others.
SAVE_TAG = "-save"
_TAG = rf"{SAVE_TAG}[0-9a-f]{{8}}"
OWN_SHARD = re.compile(rf"model-\d{{5,}}-of-\d{{5,}}({_TAG})?\.safetensors")
_OTHER_FORMAT = re.compile(
    r"\.(bin|pt|pth|ckpt|h5|hdf5|keras|msgpack|gguf|ggml|onnx|pb|tflite|mlmodel|mlpackage|nemo|ot"
    r"|pdparams|engine|plan)(\.index.*\.json)?$"
)
_TRAINING_STATE = re.compile(
    r"training_args|trainer_state|optimizer|scheduler|scaler|sampler|rng_state"
)
_FRAMEWORK_OR_VARIANT = re.compile(r"(?<![^_])(pytorch|tf|flax)_|\.(fp|bf)\d+")


def choose(
    names: Iterable[str],
    shards_of: Callable[[str], set[str]],
    tensors_of: Callable[[str], set[str]],
) -> str:
    """The name of a file or an index.

    ``shards_of`` gives the files that an index lists, and ``tensors_of`` the tensors of either.
    """
    # macOS leaves "._" companions beside the files that it copies.
    names = sorted(name for name in names if not name.startswith("."))
    indexes = [name for name in names if _INDEX.fullmatch(name)]
    usual = (name for file in _USUAL for name in (file, f"{file}.index.json") if name in names)
    # The single file comes first, since it is what `save` and `pull` write beside old shards.
    chosen = next(usual, None) or _only_checkpoint(names, indexes, shards_of)
    for index in indexes:
        if single_file(index) == chosen and shards_of(index) > {chosen}:
            raise FormatError(f"{chosen} may be the model or a shard of {index}, so name one")
    _refuse_rivals(chosen, names, indexes, shards_of, tensors_of)
    return chosen


def _refuse_rivals(
    chosen: str,
    names: list[str],
    indexes: list[str],
    shards_of: Callable[[str], set[str]],
    tensors_of: Callable[[str], set[str]],
) -> None:
    """Another checkpoint with the same tensors may be the newer one, unless it is a variant."""
    stem = single_file(chosen).partition(".")[0]
    files = [name for name in names if name.endswith(".safetensors") and not _is_shard(name)]
    others = [name for name in files + indexes if single_file(name).partition(".")[0] != stem]
    if not others:
        return
    own_shards = shards_of(chosen) if chosen in indexes else set()
    others = [name for name in others if name not in own_shards and not _TRAINING_STATE.match(name)]
    tensors = tensors_of(chosen) if others else set()
    for other in others:
        if shared := tensors & tensors_of(other):
            raise FormatError(f"{chosen} and {other} both hold {min(shared)!r}, so name one")


def _only_checkpoint(
    names: list[str], indexes: list[str], shards_of: Callable[[str], set[str]]
) -> str:
    files = [name for name in names if name.endswith(".safetensors")]
    found = [index for index in indexes if single_file(index) not in files]
    listed = {shard for index in indexes for shard in shards_of(index)}
    singles = set(map(single_file, indexes))
    loose = [name for name in files if name in singles or name not in listed]
    found += [name for name in loose if not _is_shard(name)]
    wholes = {single_file(name) if name in indexes else name for name in found}
    for name in loose:
        if _is_shard(name) and single_file(name) not in wholes:
            raise FormatError(f"it holds shards, such as {name}, but their index is missing")
    if len(found) > 1:
        raise FormatError(f"it holds several checkpoints, so name one: {', '.join(found)}")

    others = [n for n in names if _OTHER_FORMAT.search(n) and not _TRAINING_STATE.match(n)]
    advice = "which is probably a pickle or another framework's model: convert it"
    if not found:
        hint = f", only {others[0]}, {advice}" if others else ""
        raise FormatError(f"the folder holds no safetensors file or index{hint}")
    for other in others:
        if _model(other) != _model(found[0]):
            raise FormatError(
                f"{found[0]} may be only an adapter or a part, since it lies beside {other}, "
                f"{advice}, or name the file to load"
            )
    return found[0]


def _is_shard(name: str) -> bool:
    # Numbers may start at 0, so "0 of 1" can be the first of two.
    return any((int(number), int(last)) != (1, 1) for number, last in _NUMBERING.findall(name))


def single_file(name: str) -> str:
    """The name that the checkpoint of this index or shard would have as one file."""
    if index := _INDEX.fullmatch(name):
        return index.expand(r"\1\2.safetensors")
    return _NUMBERING.sub("", re.sub(_TAG, "", name))


def _model(name: str) -> str:
    """What the names of one model's files share in every format."""
    stem = _OTHER_FORMAT.sub("", single_file(name)).removesuffix(".safetensors")
    return _FRAMEWORK_OR_VARIANT.sub("", stem)


def is_companion(name: str) -> bool:
    """Whether a file in a model's folder goes with its weights, as its config and tokenizer do."""
    is_weights = ".safetensors" in name or _OTHER_FORMAT.search(name.removesuffix("_data"))
    return not (name.startswith(".") or is_weights or _TRAINING_STATE.match(name))
