"""Large galleries: search time, recall, memory, restart, enrolment and erasure, beside flat FAISS.

The galleries are synthetic: see filler.py, which also describes EMBEDDINGS. They must come from MODEL. A million
walks need 15 GB in FOLDER, which is kept so that a second run need not fill it again. Delete it afterwards.
With --postgres, the galleries go in a temporary PostgreSQL server instead, whose cache is not emptied.

python -m benchmarks.speed.scale EMBEDDINGS FOLDER [--model MODEL] [--sizes 10000 100000 1000000] [--postgres]
"""

import argparse
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import faiss
import numpy as np
import sqlalchemy as sa

from benchmarks.speed.filler import BLOCK_SIZE, EmbeddingGenerator, fill_gallery
from gaitdef.gallery.index.replica import IndexReplicas
from gaitdef.gallery.scoring.decision import COHORT_SIZE
from gaitdef.gallery.storage import catalog, vectors
from gaitdef.gallery.storage.database import Database
from gaitdef.gallery.storage.schema import embeddings, walks
from gaitdef.model.embedder import Embedder
from harness.live import Server, generate_walk_npy

FLAT_PROBES = 5
REQUEST_COUNT = 30


def time_call(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return (time.perf_counter() - started) * 1000


def summarise_latencies(ms: list[float]) -> dict[str, float]:
    return dict(zip(("median", "p95", "max"), np.percentile(ms, [50, 95, 100]).round(1).tolist(), strict=True))


def read_embeddings(database: Database, shape: tuple[int, int]) -> Iterator[tuple[list[str], np.ndarray]]:
    with database.read() as db:
        query = sa.select(walks.c.subject_id, embeddings.c.vector).join_from(walks, embeddings)
        for rows in db.execute(query).partitions(BLOCK_SIZE):
            yield [row.subject_id for row in rows], vectors.decode_embeddings([row.vector for row in rows], shape)


def compute_distances(probes: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """The distance from every probe to every gallery walk, computed independently of the index's code."""
    total = np.zeros((len(gallery), len(probes)), np.float32)
    for strip in range(probes.shape[1]):
        p, g = probes[:, strip], gallery[:, strip]
        p = np.c_[-2 * p, np.ones(len(p), np.float32), (p * p).sum(1)]
        g = np.c_[g, (g * g).sum(1), np.ones(len(g), np.float32)]
        for start in range(0, len(g), 200):  # to stay in the cache
            squared = g[start : start + 200] @ p.T
            total[start : start + 200] += np.sqrt(np.abs(squared, out=squared), out=squared)
    return total.T / probes.shape[1]


def search_exhaustively(database: Database, probes: np.ndarray) -> tuple[list[list[str]], float]:
    """Each probe's nearest people, and flat FAISS's median time. It takes a block at a time, to fit in memory."""
    best: list[dict[str, float]] = [{} for _ in probes]
    flat_ms = np.zeros(FLAT_PROBES)
    for owners, block in read_embeddings(database, probes.shape[1:]):
        faiss.omp_set_num_threads(os.cpu_count())
        flat = faiss.IndexFlatL2(block[0].size)
        flat.add(block.reshape(len(block), -1))
        flat_ms += [time_call(lambda f=flat, p=probe: f.search(p.reshape(1, -1), 20)) for probe in probes[:FLAT_PROBES]]
        for people, row in zip(best, compute_distances(probes, block), strict=True):
            for column in np.argpartition(row, 100)[:100].tolist():
                people[owners[column]] = min(float(row[column]), people.get(owners[column], np.inf))
            for subject_id in sorted(people, key=people.get)[1 + COHORT_SIZE :]:
                del people[subject_id]
    return [sorted(people, key=people.get) for people in best], float(np.median(flat_ms))


def measure_searches(
    database: Database, embedder: Embedder, probes: dict[str, np.ndarray], compare: bool
) -> dict[str, object]:
    all_probes, replicas = np.concatenate(list(probes.values())), IndexReplicas(embedder.fingerprint, embedder.shape)
    truth, flat_ms = search_exhaustively(database, all_probes) if compare else ([], 0)
    results = []
    with database.read() as db:
        index = replicas.get_index(db, catalog.get_state(db, "default"))
        index.refit_shortlist()
        while replicas.store_packs(database):
            pass
        if database.path:
            with database.path.open("rb") as file:  # evict the database from the page cache: a repeatable worst case
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        ms = [time_call(lambda probe=probe: results.append(index.search(probe).neighbours)) for probe in all_probes]
        warm_ms = [time_call(lambda probe=probe: index.search(probe)) for probe in all_probes]
    result = {
        "search_ms": summarise_latencies(ms),  # starting with nothing in the page cache
        "search_again_ms": summarise_latencies(warm_ms),  # with those embeddings in the page cache
        "load_after_searches": round(os.getloadavg()[0], 1),
    }
    if not compare:
        return result
    kinds = np.repeat(list(probes), [len(group) for group in probes.values()])
    is_correct = np.array([people[0].subject_id == exact[0] for people, exact in zip(results, truth, strict=True)])
    cohort = [
        np.isin(exact, [p.subject_id for p in people]).mean() for people, exact in zip(results, truth, strict=True)
    ]
    return result | {
        "flat_faiss_ms": round(flat_ms, 1),
        "times_faster": round(flat_ms / np.median(ms), 1),
        "top_person_found": {kind: f"{is_correct[kinds == kind].sum()}/{len(probes[kind])}" for kind in probes},
        "cohort_found": round(float(np.mean(cohort)), 4),
    }


def measure_service(directory: Path, url: str, model: Path | None) -> dict[str, object]:
    """Through a real server, with synthetic walkers. Times leave out reading and embedding the walk."""
    ms: dict[str, list[float]] = {"enrol_ms": [], "search_and_decide_ms": [], "erase_ms": []}
    with Server(directory, model=model, device="cpu", database_url=url, api_key=secrets.token_hex()) as server:

        def time_stage(name: str, path: str, person: int) -> float:
            timing = (
                server.http.post(path, content=generate_walk_npy(person)).raise_for_status().headers["server-timing"]
            )
            return float(re.search(rf"{name};dur=([\d.]+)", timing)[1])

        subjects = server.http.get("/galleries/default/subjects?limit=1000").json()["items"]
        for person in range(REQUEST_COUNT):
            ms["enrol_ms"].append(time_stage("store", f"/galleries/default/subjects/new-{person}/walks", person))
            ms["search_and_decide_ms"].append(time_stage("search", "/identify", person))
        for subject in [item["subject"] for item in subjects[-REQUEST_COUNT:]] + [
            f"new-{n}" for n in range(REQUEST_COUNT)
        ]:
            subject_path = f"/galleries/default/subjects/{subject}"
            ms["erase_ms"].append(
                time_call(lambda subject_path=subject_path: server.http.delete(subject_path).raise_for_status())
            )
        peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]
    return {
        "restart_s": round(server.start_seconds, 1),
        "peak_resident_mb": int(peak) // 1024,
        **{name: summarise_latencies(latencies) for name, latencies in ms.items()},
        "load_after_service": round(os.getloadavg()[0], 1),
    }


@contextmanager
def start_postgres() -> Iterator[str]:
    from harness.postgres import Postgres  # it needs the postgres extra

    with Postgres() as server:
        yield server.new_database()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("embeddings", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", type=lambda path: Path(path).resolve())
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000, 1_000_000], help=f"in {BLOCK_SIZE}s")
    parser.add_argument("--probes", type=int, default=300, help="of each of three kinds")
    parser.add_argument("--times-only", action="store_true", help="leave out recall and flat FAISS, which are slow")
    parser.add_argument("--postgres", action="store_true")
    arguments = parser.parse_args()
    filler, embedder = EmbeddingGenerator(arguments.embeddings), Embedder(arguments.model, "cpu")
    for size in arguments.sizes:
        (directory := arguments.folder.resolve() / str(size)).mkdir(parents=True, exist_ok=True)
        with start_postgres() if arguments.postgres else nullcontext(f"sqlite:///{directory}/gaitdef.db") as url:
            with closing(Database(url)) as database:
                fill_gallery(database, "default", embedder.fingerprint, filler, size)
                result = measure_searches(database, embedder, filler.probes(arguments.probes), not arguments.times_only)
            print(
                json.dumps({"synthetic_walks": size, **result, **measure_service(directory, url, arguments.model)}),
                flush=True,
            )
