"""The same application as a Ray Serve deployment. docker/ray-serve.yaml gives each GPU a replica."""

import logging.config
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ray import serve

from gaitdef.gallery.storage.database import get_sqlite_path
from gaitdef.service.settings import Settings, build_logging_config

if TYPE_CHECKING:
    from fastapi import FastAPI


def _create_replica_app() -> FastAPI:
    settings = Settings()
    # Require shared settings: with the defaults, each node would have its own database and admin key.
    if not settings.api_key or get_sqlite_path(settings.database()):
        raise ValueError("Replicas need GAITDEF_API_KEY and a PostgreSQL GAITDEF_DATABASE_URL, set for `ray start`.")
    if metrics_directory := os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        Path(metrics_directory).mkdir(mode=0o700, parents=True, exist_ok=True)
    logging.config.dictConfig(build_logging_config(settings.log_format, settings.log_level))
    from gaitdef.service.api.app import create_app  # loads torch, which only a replica needs

    return create_app(settings)


app = serve.deployment(
    serve.ingress(_create_replica_app)(),
    name="gaitdef",
    max_ongoing_requests=Settings.model_fields["max_pending"].default,  # Ray's default is too low to fill a batch
    logging_config={"enable_access_log": False},
).bind()
