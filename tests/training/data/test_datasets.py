import os
import pickle
import tarfile

import cv2
import numpy as np
import pytest

from gaitdef.model import synthetic
from gaitdef.model.errors import WalkError
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from gaitdef.training.data.corpus import DataError, Label
from gaitdef.training.data.datasets import CorpusOptions, build_people_filter, read_corpus, read_pickle

RAW = synthetic.render_walk(1, frames=12)
ALIGNED = convert_masks_to_walk(RAW).clip().masks
OPENGAIT = np.pad(ALIGNED * 255, ((0, 0), (0, 0), (10, 10)))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, content) if path.suffix == ".npy" else path.write_bytes(content)


def write_frames(folder):
    for number, mask in enumerate(RAW, 1):
        write(folder / f"frame-{number}.png", cv2.imencode(".png", mask)[1].tobytes())


def test_every_layout_gives_the_same_walk(tmp_path):
    root = tmp_path / "set"
    write_frames(root / "001/nm-01/090")
    write_frames(tmp_path / "002/bg-01/018")
    with tarfile.open(root / "002.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "002", "002")
    write(root / "003/nm-01/090/090.pkl", pickle.dumps(OPENGAIT))
    write(root / "004/cl-02/180.npy", ALIGNED)
    write(root / "100/U0_D0_BG/01_0/01_0-rgbs.pkl", pickle.dumps(np.zeros((3, 3, 8, 8))))
    write(root / "100/U0_D0_BG/01_0/01_0-sils.pkl", pickle.dumps(OPENGAIT))
    write_frames(root / "Zoë/monday")
    write(root / "Zoë/tuesday.npy", RAW)
    for litter in ("README.txt", "__MACOSX/001/._x.png", "001/.DS_Store", "001/nm-01/090/Thumbs.db"):
        write(root / litter, b"litter")

    corpus = read_corpus(root)
    assert corpus.skipped == []
    assert ["/".join(label) for label in corpus.labels] == [
        "001/nm-01/090",
        "002/bg-01/018",
        "003/nm-01/090",
        "004/cl-02/180",
        "100/U0_D0_BG/01_0",
        "Zoë/monday/",
        "Zoë/tuesday/",
    ]
    for walk in corpus.walks:
        np.testing.assert_array_equal(walk, ALIGNED)


def test_what_is_skipped_is_reported(tmp_path, capsys):
    root = tmp_path / "set"
    write(root / "a/good.npy", ALIGNED)
    write(root / "a/cut.npy", ALIGNED)
    os.truncate(root / "a/cut.npy", 500)
    write(root / "b.tar.gz", b"not an archive")
    first = read_corpus(root)
    assert first.labels == [Label("a", "good", "")]
    assert [line.split(":")[0] for line in first.skipped] == ["a/cut", "b"]
    assert "Skipped a/cut" in capsys.readouterr().err

    write(root / "a/cut.npy", ALIGNED[:1])
    assert [len(walk) for walk in read_corpus(root).walks] == [1, 12]


def test_a_directory_of_frames_takes_its_own_rate_and_links_are_followed_or_reported(tmp_path):
    write_frames(tmp_path / "elsewhere")
    write(tmp_path / "elsewhere/fps.npy", np.float64(12.5))
    (camera_directory := tmp_path / "set/ada/door").mkdir(parents=True)
    (camera_directory / "monday").symlink_to(tmp_path / "elsewhere")
    (camera_directory / "tuesday.mp4").symlink_to(tmp_path / "missing")
    corpus = read_corpus(tmp_path / "set", options=CorpusOptions(is_by_camera=True))
    assert (corpus.labels, len(corpus.walks[0])) == ([Label("ada", "monday", "door")], 2 * len(RAW) - 1)
    assert [line.split(":")[0] for line in corpus.skipped] == ["ada/door/tuesday"]


def test_no_copy_of_the_masks_outlives_the_data(tmp_path):
    cache_directory = tmp_path / "cache/gaitdef"
    write(cache_directory / f"{'3f' * 16}.npz", b"masks that release 0.5.0 cached")
    write(cache_directory / "detr-resnet-50.safetensors", b"weights")
    write(tmp_path / "set/a/good.npy", ALIGNED)
    read_corpus(tmp_path / "set")
    files = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {"good.npy", "detr-resnet-50.safetensors"}


def test_other_modalities_are_never_taken_for_walks(tmp_path):
    random = np.random.default_rng(0)
    body_models, clouds = random.normal(size=(12, 85)), [random.normal(size=(200 + n, 3)) for n in range(12)]
    contents = {
        "gait3d/cam1/seq0/sils-seq0.pkl": OPENGAIT,
        "gait3d/cam1/seq0/smpls-seq0.pkl": body_models,
        "sustech/00-nm/000/00-000-LiDAR-PCDs.pkl": clouds,
        "sustech/00-nm/000/01-000-LiDAR-PCDs_depths.pkl": random.integers(0, 255, (12, 3, 64, 64), np.uint8),
        "sustech/00-nm/000/05-000-Camera-Sils_aligned.pkl": OPENGAIT,
        "sustech/00-nm/000/06-000-Camera-Sils_raw.pkl": RAW,
        "two/nm/nm-01.pkl": OPENGAIT,
        "two/nm/nm-02.pkl": OPENGAIT,
        "without/a/a.pkl": body_models,
        "without/b/b.pkl": clouds,
        "without/poses.pkl": random.normal(size=(12, 17, 3)),
    }
    for name, content in contents.items():
        write(tmp_path / "set" / name, pickle.dumps(content))
    write(tmp_path / "set/without/smpl.npy", body_models)

    corpus = read_corpus(tmp_path / "set")
    labels = ["/".join(label) for label in corpus.labels]
    assert labels == ["gait3d/cam1/seq0", "sustech/00-nm/000", "two/nm/nm-01", "two/nm/nm-02"]
    assert all(np.array_equal(walk, ALIGNED) for walk in corpus.walks)
    assert [line.split(":")[0] for line in corpus.skipped] == [f"without/{n}" for n in ("a", "b", "poses", "smpl")]


def test_an_empty_or_missing_folder_is_explained(tmp_path):
    with pytest.raises(DataError, match="holds no walks"):
        read_corpus(tmp_path)
    with pytest.raises(DataError, match="not a folder"):
        read_corpus(tmp_path / "missing")


def test_people_are_chosen_by_name_and_range():
    names = ["001", "074", "075", "7", "ada", "ada-2"]
    assert list(filter(build_people_filter("001-074, ada"), names)) == ["001", "074", "7", "ada"]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("array", [OPENGAIT, np.asfortranarray(OPENGAIT), ALIGNED.astype(">f4"), list(ALIGNED > 0)])
def test_pickled_arrays_are_read(array, protocol):
    np.testing.assert_array_equal(read_pickle(pickle.dumps(array, protocol)), array)


def test_a_pickle_runs_no_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for content in (Maker(), np.array([Maker()]), np.array([None]), {"masks": 1}):
        with pytest.raises(WalkError, match="not a plain array"):
            read_pickle(pickle.dumps(content))
    assert not (tmp_path / "made").exists()
