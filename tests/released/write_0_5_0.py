"""Writes `0.5.0.tar.xz`: files that release 0.5.0 stored for synthetic walks, and its replies about them.

Run it from a checkout of that release: `PYTHONPATH=src:. python write_0_5_0.py OUTPUT_FILE`.
"""

import json
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from gaitdef.model.video.encoding import encode
from harness.cameras import PASSWORD, Web
from harness.live import GAITDEF, Server, environment, small_model, synthetic_npy
from harness.scenes import Crossing, scene

SUBJECTS = "/galleries/default/subjects"
LISTINGS = ("/galleries", SUBJECTS, f"{SUBJECTS}/ada/walks", "/keys", "/cameras", "/webhooks", "/jobs", "/sightings")


def write_fixtures(directory, web):
    model_path = small_model(directory)
    with Server(directory, command=(sys.executable, "-m", "harness.stand_in"), model=model_path) as server:

        def send(method, path, **options):
            reply = server.http.request(method, path, **options).raise_for_status()
            return reply.json() if reply.content else None

        def enrol(subject, walk, gallery="default", **fields):
            send("POST", f"/galleries/{gallery}/subjects/{subject}/walks", files={"walk": walk}, data=fields)

        clip = encode(scene([Crossing(1)]))
        enrol("ada", clip, name="Ada Åberg", consent="form 7", expires_at="2999-01-01T00:00:00Z")
        for person, subject in enumerate(("erased", "old-id", "mistyped", "merged-then-erased", "target"), 2):
            enrol(subject, synthetic_npy(person), name=f"Name of {subject}", consent=f"form {person}")
        enrol("visitor", synthetic_npy(9), gallery="visitors")
        keys = {name: send("POST", "/keys", json={"name": name, "role": "enrol"})["key"] for name in ("desk", "lost")}
        job = send("POST", "/jobs", params={"budget": 1000, "recorded_at": "2027-01-01T08:00:00Z"}, content=clip)
        while not send("GET", f"/jobs/{job['job_id']}")["finished_at"]:
            time.sleep(0.2)
        [sighting] = server.items("/sightings")
        send("POST", f"/searches/{sighting['search_id']}/reviews", json={"verdict": "confirmed"})
        camera = {"url": web.url.replace("//", f"//admin:{PASSWORD}@") + "/mjpeg", "region": [0, 0, 99, 99]}
        send("PUT", "/cameras/door", json=camera)
        send("PUT", "/cameras/lobby", json=camera | {"gallery": "visitors"})
        webhook = send("POST", "/webhooks", json={"url": f"{web.url}/hook?token={PASSWORD}"})
        subprocess.run([*GAITDEF, "gallery", "backup", directory / "backup.db"], env=environment(directory), check=True)

        send("DELETE", f"{SUBJECTS}/erased")
        send("POST", f"{SUBJECTS}/old-id/id", json={"subject": "new-id"})
        enrol("corrected", synthetic_npy(4))
        send("POST", f"{SUBJECTS}/mistyped/merge", json={"into": "corrected"})
        send("POST", f"{SUBJECTS}/merged-then-erased/merge", json={"into": "target"})
        for path in (f"{SUBJECTS}/target", "/galleries/visitors", "/keys/lost"):
            send("DELETE", path)
        send("PUT", "/cameras/door", json=camera | {"budget": 5})
        expected = {
            "search": send("POST", "/identify", content=synthetic_npy(3)),
            "listings": {path: server.items(path) for path in (*LISTINGS, "/audit")},
            "keys": keys,
            "webhook_secret": webhook["secret"],
            "origin": web.url,
            "password": PASSWORD,
        }
    (directory / "expected.json").write_text(json.dumps(expected, indent=1))
    assert not (directory / "gaitdef.db-wal").exists()
    return [directory / "gaitdef.db", directory / "backup.db", directory / "expected.json", model_path]


def clear_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, Web() as web, tarfile.open(sys.argv[1], "w:xz") as archive:
        for path in write_fixtures(Path(directory), web):
            archive.add(path, path.name, filter=clear_owner)
