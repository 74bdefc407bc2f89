import pytest
import torch
from safetensors.torch import save_file

from gaitdef.model.errors import ModelError
from gaitdef.model.features.registration import Schedule
from gaitdef.model.network.model_file import Preprocessing, compute_fingerprint, load_model, save_model


def test_a_model_file_round_trips(build_narrow_network, tmp_path):
    net, info = build_narrow_network("swift")
    net.parts.data = net.parts.data.half().float()
    save_model(tmp_path / "model", net, info)
    loaded, loaded_info = load_model(tmp_path / "model")
    assert loaded_info == info
    torch.testing.assert_close(loaded.state_dict(), net.state_dict(), atol=0, rtol=0)
    assert compute_fingerprint(loaded, loaded_info) == compute_fingerprint(net, info)


def test_the_fingerprint_depends_only_on_what_affects_embeddings(build_narrow_network):
    net, info = build_narrow_network("swift")

    def fingerprint_with(**changes):
        return compute_fingerprint(net, info.model_copy(update=changes))

    original = fingerprint_with()
    assert fingerprint_with(name="other", calibration={"a": 1}) == original
    assert fingerprint_with(registration=Schedule(steps=4)) != original
    assert fingerprint_with(preprocessing=Preprocessing(face_left=True)) != original
    net.parts.data[0, 0, 0] += 1
    assert fingerprint_with() != original


def test_invalid_model_files_are_refused(build_narrow_network, tmp_path):
    net, info = build_narrow_network("swift")
    untrained = info.training.model_copy(update={"iterations": 0})
    save_model(tmp_path / "untrained", net, info.model_copy(update={"training": untrained}))
    save_model(tmp_path / "cannot do", net, info.model_copy(update={"preprocessing": Preprocessing(fps=30)}))
    save_model(tmp_path / "size mismatch", net, build_narrow_network("swift", dim=5)[1])
    save_file(net.state_dict(), tmp_path / "no gaitdef header")
    torch.save(net.state_dict(), tmp_path / "cannot be read")
    net.parts.data[0] = torch.nan
    save_model(tmp_path / "not finite", net, info)
    for path in [*tmp_path.iterdir(), tmp_path / "No such file"]:
        with pytest.raises(ModelError) as caught:
            load_model(path)
        assert path.name in str(caught.value).replace(str(path), "")


def test_the_shipped_model_names_its_data_and_terms():
    provenance = load_model()[1].training
    assert "CASIA-B" in provenance.data and "Research only" in provenance.terms
    assert max(provenance.people) == "074"
