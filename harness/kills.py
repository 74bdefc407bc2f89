"""kill -9 the service, again and again, while clients enrol, search and delete synthetic walks.

Every acknowledged enrolment and search must survive, and no acknowledged erasure may be reverted.
"""

import random
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from harness.live import Server, generate_walk_npy, write_small_model

SUBJECTS = "/galleries/default/subjects"
FAULTS = ("lost", "brought_back", "searches_not_audited", "erased_but_on_disk")
CLIENTS = 4
MAX_SUBJECTS_PER_CLIENT = 20  # subjects per client, so that one search can return them all


@dataclass
class Client:
    """Tracks what the service acknowledged. A request interrupted by a kill is in doubt: it may have been applied."""

    rng: random.Random
    enrolled: set[str] = field(default_factory=set)
    erased: set[str] = field(default_factory=set)
    in_doubt: set[str] = field(default_factory=set)
    searches: set[str] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)

    def work(self, http: httpx.Client) -> None:
        with suppress(httpx.TransportError):
            while True:
                self.step(http)

    def step(self, http: httpx.Client) -> None:
        action, walk = self.rng.choice(["enrol", "enrol", "search", "erase"]), generate_walk_npy(self.rng.randrange(4))
        if action == "search":
            reply = http.post("/identify?top_k=100", content=walk).raise_for_status().json()
            self.searches.add(reply["search_id"])
            self.compare({candidate["subject"] for candidate in reply["candidates"]})
        elif action == "enrol" and len(self.enrolled) < MAX_SUBJECTS_PER_CLIENT:
            self.in_doubt.add(subject := f"person-{uuid.uuid4().hex}")
            http.post(f"{SUBJECTS}/{subject}/walks", content=walk).raise_for_status()
            self.enrolled.add(subject)
        elif self.enrolled:
            action = "erase"
            self.in_doubt.add(subject := self.rng.choice(sorted(self.enrolled)))
            self.enrolled.remove(subject)
            http.delete(f"{SUBJECTS}/{subject}").raise_for_status()
            self.erased.add(subject)
        else:
            return
        self.in_doubt.clear()
        self.counts[action] += 1

    def compare(self, present: set[str]) -> None:
        self.counts["lost"] += len(self.enrolled - present)
        self.counts["brought_back"] += len(self.erased & present)

    def check(self, listed: set[str], returned: set[str], audited: set[str], disk: bytes) -> None:
        self.enrolled |= self.in_doubt & listed
        self.erased |= self.in_doubt - listed
        self.in_doubt.clear()
        self.compare(listed)
        self.compare(returned)
        self.counts["searches_not_audited"] += len(self.searches - audited)
        self.counts["erased_but_on_disk"] += sum(subject.encode() in disk for subject in self.erased)


def measure_kills(kills: int, workers: int = 1) -> dict[str, int]:
    rng, clients = random.Random(0), [Client(random.Random(seed)) for seed in range(CLIENTS)]
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(CLIENTS) as pool:
        data_dir = Path(directory)
        model = write_small_model(data_dir)
        for run_index in range(kills + 1):
            with Server(data_dir, workers, model=model) as server:
                server.http.put("/galleries/default", json={}).raise_for_status()
                search = server.http.post("/identify?top_k=100", content=generate_walk_npy(0)).raise_for_status().json()
                returned = {candidate["subject"] for candidate in search["candidates"]}
                listed = {item["subject"] for item in server.items(SUBJECTS)}
                audited = {row["id"] for row in server.items("/audit")}
                disk = b"".join(file.read_bytes() for file in data_dir.iterdir())
                for client in clients:
                    client.check(listed, returned, audited, disk)
                if run_index < kills:
                    futures = [pool.submit(client.work, server.http) for client in clients]
                    time.sleep(rng.uniform(1, 2))
                    server.kill()
                    for future in futures:
                        future.result()
    return {
        "kills": kills,
        **{name: sum(client.counts[name] for client in clients) for name in ("enrol", "search", "erase", *FAULTS)},
    }
