"""The topics, which are laid out as Frigate's are, and their description for Home Assistant's device discovery."""

import hashlib
import json
import re
from dataclasses import dataclass
from importlib.metadata import version
from typing import get_args

from gaitdef.service.settings import MqttBroker
from gaitdef.service.vocabulary import CameraState

_VERSION = version("gaitdef")


@dataclass(frozen=True)
class Topics:
    broker: MqttBroker

    @property
    def node_id(self) -> str:
        """Identifies this installation among the broker's clients and Home Assistant's devices."""
        return _make_identifier(self.broker.topic_prefix)

    @property
    def availability(self) -> str:
        return f"{self.broker.topic_prefix}/available"

    @property
    def events(self) -> str:
        return f"{self.broker.topic_prefix}/events"

    def get_camera_topic(self, camera: str, leaf: str) -> str:
        return f"{self.broker.topic_prefix}/{camera}/{leaf}"

    def list_retained_filters(self) -> list[str]:
        """Topic filters that match every camera's retained topics."""
        camera_filters = [self.get_camera_topic("+", leaf) for leaf in ("state", "last_sighting")]
        return [self._get_discovery_topic("+"), *camera_filters] if self.broker.discovery_prefix else camera_filters

    def build_discovery_payloads(self, camera: str) -> dict[str, str]:
        """The payload that makes `camera` a device in Home Assistant, by topic. Empty if discovery is turned off."""
        if not self.broker.discovery_prefix:
            return {}
        object_id, last_sighting = _make_identifier(camera), self.get_camera_topic(camera, "last_sighting")
        # A template that renders as None makes the state unknown. Home Assistant refuses one of over 255 characters.
        sensors: dict[str, dict[str, object]] = {
            "state": {
                "state_topic": self.get_camera_topic(camera, "state"),
                "device_class": "enum",
                "options": get_args(CameraState),
            },
            "last_person": {
                "value_template": "{{ (value_json.get('name') or value_json.get('subject') or 'None')[:255] }}",
                "json_attributes_topic": last_sighting,
                "icon": "mdi:walk",
            },
            "last_seen": {"value_template": "{{ value_json.get('at') }}", "device_class": "timestamp"},
            "last_direction": {
                "value_template": "{{ value_json.get('direction') }}",
                "device_class": "enum",
                "options": ("in", "out"),
            },
        }
        device_id = f"{self.node_id}:{camera}"
        components = {
            key: {
                "platform": "sensor",
                "name": key.replace("_", " ").capitalize(),
                "unique_id": f"{device_id}:{key}",
                "state_topic": last_sighting,
            }
            | options
            for key, options in sensors.items()
        }
        components["sighting"] = {
            "platform": "device_automation",
            "automation_type": "trigger",
            "topic": self.get_camera_topic(camera, "sighting"),
            "type": "sighting",
            "subtype": "person",
        }
        payload = {
            "device": {"identifiers": [device_id], "name": camera, "manufacturer": "gaitdef", "model": "Camera"},
            "origin": {"name": "gaitdef", "sw_version": _VERSION},
            "availability_topic": self.availability,
            "qos": 1,
            "components": components,
        }
        return {self._get_discovery_topic(object_id): json.dumps(payload)}

    def _get_discovery_topic(self, object_id: str) -> str:
        return f"{self.broker.discovery_prefix}/device/{self.node_id}/{object_id}/config"


def _make_identifier(name: str) -> str:
    """`name` in the characters that a discovery topic allows. A hash keeps apart names such as `a.b` and `a:b`."""
    identifier = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return name if identifier == name else f"{identifier}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
