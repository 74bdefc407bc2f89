"""The images are built elsewhere, so check here that they have not fallen behind the project."""

import re
import tomllib
from itertools import chain
from pathlib import Path

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gaitdef.service.api.server import _DRAIN_SECONDS

PROJECT = tomllib.loads(Path("pyproject.toml").read_text())


def test_the_lock_file_satisfies_the_dependencies_and_names_only_pypi():
    lock_text = Path("uv.lock").read_text()
    versions = {package["name"]: package["version"] for package in tomllib.loads(lock_text)["package"]}
    extras = PROJECT["project"]["optional-dependencies"].values()
    for requirement in map(Requirement, chain(PROJECT["project"]["dependencies"], *extras)):
        version = versions.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"run scripts/uv lock for {requirement}"
    assert set(re.findall(r"\w+://([^/]*)", lock_text)) == {"pypi.org", "files.pythonhosted.org"}


def test_the_build_context_holds_every_package():
    admitted = Path("docker/Dockerfile.dockerignore").read_text().split()
    assert {"!src", *(f"!{link.name}" for link in Path("src/gaitdef").iterdir() if link.is_symlink())} <= set(admitted)


def test_compose_gives_the_proxy_and_the_replicas_longer_than_the_drain():
    for file, name in (("compose.yaml", "gaitdef"), ("compose.replicas.yaml", "proxy")):
        services = yaml.load(Path("docker", file).read_text(), yaml.BaseLoader)["services"]
        assert int(services[name]["stop_grace_period"].removesuffix("s")) > _DRAIN_SECONDS
