"""A Mosquitto broker and its subscribers on loopback, for tests and benchmarks."""

import getpass
import json
import os
import secrets
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion

from harness.cameras import find_free_port
from harness.live import wait_until

MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin")
USERNAME, PASSWORD = "site", "hunter2/of@the#broker"


class Broker:
    """It saves its retained messages and sessions in `directory` when it stops."""

    def __init__(self, directory: Path, *config_lines: str) -> None:
        directory.mkdir()
        self.port, self._config = find_free_port(), directory / "mosquitto.conf"
        self.url = f"mqtt://{USERNAME}:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}"
        subprocess.run(["mosquitto_passwd", "-b", "-c", directory / "passwords", USERNAME, PASSWORD], check=True)
        lines = [f"user {getpass.getuser()}", "log_dest none", f"password_file {directory}/passwords"]
        lines += ["persistence true", f"persistence_location {directory}/", f"listener {self.port} 127.0.0.1"]
        self._config.write_text("\n".join([*lines, *config_lines, ""]))
        self.start()

    def start(self) -> None:
        self._process = subprocess.Popen([MOSQUITTO, "-c", self._config])
        wait_until(self._is_listening)

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def read_retained(self) -> dict[str, str]:
        """The payloads that a new subscriber is sent, by topic."""
        with Subscriber(self) as subscriber:
            return {message.topic: message.payload.decode() for message in subscriber.messages if message.retain}

    def _is_listening(self) -> bool:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Subscriber:
    """Receives every topic. It reconnects to its session, so the broker queues what it would otherwise miss."""

    def __init__(self, broker: Broker) -> None:
        self.messages: list[MQTTMessage] = []
        self._client = Client(CallbackAPIVersion.VERSION2, secrets.token_hex(8), clean_session=False)
        self._client.username_pw_set(USERNAME, PASSWORD)
        self._client.reconnect_delay_set(1, 1)
        self._client.on_message = lambda _client, _data, message: self.messages.append(message)
        self._client.connect("127.0.0.1", broker.port)
        self._client.subscribe("#", 1)
        self._client.loop_start()
        self._client.publish(marker := f"marker/{secrets.token_hex(8)}", "sent", 1)
        wait_until(lambda: self.list_payloads(marker))  # it follows the retained messages

    def list_payloads(self, topic: str) -> list[str]:
        return [message.payload.decode() for message in self.messages if message.topic == topic]

    def list_events(self, prefix: str = "gaitdef") -> list[dict[str, Any]]:
        return [json.loads(payload) for payload in self.list_payloads(f"{prefix}/events")]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.disconnect()
        self._client.loop_stop()
