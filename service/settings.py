"""Settings, read from GAITDEF_* environment variables, and the logging configuration."""

import logging
import re
import sys
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict
from pythonjsonlogger.core import RESERVED_ATTRS

from gaitdef.service.vocabulary import ID_PATTERN, KEY_FILE_NAME, URL_FILE_NAME, check_api_key, get_default_data_dir

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
_TOPIC_PREFIX = re.compile(r"[A-Za-z0-9_.-]+(/[A-Za-z0-9_.-]+)*")


@dataclass(frozen=True)
class MqttBroker:
    """The parts of GAITDEF_MQTT_URL."""

    host: str
    port: int
    uses_tls: bool
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)
    topic_prefix: str
    discovery_prefix: str  # empty if discovery is turned off
    galleries: list[str] | None  # None for all


def parse_mqtt_url(url: str) -> MqttBroker:
    """Raises a ValueError that quotes no part of `url`, since any part of a malformed one may be its password."""
    with suppress(ValueError):
        parts = urlsplit(url)
        query, uses_tls = parse_qs(parts.query, keep_blank_values=True), parts.scheme == "mqtts"
        topic_prefix = parts.path.strip("/") or "gaitdef"
        [discovery_prefix], galleries = query.pop("discovery_prefix", ["homeassistant"]), query.pop("gallery", None)
        if (
            parts.scheme in ("mqtt", "mqtts")
            and parts.hostname
            and not (query or parts.fragment)
            and all(_TOPIC_PREFIX.fullmatch(prefix) for prefix in (topic_prefix, discovery_prefix) if prefix)
            and all(re.fullmatch(ID_PATTERN, gallery) for gallery in galleries or ())
        ):
            username, password = (text and unquote(text) for text in (parts.username, parts.password))
            port = parts.port or (8883 if uses_tls else 1883)
            return MqttBroker(
                parts.hostname, port, uses_tls, username, password, topic_prefix, discovery_prefix, galleries
            )
    raise ValueError(
        "write it as mqtt[s]://[user:password@]host[:port][/topic_prefix][?gallery=NAME&discovery_prefix=PREFIX], "
        "and percent-encode any / ? # or @ in the password"
    )


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GAITDEF_", env_ignore_empty=True, hide_input_in_errors=True)

    data_dir: Path = Field(default_factory=get_default_data_dir)
    api_key: SecretStr | None = None
    encryption_key_file: Path | None = None
    database_url: SecretStr | None = None
    database_connections: int = Field(default=10, ge=4)  # background tasks may hold three
    model: Path | None = None
    video_models: Path | None = None
    device: str = "auto"
    url: str | None = None
    max_pending: int = Field(default=128, ge=1)
    max_pending_mb: int = Field(default=512, ge=1)
    upload_timeout: float = Field(default=120, gt=0)
    stall_timeout: float = Field(default=20, gt=0)
    recordings_dir: Path | None = None
    sighting_days: float = Field(default=30, gt=0)
    mqtt_url: SecretStr | None = None
    log_format: Literal["json", "text"] = Field(default_factory=lambda: "text" if sys.stderr.isatty() else "json")
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @field_validator("api_key")
    @classmethod
    def _validate_api_key(cls, key: SecretStr | None) -> SecretStr | None:
        if key:
            check_api_key(key.get_secret_value())
        return key

    @field_validator("mqtt_url")
    @classmethod
    def _validate_mqtt_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url:
            parse_mqtt_url(url.get_secret_value())
        return url

    @property
    def mqtt_broker(self) -> MqttBroker | None:
        return parse_mqtt_url(self.mqtt_url.get_secret_value()) if self.mqtt_url else None

    @property
    def key_file(self) -> Path:
        return self.data_dir / KEY_FILE_NAME

    @property
    def url_file(self) -> Path:
        """The file in which `gaitdef serve` writes its address for the client commands."""
        return self.data_dir / URL_FILE_NAME

    @property
    def recordings(self) -> Path:
        """The directory that holds unfinished jobs' recordings."""
        return self.recordings_dir or self.data_dir / "recordings"

    def database(self) -> str:
        """Returns the database's URL. Creates `data_dir` with mode 0700 if it does not exist."""
        self.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.database_url:
            return self.database_url.get_secret_value()
        # SQLAlchemy is slow to load, and client commands do not need it.
        from gaitdef.gallery.storage.engines import build_sqlite_url

        return build_sqlite_url(self.data_dir.resolve() / "gaitdef.db")


class RequestId(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        if current_id := request_id.get():
            record.request_id = current_id
        return True


def build_logging_config(log_format: str, level: str) -> dict[str, Any]:
    """Returns the configuration for logging.config.dictConfig, which uvicorn calls in each worker."""
    json_formatter = {
        "()": "pythonjsonlogger.json.JsonFormatter",
        "fmt": "%(levelname)s %(message)s %(process)d",
        "rename_fields": {"levelname": "level", "exc_info": "traceback"},
        "reserved_attrs": [*RESERVED_ATTRS, "color_message"],
        "timestamp": "time",
    }
    logger_config = {"handlers": ["stderr"], "level": level.upper(), "propagate": False}
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"json": json_formatter, "text": {"format": "%(levelname)-8s %(message)s"}},
        "filters": {"request_id": {"()": RequestId}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": log_format, "filters": ["request_id"]}},
        "loggers": {"gaitdef": logger_config, "uvicorn": logger_config, "dbos": {**logger_config, "level": "WARNING"}},
        "root": {"handlers": ["stderr"], "level": "WARNING"},
    }
