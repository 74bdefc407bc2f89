"""Synthetic embeddings with the statistics of real ones, to fill galleries larger than any data set."""

from pathlib import Path

import numpy as np
from scipy import sparse

from gaitdef.gallery.storage import catalog, store
from gaitdef.gallery.storage.database import Database
from gaitdef.gallery.storage.schema import compute_subject_digest, embeddings, galleries, generate_id, subjects, walks
from gaitdef.gallery.storage.vectors import encode_embedding

WALKS_PER_PERSON = 5
BLOCK_SIZE = 10_000
_TYPICAL_STATISTICS = {"magnitude": 1.1, "yardstick": 0.53}  # about the shipped model's


class EmbeddingGenerator:
    """Draws synthetic people and walks with the covariance of real embeddings.

    People's centres have the real walks' total covariance, scaled to the between-person fraction of variance.
    Each person's walks have the real within-person covariance. A draw is a sum of real rows with random signs, which
    has the covariance of those rows.

    The file is an .npz of `embeddings` (walks, strips, dim) and `names` that begin with the person and a slash.
    """

    def __init__(self, file: Path) -> None:
        with np.load(file) as data:
            self.real, names = data["embeddings"].astype(np.float32), data["names"]
        self.owners = np.unique([name.split("/")[0] for name in names], return_inverse=True)[1]
        self.shape = self.real.shape[1:]
        flat = self.real.reshape(len(self.real), -1)
        means = np.stack([flat[self.owners == owner].mean(0) for owner in range(self.owners.max() + 1)])
        self._centre, self._within = flat.mean(0), flat - means[self.owners]
        total = flat - self._centre
        self._between = total * np.sqrt(1 - np.square(self._within).sum() / np.square(total).sum())
        lengths = np.linalg.norm(self.real, axis=2)
        self._lengths = lengths.mean(0) if (lengths.std(0) < 0.01 * lengths.mean(0)).all() else None

    def block(self, block_index: int) -> tuple[list[str], np.ndarray]:
        """Owners and embeddings. The first block ends with every tenth real walk."""
        rng = np.random.default_rng(block_index)
        vectors = self.walks(np.repeat(self.people(BLOCK_SIZE // WALKS_PER_PERSON, rng), WALKS_PER_PERSON, 0), rng)
        owners = [f"filler-{block_index}-{row // WALKS_PER_PERSON}" for row in range(BLOCK_SIZE)]
        if block_index == 0:
            real = np.arange(0, len(self.real), 10)[: BLOCK_SIZE // 2]
            vectors[-len(real) :], owners[-len(real) :] = self.real[real], [f"real-{n}" for n in self.owners[real]]
        return owners, vectors

    def probes(self, count: int) -> dict[str, np.ndarray]:
        """New walks of people in the first block, real and synthetic, and of synthetic strangers."""
        enrolled, rng = (
            self.people(BLOCK_SIZE // WALKS_PER_PERSON, np.random.default_rng(0)),
            np.random.default_rng([0, 1]),
        )
        unenrolled = np.flatnonzero(np.arange(len(self.real)) % 10)
        return {
            "real": self.real[rng.permutation(unenrolled)[:count]],
            "enrolled": self.walks(enrolled[:count], rng),
            "stranger": self.walks(self.people(count, rng), rng),
        }

    def people(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._centre + _sample_rows(self._between, count, 32, rng)

    def walks(self, people: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw one walk for each of these people."""
        walks = (people + _sample_rows(self._within, len(people), 8, rng)).reshape(-1, *self.shape)
        if self._lengths is not None:
            walks *= (self._lengths / np.sqrt(np.einsum("nsd,nsd->ns", walks, walks)))[..., None]
        return walks


def _sample_rows(rows: np.ndarray, count: int, terms: int, rng: np.random.Generator) -> np.ndarray:
    weights = rng.choice(np.float32([-1, 1]), count * terms) / np.float32(terms**0.5)
    indices = rng.integers(len(rows), size=count * terms)
    return sparse.csr_array((weights, indices, np.arange(count + 1) * terms), shape=(count, len(rows))) @ rows


def fill_gallery(database: Database, gallery: str, fingerprint: str, filler: EmbeddingGenerator, size: int) -> None:
    """Adds blocks until the gallery has had `size` walks, straight into the tables. They have no masks."""
    with database.write() as db:
        store.set_gallery(db, gallery)
        state = catalog.get_state(db, gallery)
    version = state.version
    for start in range(version, size, BLOCK_SIZE):
        owners, vectors = filler.block(start // BLOCK_SIZE)
        people = {owner: generate_id() for owner in owners}
        rows = [
            {"id": generate_id(), "gallery_id": state.id, "subject_id": people[owner], "version": version + offset}
            for offset, owner in enumerate(owners, 1)
        ]
        first_rows = dict(zip(owners[::-1], rows[::-1], strict=True))
        version += len(rows)
        with database.write() as db:
            if database.path:
                db.exec_driver_sql("PRAGMA cache_size = -1000000")
            db.execute(
                subjects.insert(),
                [
                    {"id": people[owner], "gallery_id": state.id, "version": row["version"]}
                    | {"subject": owner, "digest": compute_subject_digest(state.id, owner)}
                    for owner, row in first_rows.items()
                ],
            )
            db.execute(walks.insert(), [{**row, "digest": row["id"], "frames": 0, "created_at": 0} for row in rows])
            db.execute(
                embeddings.insert(),
                [
                    {"walk_id": row["id"], "fingerprint": fingerprint, "vector": encode_embedding(vector)}
                    | _TYPICAL_STATISTICS
                    for row, vector in zip(rows, vectors, strict=True)
                ],
            )
            db.execute(galleries.update().where(galleries.c.id == state.id).values(version=version))
    database.engine.dispose()  # closing the connections frees the large page cache set above
