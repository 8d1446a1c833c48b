"""Headless Chromium, driven through its debugging pipe."""

import io
import json
import os
import shlex
import subprocess
from base64 import b64decode

from PIL import Image

FLAGS = """--headless --remote-debugging-pipe --use-angle=swiftshader --enable-unsafe-swiftshader --window-size=1200,800
--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"""


class Browser:
    """One open page, with the URLs that it requested and the errors that it raised."""

    def __init__(self, page):
        flags = [*FLAGS.split(), f"--user-data-dir={page.parent / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
        command = f"exec chromium {shlex.join(flags)} 3<&0 4>&1 </dev/null >/dev/null 2>&1"
        self._process = subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._session = {}
        self._read_buffer = b""
        self.requests = []
        self.errors = []
        target = self._send_command("Target.createTarget", url="about:blank")
        self._session = self._send_command("Target.attachToTarget", **target, flatten=True)
        for domain in ("Network", "Runtime", "Log"):
            self._send_command(f"{domain}.enable")
        self._send_command("Page.navigate", url=page.as_uri())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.terminate()
        self._process.communicate()

    def _send_command(self, method, **params):
        self._process.stdin.write(
            json.dumps({"id": 1, "method": method, "params": params} | self._session).encode() + b"\0"
        )
        self._process.stdin.flush()
        while True:
            while b"\0" not in self._read_buffer:
                chunk = self._process.stdout.read1()
                assert chunk, "Chromium has exited"
                self._read_buffer += chunk
            text, self._read_buffer = self._read_buffer.split(b"\0", 1)
            match json.loads(text):
                case {"id": 1} as response:
                    assert "result" in response, response
                    return response["result"]
                case {"method": "Network.requestWillBeSent", "params": {"request": {"url": url}}}:
                    self.requests.append(url)
                case {"method": "Runtime.exceptionThrown"} | {"params": {"entry": {"level": "error"}}} as event:
                    self.errors.append(event)

    def evaluate_expression(self, expression):
        response = self._send_command("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def move_mouse(self, x, y):
        for offset in (1, 0):
            self._send_command("Input.dispatchMouseEvent", type="mouseMoved", x=x + offset, y=y)

    def take_screenshot(self):
        return Image.open(io.BytesIO(b64decode(self._send_command("Page.captureScreenshot")["data"])))
