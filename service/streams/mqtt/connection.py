"""One MQTT 5 connection, driven by the calling thread.

It never reconnects: Paho would then resend its unacknowledged messages, which may name someone who has been erased.
"""

import ssl
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import truststore
from paho.mqtt.client import Client, MQTTMessage, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from gaitdef.service.settings import MqttBroker
from gaitdef.service.storage.events import POLL_SECONDS

_TIMEOUT_SECONDS = 10  # for the broker's acknowledgement
_KEEPALIVE_SECONDS = 20  # the broker publishes the will after 1.5 times this without a packet
_CONNECT_PACKET_ID = 0  # MQTT's own start at 1


class BrokerError(Exception):
    """Its text names the cause and never holds the credentials."""


class Message(NamedTuple):
    topic: str
    payload: str  # an empty one deletes the topic's retained message
    is_retained: bool = False
    expiry_seconds: int | None = None  # after which the broker discards its retained and queued copies


class BrokerConnection:
    """The constructor and every method but `close` raise `BrokerError`."""

    def __init__(self, broker: MqttBroker, client_id: str, will: Message | None = None) -> None:
        """The broker closes any other connection that has `client_id`, and publishes `will` when this one ends."""
        self.retained_topics: set[str] = set()  # those that matched a subscription
        self._reason_codes: dict[int | None, Sequence[ReasonCode]] = {}  # of acknowledgements, by packet id
        self._client = client = Client(CallbackAPIVersion.VERSION2, client_id, protocol=MQTTv5)
        acknowledge = self._reason_codes.__setitem__
        client.on_connect = lambda _client, _data, _flags, code, _properties: acknowledge(_CONNECT_PACKET_ID, [code])
        client.on_publish = lambda _client, _data, packet_id, code, _properties: acknowledge(packet_id, [code])
        client.on_subscribe = lambda _client, _data, packet_id, codes, _properties: acknowledge(packet_id, codes)
        client.on_message = lambda _client, _data, message: self._record_topic(message)
        client.username_pw_set(broker.username, broker.password)
        if will:
            client.will_set(will.topic, will.payload, 1, will.is_retained)
        if broker.uses_tls:
            client.tls_set_context(truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        try:
            client.connect(broker.host, broker.port, _KEEPALIVE_SECONDS)
            self._wait_for_acknowledgement(_CONNECT_PACKET_ID, "the connection")
        except ssl.SSLCertVerificationError as error:
            raise BrokerError(
                f"The broker's certificate is not trusted: {error.verify_message}. "
                "For a private authority, set SSL_CERT_FILE."
            ) from None
        except (OSError, UnicodeError) as error:
            raise BrokerError(f"The broker could not be reached: {type(error).__name__}.") from None
        except BrokerError:
            self.close()
            raise

    def publish(self, messages: Iterable[Message]) -> None:
        """Returns once the broker has acknowledged all of `messages`."""
        topics_by_packet_id = {}
        for topic, payload, is_retained, expiry_seconds in messages:
            properties = Properties(PacketTypes.PUBLISH)  # type: ignore[no-untyped-call]
            if expiry_seconds is not None:
                properties.MessageExpiryInterval = expiry_seconds
            topics_by_packet_id[self._client.publish(topic, payload, 1, is_retained, properties).mid] = topic
        for packet_id, topic in topics_by_packet_id.items():
            self._wait_for_acknowledgement(packet_id, f"a message on {topic}")

    def subscribe(self, topic_filter: str) -> None:
        """Adds the retained topics that match `topic_filter` to `retained_topics`, as the broker sends them."""
        _, packet_id = self._client.subscribe(topic_filter, options=SubscribeOptions(noLocal=True))
        self._wait_for_acknowledgement(packet_id, f"a subscription to {topic_filter}")

    def poll(self) -> None:
        """Sends and receives what is pending, or else waits for up to `POLL_SECONDS`."""
        if self._client.loop(POLL_SECONDS):
            raise BrokerError("The connection to the broker was closed.")

    def close(self) -> None:
        self._client.disconnect(ReasonCode(PacketTypes.DISCONNECT, "Disconnect with will message"))
        if connection_socket := self._client.socket():
            connection_socket.close()

    def _record_topic(self, message: MQTTMessage) -> None:
        if message.retain:
            self.retained_topics.add(message.topic)

    def _wait_for_acknowledgement(self, packet_id: int | None, description: str) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while packet_id not in self._reason_codes:
            if time.monotonic() > deadline:
                raise BrokerError(f"The broker did not acknowledge {description} within {_TIMEOUT_SECONDS} s.")
            # A refusal also closes the connection, and its reason code says more.
            if self._client.loop(POLL_SECONDS) and packet_id not in self._reason_codes:
                raise BrokerError(f"The broker closed the connection before it acknowledged {description}.")
        for code in self._reason_codes.pop(packet_id):
            if code.is_failure:
                raise BrokerError(f"The broker refused {description}: {code}.")
