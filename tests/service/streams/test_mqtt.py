"""Publishing to a real Mosquitto. The sightings are written straight to the database."""

import json
import logging
import ssl
import time
from contextlib import ExitStack

import pytest
import trustme
from pydantic import ValidationError

from gaitdef.gallery.storage import catalog
from gaitdef.service import doctor
from gaitdef.service.settings import Settings, parse_mqtt_url
from gaitdef.service.storage import sightings
from gaitdef.service.storage.audit import Event
from gaitdef.service.streams.mqtt import publisher
from harness.broker import MOSQUITTO, PASSWORD, Broker, Subscriber
from harness.cameras import HttpCamera, find_free_port
from harness.live import wait_until

pytestmark = pytest.mark.skipif(MOSQUITTO is None, reason="Mosquitto is not installed")
LAST_SIGHTING, SUBJECTS = "gaitdef/door/last_sighting", "/galleries/default/subjects"


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path / "broker") as broker:
        yield broker


@pytest.fixture
def subscriber(broker):
    with Subscriber(broker) as subscriber:
        yield subscriber


@pytest.fixture
def start_site(start_service, broker, subscriber, stub_video_models):
    """Starts a service that publishes, with Ada, Ben and the offline camera `door`."""

    def start_site(query="", **settings):
        api = start_service(mqtt_url=broker.url + query, **settings)
        api.camera_url = f"{stack.enter_context(HttpCamera()).url}/absent"
        for person, subject in enumerate(("ada", "ben")):
            api.enrol(subject, person, name=subject.title())
        api.put("/cameras/door", json={"url": api.camera_url}).raise_for_status()
        wait_until(lambda: "offline" in subscriber.list_payloads("gaitdef/door/state"))
        return api

    with ExitStack() as stack:
        yield start_site


def add_sighting(api, subject, age_seconds=0, gallery="default", camera="door"):
    with api.service.database.write() as db:
        gallery_id = catalog.lock_gallery_id(db, gallery)
        subject_ref = catalog.get_subject_id(db, gallery_id, subject)
        details = {"candidates": [{"subject_ref": subject_ref}]}
        search = Event("identify", "service", "match", gallery=gallery, subject_ref=subject_ref, details=details)
        columns = {"camera": camera, "start": 0, "end": 1, "at": time.time() - age_seconds, "direction": "in"}
        columns |= {"box": dict.fromkeys(("seconds", "left", "top", "right", "bottom"), 0), "extrapolated": False}
        columns |= {"false_match_probability": 0, "false_match_target": 0.01}
        sightings.store_matches(db, gallery_id, [sightings.Match(search, columns)])
    return search.id


def wait_for_last_person(broker, expected_name, expected_subject):
    def is_expected():
        sighting = json.loads(broker.read_retained().get(LAST_SIGHTING, "{}"))
        return (sighting.get("name"), sighting.get("subject")) == (expected_name, expected_subject)

    wait_until(is_expected, 15)  # before a refresh or an expiry could hide a missed change


def test_the_last_sighting_follows_a_rejection_a_rename_a_merge_and_an_erasure(start_site, broker, subscriber):
    api = start_site()
    add_sighting(api, "ben", age_seconds=600)
    search_id = add_sighting(api, "ada")
    wait_for_last_person(broker, "Ada", "ada")
    api.post(f"/searches/{search_id}/reviews", json={"verdict": "rejected"}).raise_for_status()
    wait_for_last_person(broker, "Ben", "ben")
    wait_until(lambda: subscriber.list_events()[-1]["type"] == "review")
    api.patch(f"{SUBJECTS}/ben", json={"name": "Zoë"}).raise_for_status()
    wait_for_last_person(broker, "Zoë", "ben")
    api.post(f"{SUBJECTS}/ben/merge", json={"into": "ada"}).raise_for_status()
    wait_for_last_person(broker, "Ada", "ada")
    api.delete(f"{SUBJECTS}/ada").raise_for_status()
    wait_until(lambda: subscriber.list_events()[-1]["type"] == "erasure")
    wait_for_last_person(broker, None, None)
    assert [event["type"] for event in subscriber.list_events()] == ["camera", *["sighting"] * 2, "review", "erasure"]
    [trigger] = map(json.loads, subscriber.list_payloads("gaitdef/door/sighting"))  # Ben's was too old for one
    assert (trigger["name"], trigger["direction"]) == ("Ada", "in")


def test_changes_during_an_outage_are_published_after_a_restart(start_site, start_service, broker, subscriber, caplog):
    caplog.set_level(logging.DEBUG, "gaitdef")
    api = start_site()
    api.put("/cameras/yard.1", json={"url": api.camera_url})
    add_sighting(api, "ada")
    wait_for_last_person(broker, "Ada", "ada")
    wait_until(lambda: subscriber.list_payloads("gaitdef/yard.1/state")[-1:] == ["offline"])
    [config] = (json.loads(text) for topic, text in broker.read_retained().items() if "/gaitdef/yard_1_" in topic)
    assert config["components"]["last_person"]["state_topic"] == "gaitdef/yard.1/last_sighting"
    broker.stop()
    wait_until(lambda: "Nothing is published" in caplog.text)
    unsent_id = add_sighting(api, "ada")
    api.delete(f"{SUBJECTS}/ada")
    api.delete("/cameras/yard.1")
    api.stop()
    broker.start()
    assert "Ada" in broker.read_retained()[LAST_SIGHTING]
    start_service(mqtt_url=broker.url)
    wait_until(lambda: "erasure" in [event["type"] for event in subscriber.list_events()])
    door_topics = {"gaitdef/door/state", LAST_SIGHTING, "homeassistant/device/gaitdef/door/config"}
    assert broker.read_retained()[LAST_SIGHTING] == "{}"
    wait_until(lambda: broker.read_retained().keys() == {"gaitdef/available", *door_topics})
    assert unsent_id not in [event["data"].get("search_id") for event in subscriber.list_events()]
    assert "hunter2" not in caplog.text


def test_two_workers_publish_each_event_once_and_only_the_chosen_gallery(start_site, start_service, broker, subscriber):
    first = start_site(query := "?gallery=default&discovery_prefix=")
    second = start_service(mqtt_url=broker.url + query)
    first.enrol("cy", 2, gallery="private")
    first.put("/cameras/vault", json={"url": first.camera_url, "gallery": "private"}).raise_for_status()
    add_sighting(first, "cy", gallery="private", camera="vault")
    search_ids = []

    def list_published_ids():
        return [event["data"]["search_id"] for event in subscriber.list_events() if event["type"] == "sighting"]

    for stop in (first.stop, second.stop):
        search_ids.append(add_sighting(second, "ada"))
        wait_until(lambda: search_ids[-1] in list_published_ids())
        stop()
    wait_until(lambda: subscriber.list_payloads("gaitdef/available") == ["online", "offline"] * 2)
    assert list_published_ids() == search_ids
    assert not [message for message in subscriber.messages if "vault" in message.topic or "config" in message.topic]


def test_a_retained_name_expires_with_its_retention_or_without_the_service(start_site, broker, monkeypatch):
    api = start_site(sighting_days=4 / 86_400)
    add_sighting(api, "ada")
    wait_for_last_person(broker, "Ada", "ada")
    wait_until(lambda: broker.read_retained().get(LAST_SIGHTING) == "{}", 15)
    monkeypatch.setattr(publisher, "_NAME_EXPIRY_SECONDS", 1)
    add_sighting(api, "ben")
    wait_for_last_person(broker, "Ben", "ben")
    api.stop()
    wait_for_last_person(broker, None, None)


def test_an_event_that_the_access_list_refuses_is_kept_and_the_cause_logged(tmp_path, start_service, caplog):
    (access_list := tmp_path / "acl").write_text("user site\ntopic gaitdef/available\ntopic marker/#\n")
    with Broker(tmp_path / "broker", f"acl_file {access_list}") as broker, Subscriber(broker) as subscriber:
        api = start_service(mqtt_url=broker.url)
        api.enrol("ada", 1)
        wait_until(lambda: subscriber.list_payloads("gaitdef/available"))
        search_id = add_sighting(api, "ada")
        wait_until(lambda: "refused a message on gaitdef/events: Not authorized" in caplog.text)
        broker.stop()
        access_list.write_text("user site\ntopic #\n")
        broker.start()
        assert wait_until(subscriber.list_events)[0]["data"]["search_id"] == search_id


def test_doctor_names_the_cause_of_a_failed_connection(tmp_path, monkeypatch):
    authority, tls_port = trustme.CA(), find_free_port()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "broker.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Broker(tmp_path / "broker", f"listener {tls_port} 127.0.0.1", f"certfile {pem}", f"keyfile {pem}") as broker:
        tls_url = broker.url.replace("mqtt:", "mqtts:").replace(f":{broker.port}", f":{tls_port}")
        causes_by_url = {
            broker.url.replace("hunter2", "hunter3"): "Not authorized",
            tls_url: "SSL_CERT_FILE",
            tls_url.replace("mqtts:", "mqtt:"): "closed the connection",
        }
        for url, cause in causes_by_url.items():
            finding = doctor._check_broker(parse_mqtt_url(url))
            assert finding.state == "fail" and cause in finding.detail and "hunter" not in finding.detail
        monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, str(tmp_path / "ca.pem"))
        assert doctor._check_broker(parse_mqtt_url(tls_url)).state == "ok"


@pytest.mark.parametrize("password", [PASSWORD, "1/hunter2", "1?hunter2", "1#hunter2", "[hunter2"])
def test_a_password_that_is_not_percent_encoded_is_refused_without_being_quoted(password):
    with pytest.raises(ValidationError, match="percent-encode") as raised:
        Settings(mqtt_url=f"mqtt://site:{password}@127.0.0.1")
    assert "hunter2" not in str(raised.value)
