"""Reads a data set's directory of masks or videos, on every core. No readable copy of a mask outlives the data."""

import io
import os
import pickle
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, delayed  # type: ignore[import-untyped]
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from gaitdef.model.decode.archives import TIMING_NAMES
from gaitdef.model.decode.files import Parts, get_single_video
from gaitdef.model.decode.names import is_image_name
from gaitdef.model.errors import WalkError
from gaitdef.model.mask_format import MIN_BODY_HEIGHT
from gaitdef.model.silhouette.reading import build_unchecked_walk, convert_masks_to_walk
from gaitdef.model.silhouette.sequence import read_sequence
from gaitdef.model.silhouette.walk import Walk
from gaitdef.training.data.clips import ClipReader, prune_cache
from gaitdef.training.data.corpus import Corpus, DataError, Label, PackedWalks
from gaitdef.uploads import MAX_BYTES, is_ignored_path

_NUMPY_CONSTRUCTORS = {"_reconstruct", "_frombuffer", "ndarray", "dtype"}
# The errors that the pickle documentation lists for loading, and those that a corrupt length or operand causes.
_PICKLE_ERRORS = (
    *(pickle.PickleError, AttributeError, EOFError, LookupError),
    *(TypeError, ValueError, OverflowError, MemoryError),
)

ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")
_SILHOUETTE_PATTERN = re.compile(r"(?<![a-z])sil(s|h[a-z]*)?(?![a-z])", re.IGNORECASE)

console = Console(stderr=True, markup=False, highlight=False, emoji=False)
_MAX_PRINTED_SKIPS = 20

Files = dict[PurePosixPath, Callable[[], bytes]]  # a function that reads each file, by its path under the person
ClipPath = tuple[str, ...]  # a clip's directories under its person, and then its name


class LabelledClip[Content](NamedTuple):
    person: str
    path: ClipPath
    content: Content


class _RecordedCall:
    """Replaces NumPy's constructors while unpickling. It records their arguments and state, and runs nothing."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in _NUMPY_CONSTRUCTORS:
            return _RecordedCall
        if (module, name) == ("_codecs", "encode"):  # protocol 2 encodes bytes with this call
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it would call {module}.{name}")


def _build_array(unpickled: object) -> NDArray[Any]:
    match unpickled:
        case _RecordedCall(state=None, arguments=(content, _RecordedCall() as dtype, shape, order, *_)):  # protocol 5
            pass
        case _RecordedCall(state=(_, shape, _RecordedCall() as dtype, fortran, content)):
            order = "F" if fortran else "C"
        case _:
            raise _build_pickle_error("it holds something else")
    match dtype:
        case _RecordedCall(state=(_, str(byte_order), *_), arguments=(str(code), *_)):
            try:
                return np.frombuffer(content, byte_order + code).reshape(shape, order=order)
            except (TypeError, ValueError, SyntaxError) as error:
                raise _build_pickle_error(error) from error
    raise _build_pickle_error("its array has no type")


def read_pickle(content: bytes) -> NDArray[Any] | list[NDArray[Any]]:
    """One array of frames, or a list of frames."""
    try:
        unpickled = _Unpickler(io.BytesIO(content)).load()
    except _PICKLE_ERRORS as error:
        raise _build_pickle_error(error) from error
    frames = [_build_array(frame) for frame in unpickled] if isinstance(unpickled, list) else _build_array(unpickled)
    # Refuse frames that are too small to be images. Data sets also pickle body models, poses and point clouds, with a
    # vector or a small table for each frame.
    for shape in {frame.shape for frame in frames} if isinstance(frames, list) else {frames.shape[1:]}:
        if sum(size >= MIN_BODY_HEIGHT for size in shape) < 2:
            raise _build_pickle_error(f"its frames have the shape {shape}, which is no image")
    return frames


def _build_pickle_error(cause: object) -> WalkError:
    return WalkError("pickle", f"The pickle is not a plain array of masks: {cause}.")


def strip_archive_suffix(name: str) -> str:
    archive = next((extension for extension in ARCHIVE_SUFFIXES if name.lower().endswith(extension)), None)
    return name[: -len(archive)] if archive else PurePosixPath(name).stem


def _read_file(path: Path) -> bytes:
    """Reads at most one byte past an upload's limit, which the decoders then refuse. A pickle has no limit."""
    with path.open("rb") as file:
        return file.read(-1 if _is_pickle(PurePosixPath(path.name)) else MAX_BYTES + 1)


def _list_files(source: Path, person: str, entries: Sequence[Path]) -> Files:
    """The files of the archive `source`, or those among and under the `entries` of the directory `source`."""
    if source.is_dir():
        paths = (path for entry in entries for path in (entry, *entry.rglob("*", recurse_symlinks=True)))
        return {
            PurePosixPath(path.relative_to(source).as_posix()): partial(_read_file, path)
            for path in paths
            if path.is_file() or not path.exists()  # a broken link is reported when it is read
        }
    files: Files = {}
    with tarfile.open(source) as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                parts = PurePosixPath(member.name).parts
                files[PurePosixPath(*(parts[1:] if parts[0] == person else parts))] = file.read().__bytes__
    return files


def _group_clips(files: Files) -> dict[ClipPath, list[PurePosixPath]]:
    """Group files into clips: a directory of frames is one clip, and so is any other file.

    Pickles that hold a walk's other modalities are skipped.
    """
    paths = sorted(path for path in files if not is_ignored_path(str(path)))
    # OpenGait's data sets keep poses, body models, point clouds and colour frames in pickles beside the silhouettes.
    with_silhouettes = {path.parent for path in paths if _is_pickle(path) and _SILHOUETTE_PATTERN.search(path.stem)}
    stem_counts = Counter((path.parent, strip_archive_suffix(path.name)) for path in paths)
    clips = defaultdict(list)
    for path in paths:
        if _is_pickle(path) and path.parent in with_silhouettes and not _SILHOUETTE_PATTERN.search(path.stem):
            continue
        stem = strip_archive_suffix(path.name)
        is_timing = path.suffix.lower() == ".npy" and stem.lower() in TIMING_NAMES
        if path.parent.parts and (is_image_name(path.name) or is_timing or _is_directory_pickle(path)):
            clips[path.parent.parts].append(path)
        else:
            clips[*path.parent.parts, stem if stem_counts[path.parent, stem] == 1 else path.name].append(path)
    return clips


def _is_pickle(path: PurePosixPath) -> bool:
    return path.suffix.lower() == ".pkl"


def _is_directory_pickle(path: PurePosixPath) -> bool:
    """Whether this pickle holds its directory's walk, as OpenGait's 090/090.pkl and seq0/sils-seq0.pkl do."""
    directory = path.parent.name
    is_named = _SILHOUETTE_PATTERN.search(path.stem) and (
        directory in path.stem or _SILHOUETTE_PATTERN.fullmatch(path.stem)
    )
    return _is_pickle(path) and (path.stem == directory or bool(is_named))


def find_pickled_frames(parts: Parts) -> NDArray[Any] | list[NDArray[Any]] | None:
    """The frames of the first pickle among `parts`, if there is one."""
    return next((read_pickle(content) for name, content in parts if _is_pickle(PurePosixPath(name))), None)


def build_people_filter(people: str | None) -> Callable[[str], bool]:
    """A filter for people's names. `people` lists names and numeric ranges, such as "001-074,ada"; None means all."""
    if people is None:
        return lambda _: True
    names = {name.strip() for name in people.split(",")}
    spans = [range(int(ends[1]), int(ends[2]) + 1) for name in names if (ends := re.fullmatch(r"(\d+)-(\d+)", name))]
    return lambda name: name in names or (name.isdecimal() and any(int(name) in span for span in spans))


def list_people(root: Path, people: str | None) -> dict[str, Path]:
    """The directory or archive of each person under `root` whom `people` selects."""
    if not root.is_dir():
        raise DataError(f"{root} is not a folder. Give the folder that holds one folder or archive for each person.")
    entries = sorted(path for path in root.absolute().iterdir() if not is_ignored_path(path.name))
    archives = {
        strip_archive_suffix(path.name): path for path in entries if path.name.lower().endswith(ARCHIVE_SUFFIXES)
    }
    sources = archives | {path.name: path for path in entries if path.is_dir()}  # the unpacked copy is faster to read
    return {person: sources[person] for person in filter(build_people_filter(people), sorted(sources))}


def read_clips[Content](
    sources: dict[str, Path], decode: Callable[[ClipPath, Parts], Content], skipped: list[str]
) -> list[LabelledClip[Content]]:
    """Calls `decode` for each clip of the people in `sources`, in worker processes, with a progress bar.

    A clip for which it raises WalkError is printed, and added to `skipped` with the cause.
    """
    prune_cache()
    tasks = []  # one for each archive, each subdirectory of a person, and each person's remaining files
    for person, source in sources.items():
        entries = sorted(source.iterdir()) if source.is_dir() else [source]
        groups = [[entry] for entry in entries if entry.is_dir()] + [[entry for entry in entries if not entry.is_dir()]]
        tasks += [delayed(_read_entries)(source, person, group, decode) for group in groups if group]
    clips = []
    results = Parallel(-1, return_as="generator")(tasks)
    for task_clips, task_skipped in track(results, "Reading clips", len(tasks), console=console):
        clips += task_clips
        skipped += task_skipped
    for line in skipped[:_MAX_PRINTED_SKIPS]:
        console.print("".join(character if character.isprintable() else "?" for character in f"Skipped {line}"))
    return sorted(clips, key=lambda clip: clip[:2])


def _read_entries[Content](
    source: Path, person: str, entries: Sequence[Path], decode: Callable[[ClipPath, Parts], Content]
) -> tuple[list[LabelledClip[Content]], list[str]]:
    try:
        files = _list_files(source, person, entries)
    except (tarfile.TarError, EOFError) as error:
        return [], [f"{_decode_name(person)}: The archive is damaged: {error}."]
    clips, skipped = [], []
    for clip_path, paths in _group_clips(files).items():
        name, *path = map(_decode_name, (person, *clip_path))
        try:
            content = decode(clip_path, [(_decode_name(file.name), files[file]()) for file in paths])
            clips.append(LabelledClip(name, tuple(path), content))
        except (WalkError, OSError) as error:
            skipped.append(f"{'/'.join((name, *path))}: {error}")
    return clips, skipped


def _decode_name(name: str) -> str:
    """A file's name as valid text, with an escape for each byte that is not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _decode_walks(reader: ClipReader, _: ClipPath, parts: Parts) -> PackedWalks:
    """Masks give one walk, whatever its quality. An ordinary video gives each pass that the service would accept."""
    if (frames := find_pickled_frames(parts)) is not None:
        return PackedWalks([convert_masks_to_walk(frames, fps=reader.options.fps).clip().masks])
    try:
        sequence = read_sequence(parts, trust_size=True)
    except WalkError as error:
        if error.code != "not_masks" or get_single_video(parts) is None:
            raise
        passes = reader.read_clip(parts)
        walks = [Walk.from_bytes(walk_pass.walk).clip().masks for walk_pass in passes if walk_pass.walk]
        if not walks and (refusal := passes[0].refusal):
            raise WalkError(*refusal) from None
        return PackedWalks(walks)
    if len(sequence.masks) == 1 and sequence.bodies and not is_image_name(parts[0][0]):
        raise WalkError("invalid_array", "The file holds one image or a table of numbers, and not a walk's masks.")
    return PackedWalks([build_unchecked_walk(sequence, reader.options.fps).clip().masks])


class CorpusOptions(NamedTuple):
    reader: ClipReader = ClipReader()
    is_by_camera: bool = False  # the layout is person/camera/clip, and not person/condition/view


def read_corpus(root: Path, people: str | None = None, options: CorpusOptions = CorpusOptions()) -> Corpus:  # noqa: B008
    """Read every walk. Unreadable clips are reported and left out."""
    walks = PackedWalks([])
    corpus = Corpus([], walks, [])
    for person, path, packed in read_clips(
        list_people(root, people), partial(_decode_walks, options.reader), corpus.skipped
    ):
        if len(path) == 1:
            condition, view = path[0], ""
        elif options.is_by_camera:
            condition, view = "/".join(path[1:]), path[0]
        else:
            condition, view = "/".join(path[:-1]), path[-1]
        # A video's later passes are numbered, so that each label is unique.
        conditions = [condition, *(f"{condition}#{number}" for number in range(2, len(packed) + 1))]
        corpus.labels.extend(Label(person, name, view) for name in conditions)
        walks.bits.extend(packed.bits)
    if not corpus.walks:
        selection = f" of {people}" if people else ""
        raise DataError(f"{root} holds no walks{selection}. Lay it out as person/walk or person/condition/view.")
    console.print(f"Read {len(corpus.walks)} walks of {len(corpus.people)} people; skipped {len(corpus.skipped)}.")
    return corpus
