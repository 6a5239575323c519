"""Turns our options and the user's AWS configuration into boto3's settings."""

from functools import cache
from typing import Any

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.loaders import Loader, create_loader

from mdsfs.errors import UsageError
from mdsfs.options import Options
from mdsfs.stores.network import (
    pool_size,
    stall_seconds,
)
from mdsfs.stores.urls import locate_endpoint


@cache
def _api_models() -> Loader:
    """One loader for all clients, or each renewal would parse megabytes of JSON again."""
    return create_loader()


def core_session(options: Options) -> botocore.session.Session:
    core = botocore.session.Session(profile=options.profile)
    core.register_component("data_loader", _api_models())
    # As the session's default, this also applies to the client that assumes a role.
    seconds = stall_seconds(options)
    core.set_default_client_config(
        Config(
            retries={"total_max_attempts": 1, "mode": "standard"},
            connect_timeout=seconds,
            read_timeout=seconds,
        )
    )
    return core


def find_endpoint(options: Options) -> str | None:
    """Finds the endpoint as boto3 does, but without a client: --offline has no credentials."""
    core = core_session(options)
    try:
        scoped = core.get_scoped_config()
        url = options.endpoint_url
        if not url and not core.get_config_variable("ignore_configured_endpoint_urls"):
            url = ConfiguredEndpointProvider(core.full_config, scoped, "s3").provide()
    except exceptions.ProfileNotFound:
        raise UsageError(
            f"there is no AWS profile {core.profile!r}: check --profile and AWS_PROFILE"
        ) from None
    except exceptions.BotoCoreError as error:
        raise UsageError(
            f"cannot read the AWS configuration ({type(error).__name__}): check the files in ~/.aws"
        ) from None
    return locate_endpoint(url) if url else None


def client_config(options: Options) -> Config:
    style = options.addressing_style
    if options.force_path_style:
        if style == "virtual":
            raise UsageError("--force-path-style contradicts --addressing-style virtual: drop one")
        style = "path"
    s3_settings: Any = {"addressing_style": style} if style else None
    return Config(
        signature_version=UNSIGNED if options.no_sign_request else None,
        s3=s3_settings,
        max_pool_connections=pool_size(options),
        tcp_keepalive=True,
        # Many stores other than AWS reject the checksums that boto3 adds by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
