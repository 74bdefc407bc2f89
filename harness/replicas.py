"""Two replicas on PostgreSQL, with clients that enrol, search, erase and revoke, each request on either replica.

One replica and then the database are killed with kill -9. No answer may be stale, and nothing acknowledged lost.
The walks are synthetic and the model is a small one with random weights.
"""

import random
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx

from harness import kills
from harness.live import Server, generate_walk_npy, write_small_model
from harness.postgres import Postgres

FAULTS = ("lost", "brought_back", "searches_not_audited", "revoked_key_worked", "other_errors")


class Client(kills.Client):
    def run_until_stopped(self, replicas: list[Server], stop: threading.Event) -> None:
        while not stop.is_set():
            first, second = (replica.http for replica in self.rng.sample(replicas, 2))
            try:
                for subject in list(self.in_doubt):  # erase it, and check nothing about it afterwards
                    if (reply := first.delete(f"{kills.SUBJECTS}/{subject}")).status_code != 404:
                        reply.raise_for_status()
                    self.in_doubt.remove(subject)
                self.step(first)
                self.search(second)
                if self.rng.random() < 0.2:
                    self.revoke(first, second)
            except httpx.TransportError:
                self.counts["no_answer"] += 1
                stop.wait(0.05)
            except httpx.HTTPStatusError as error:
                code = error.response.json()["code"]
                self.counts[code if error.response.status_code == 503 else "other_errors"] += 1
                stop.wait(0.05)

    def search(self, http: httpx.Client) -> None:
        reply = http.post("/identify?top_k=100", content=generate_walk_npy(0)).raise_for_status().json()
        self.searches.add(reply["search_id"])
        self.compare({candidate["subject"] for candidate in reply["candidates"]})
        self.counts["search"] += 1

    def revoke(self, first: httpx.Client, second: httpx.Client) -> None:
        key = first.post("/keys", json={"name": uuid.uuid4().hex}).raise_for_status().json()
        headers = {"Authorization": f"Bearer {key['key']}"}
        second.get("/model", headers=headers).raise_for_status()
        first.delete(f"/keys/{key['name']}").raise_for_status()
        self.counts["revoked_key_worked"] += second.get("/model", headers=headers).is_success
        self.counts["revoke"] += 1


def measure_replicas(postgres: Postgres, seconds: float) -> dict[str, Any]:
    """Run the scenario, with `seconds` of load before, between and after the kills."""
    clients, stop = [Client(random.Random(seed)) for seed in range(kills.CLIENTS)], threading.Event()
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack, ThreadPoolExecutor(len(clients) + 2) as pool:
        shared = {"database_url": postgres.new_database(), "api_key": uuid.uuid4().hex}
        model = write_small_model(Path(directory))

        def start_replica(name: str) -> Server:
            return stack.enter_context(Server(Path(directory, name), model=model, **shared))

        replicas = list(pool.map(start_replica, "ab"))  # both at once, on an empty database
        replicas[0].http.put("/galleries/default", json={}).raise_for_status()
        futures = [pool.submit(client.run_until_stopped, replicas, stop) for client in clients]
        try:
            time.sleep(seconds)
            replicas[0].kill()
            replicas[0] = start_replica("a")
            time.sleep(seconds)
            postgres.kill()
            outage = {replica.http.get("/readyz").status_code for replica in replicas}
            time.sleep(seconds / 2)
            postgres.start()
            recovered = {replica.http.get("/readyz").status_code for replica in replicas}
            time.sleep(seconds)
        finally:
            stop.set()
        for future in futures:
            future.result()
        for replica in replicas:
            listed = {item["subject"] for item in replica.items(kills.SUBJECTS)}
            audited = {row["id"] for row in replica.items("/audit")}
            for client in clients:
                client.compare(listed)
                client.counts["searches_not_audited"] += len(client.searches - audited)
                client.search(replica.http)
                client.searches &= audited
    counts = sum((client.counts for client in clients), Counter())
    return {**counts, **{name: counts[name] for name in FAULTS}, "outage": sorted(outage), "healed": sorted(recovered)}
