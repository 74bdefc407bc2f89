"""What the review inbox keeps in a new scene, and what confirming a pass there does to later searches, over HTTP.

Two thirds of KTH's people are enrolled outdoors, and the rest are strangers. Each third is left out in turn.
The data set's labels stand in for the reviewer. `benchmarks.accuracy.site_data` gives the layout of DATA.

python -m benchmarks.accuracy.reviews DATA [--cache DIRECTORY] [--step 2]
"""

import io
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from pydantic import SecretStr

from benchmarks.accuracy.labelled import WalkEvaluator, build_parser, format_rate
from benchmarks.accuracy.site_data import ENROLLED, LabelledWalk, read_kth
from gaitdef.cli.demo import serve_in_background
from gaitdef.client import Client, Conflict, Refused, replies
from gaitdef.service.api.app import create_app
from gaitdef.service.settings import Settings

_KEY = "the-admin-key-of-this-benchmark"
_FOLD_COUNT = 3
Outcomes = dict[str, list[bool]]  # by the row of the table


@cache
def encode_walk(walk: LabelledWalk, step: int = 1) -> bytes:
    masks, seconds = walk.load()
    np.savez_compressed(file := io.BytesIO(), masks=masks[::step], timestamps=seconds[::step])
    return file.getvalue()


class Fold:
    """One gallery, and the passes of its people and of strangers in one new scene."""

    def __init__(
        self, client: Client, enrolled: Sequence[LabelledWalk], passes: Sequence[LabelledWalk], step: int
    ) -> None:
        self._step = step
        self._client, self._passes = client, defaultdict[str, list[LabelledWalk]](list)
        for walk in passes:
            self._passes[walk.label.person].append(walk)
        for walk in enrolled:
            try:
                client.enrol(walk.label.person, encode_walk(walk), source="first")
            except Refused:
                continue
        self._people = {item["subject"] for item in client.list_subjects()}
        self._reviews: list[replies.ReviewReply] = []

    def measure(self, outcomes: Outcomes) -> None:
        self._client.set_gallery(review_days=1)
        before = self._search_passes()
        self._record_inbox(outcomes, before)
        self._record_answers(outcomes, "0. Before", before, taught=[], first_index=1)
        people = sorted(self._people & self._passes.keys())
        half = len(people) // 2
        outcomes["0. Before: later passes of the people who stay unconfirmed in stage 1 named"] += [
            bool((reply := before[walk]) and reply["subject"] == person)
            for person in people[half:]
            for walk in self._passes[person][1:]
        ]
        for stage, taught, new_people, index in (
            ("1. Half have one pass", people[:half], people[:half], 0),
            ("2. All have one pass", people, people[half:], 0),
            ("3. All have two passes", people, people, 1),
        ):
            for person in new_people:
                self._confirm_pass(outcomes, self._passes[person][index])
            self._record_answers(outcomes, stage, self._search_passes(), taught, index + 1)
        for review in self._reviews:
            self._client.withdraw_review(review["search_id"] or "", review["id"])
        outcomes["4. Withdrawn: the answer and candidates are as before"] += [
            reply is None or all(reply[name] == before[walk][name] for name in ("subject", "candidates"))
            for walk, reply in self._search_passes().items()
        ]
        self._client.erase_gallery("default")

    def _search(self, walk: LabelledWalk) -> replies.SearchReply | None:
        try:
            return self._client.identify(encode_walk(walk, self._step), source="new")
        except Refused:
            return None

    def _search_passes(self) -> dict[LabelledWalk, replies.SearchReply | None]:
        return {walk: self._search(walk) for passes in self._passes.values() for walk in passes}

    def _record_inbox(self, outcomes: Outcomes, answers: dict[LabelledWalk, replies.SearchReply | None]) -> None:
        nearest = {item["search_id"]: item["subject"] for item in self._client.list_pending_reviews(decision="unknown")}
        for person, passes in self._passes.items():
            missed = [reply for walk in passes if (reply := answers[walk]) and not reply["subject"]]
            listed = [nearest.get(reply["search_id"]) for reply in missed]
            if person not in self._people:
                outcomes["Inbox: strangers' passes that are kept"] += map(bool, listed)
            elif missed:
                outcomes["Inbox: missed people with a pass in it"].append(any(listed))
                outcomes["Inbox: missed people with a pass under their own name"].append(person in listed)
                outcomes["Inbox: missed people's passes that are kept"] += map(bool, listed)

    def _confirm_pass(self, outcomes: Outcomes, walk: LabelledWalk) -> None:
        for days in (0, 1):  # empties the inbox, as a reviewer who keeps up would
            self._client.set_gallery(review_days=days)
        review, reply = None, self._search(walk)
        try:
            review = reply and self._client.review_search(
                reply["search_id"], "confirmed", subject=walk.label.person, enrol=True
            )
        except Conflict, Refused:  # it was not kept, its person is not a candidate, or it is unfit to enrol
            review = None
        self._reviews += filter(None, [review])
        outcomes["Inbox: passes that could be confirmed and enrolled"].append(bool(review))

    def _record_answers(
        self,
        outcomes: Outcomes,
        stage: str,
        answers: dict[LabelledWalk, replies.SearchReply | None],
        taught: Sequence[str],
        first_index: int,
    ) -> None:
        for person, passes in self._passes.items():
            names = [(reply := answers[walk]) and reply["subject"] for walk in passes]
            if person not in self._people:
                outcomes[f"{stage}: strangers named"] += map(bool, names)
                continue
            group = "confirmed people" if person in taught else "other enrolled people"
            outcomes[f"{stage}: later passes of {group} named"] += [name == person for name in names[first_index:]]
            outcomes[f"{stage}: given another's name"] += [name not in (person, None) for name in names]
            if person in taught and first_index == 1:
                outcomes[f"{stage}: their third passes alone"] += [name == person for name in names[2:3]]


def main() -> None:
    parser = build_parser(__doc__, "a directory with a directory for each site")
    parser.add_argument("--step", type=int, default=1, help="2 searches every second frame, as a slower camera would")
    args = parser.parse_args()
    walks = list(read_kth(args.data / "kth"))
    enrolled = [walk for walk in walks if walk.role == ENROLLED]
    people = sorted({walk.label.person for walk in enrolled})
    embedder = WalkEvaluator(args.model, args.cache).embedder
    with tempfile.TemporaryDirectory() as data_directory:
        app = create_app(Settings.model_construct(data_dir=Path(data_directory), api_key=SecretStr(_KEY)), embedder)
        with serve_in_background(app, 0) as url, Client(url, _KEY, use_proxy=False) as client:
            for scene in ("indoors", "other clothes"):
                outcomes, passes = defaultdict[str, list[bool]](list), [walk for walk in walks if walk.role == scene]
                for fold in range(_FOLD_COUNT):
                    residents = [walk for walk in enrolled if walk.label.person not in people[fold::_FOLD_COUNT]]
                    Fold(client, residents, passes, args.step).measure(outcomes)
                print(f"\nKTH, {scene}", flush=True)
                for row, values in sorted(outcomes.items()):
                    print(f"  {row}: {format_rate(values)}", flush=True)


if __name__ == "__main__":
    main()
