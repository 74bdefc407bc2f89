"""Finds the service and its key."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from gaitdef.cli.output import CommandError
from gaitdef.service.vocabulary import KEY_FILE_NAME, URL_FILE_NAME, check_api_key, freeze_imports, get_default_data_dir

if TYPE_CHECKING:
    from gaitdef.client import Client
    from gaitdef.service.settings import Settings


def load_settings() -> Settings:
    from pydantic import ValidationError

    from gaitdef.service.settings import Settings

    try:
        return Settings()
    except ValidationError as error:
        messages = (
            f"GAITDEF_{str(field_error['loc'][0]).upper()}: {field_error['msg']}" for field_error in error.errors()
        )
        raise CommandError("; ".join(messages)) from None


@freeze_imports()
def create_client() -> Client:
    """A client of the service at GAITDEF_URL, or else of the one on this machine.

    It reads its three variables itself, because `Settings` takes longer to import than a search takes.
    """
    import httpx

    from gaitdef.client.transports import DEFAULT_URL, LOOPBACK, Client

    data_dir = Path(os.environ.get("GAITDEF_DATA_DIR") or get_default_data_dir())
    url_file, key_file = data_dir / URL_FILE_NAME, data_dir / KEY_FILE_NAME
    local_url = url_file.read_text().strip() if url_file.exists() else DEFAULT_URL
    try:
        url = httpx.URL(os.environ.get("GAITDEF_URL") or local_url)
    except httpx.InvalidURL as error:
        raise CommandError(f"GAITDEF_URL cannot be used: {error}.") from None
    is_local = url.host in LOOPBACK or url == local_url
    if key := os.environ.get("GAITDEF_API_KEY"):
        try:
            check_api_key(key)
        except ValueError as error:
            raise CommandError(f"GAITDEF_API_KEY: {error}") from None
    elif not is_local:  # this machine's key must not be sent to another
        raise CommandError(f"Set GAITDEF_API_KEY to a key of the service at {url}.")
    elif key_file.exists():
        key = key_file.read_text().strip()
    else:
        raise CommandError(f"There is no key in {data_dir}. Start `gaitdef serve`, or set GAITDEF_API_KEY.")
    return Client(str(url), key, use_proxy=not is_local)
