"""What users stored with release 0.3.1 opens in this one."""

from contextlib import closing

import pytest

from gaitdef.cli.demo import ENROLLED
from gaitdef.gallery.scoring.calibration import Calibration
from gaitdef.gallery.storage.database import Database
from gaitdef.model.embedder import Embedder
from gaitdef.model.network.model_file import load_model, save_model
from gaitdef.service.pipeline.calibration import load_calibration
from harness.live import wait_until
from harness.schemas import downgrade_schema

ADA, BEN = ENROLLED["ada"], ENROLLED["ben"]
# The shipped model's calibration in that release, without two long fields that are no longer read.
FORMAT_1 = {
    "format": 1,
    "model": "47779ecfc19cffbb",
    "people": 25,
    "walks_each": 108.84,
    "resolution": 0.003675,
    "caution": 5.153,
    "distance": {"scores": [1.131, 1.205, 1.311, 1.406], "scale": 0.0374},
    "walk_power": 0.2525,
    "lead": {"scores": [0.8468, 0.8874, 0.9421, 0.9727], "scale": 0.02236},
    "far": 1.384,
    "ceiling": 1.205,
    "margin": 0.0748,
    "own": 0.7834,
}
# The same weights' calibration in release 0.5.0, rounded, without its optional fields.
FORMAT_2 = {
    "model": "49dae79087aa9efa",
    "people": 25,
    "walks_each": 54.24,
    "resolution": 0.003674,
    "tail": {"reach": 2.499, "scale": 0.04275},
    "walk_power": 0.3303,
    "search_rate": 1.063,
    "yardstick": 0.5292,
    "magnitude": 1.117,
    "own": 1.465,
}


def test_a_gallery_of_schema_0004_gains_yardsticks_by_itself(start_service, stub_embedder_class, tmp_path):
    old = start_service(stub_embedder_class("released"))
    walk_id = old.enrol("ada", 1, name="Ada", consent="form 7").json()["walk_id"]
    old.stop()
    with closing(Database(f"sqlite:///{tmp_path}/gaitdef.db")) as database, database.write() as db:
        downgrade_schema(db, "0004")
    new = start_service()
    assert wait_until(lambda: new.get("/readyz").is_success)
    [candidate] = (reply := new.identify(1).json())["candidates"]
    assert (reply["subject"], candidate["name"], candidate["walk_id"]) == ("ada", "Ada", walk_id)
    assert new.items("/galleries/default/subjects/ada/walks")[0]["consent"] == "form 7"


def with_calibration(calibration, folder):
    net, info = load_model()
    net = net.copy(net.nuisances)  # the released weights, which have no condition directions
    info = info.model_copy(update={"network": net.config})
    save_model(folder / "released.safetensors", net, info.model_copy(update={"calibration": calibration}))
    return Embedder(folder / "released.safetensors", "cpu")


def test_a_model_file_with_a_format_1_calibration_still_names_people(start_service, tmp_path):
    api = start_service(with_calibration(FORMAT_1, tmp_path))
    api.enrol("ada", ADA)
    assert [api.identify(person, take=1).json()["subject"] for person in (ADA, BEN)] == ["ada", None]
    converted, fitted = api.service.calibration, Calibration.model_validate(FORMAT_2)
    assert converted.tail.compute_quantile(0.01) == pytest.approx(fitted.tail.compute_quantile(0.01), rel=0.1)


def test_a_gallery_of_the_released_model_re_embeds_itself_for_the_shipped_one(
    start_service, shipped_embedder, tmp_path
):
    old = start_service(with_calibration(FORMAT_2, tmp_path))
    old.enrol("ada", ADA)
    before = old.identify(ADA, take=1).json()
    old.stop()
    new = start_service(shipped_embedder)
    wait_until(lambda: new.get("/readyz").is_success)
    after = new.identify(ADA, take=1).json()
    assert shipped_embedder.fingerprint != FORMAT_2["model"]
    assert (before["subject"], after["subject"]) == ("ada", "ada")
    assert after["candidates"][0]["distance"] == pytest.approx(before["candidates"][0]["distance"], abs=1e-3)


@pytest.mark.parametrize("fault", [{"model": "other weights"}, {"distance": None}])
def test_a_foreign_or_damaged_format_1_calibration_is_not_used(fault, tmp_path):
    assert load_calibration(with_calibration(FORMAT_1 | fault, tmp_path)) is None
