"""Models on the Hugging Face Hub: listed by its own library, and read as from any web server."""

from ckpttool._io.location import OpenFile
from ckpttool._io.remote.drivers import DriverPlace
from ckpttool._io.remote.http_client import Client
from ckpttool._io.remote.http_file import Address, open_url


class HubPlace(DriverPlace):
    """The driver would follow the redirect anew for each range, and keep old sizes."""

    def open(self) -> OpenFile:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined,unused-ignore]

        url = self.ask(lambda: self._system.url(self._path))
        token = {k: v for k, v in build_hf_headers().items() if k.lower() == "authorization"}
        return open_url(Address(self.name, url, Client(self.name, url, token), self.login_hint))[0]
