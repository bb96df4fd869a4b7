"""Which kind of place a URL is."""

import re

from ckpttool._base import urls
from ckpttool._base.errors import bad_argument
from ckpttool._io.local import LocalPath
from ckpttool._io.location import Location


def remote_location(name: str) -> Location:
    if urls.has_lost_its_secret(name):
        message = f"{name} has {urls.HIDDEN} where its password or its query was"
        raise bad_argument(message, "reports never show those; put them back")
    if match := re.fullmatch(r"(?is)file://(?:localhost)?(/.*)", urls.whole(name)):
        from urllib.request import url2pathname

        return LocalPath(url2pathname(match[1]))
    if re.match(r"(?i)https?://", name):
        from ckpttool._io.remote.web import WebPlace

        return WebPlace(name)
    if name.startswith("hf://") and not name.startswith("hf://buckets/"):
        from ckpttool._io.remote.hub import HubPlace

        return HubPlace(name)
    from ckpttool._io.remote.drivers import DriverPlace

    return DriverPlace(name)
