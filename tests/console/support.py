import asyncio
import re
from html import unescape

import httpx
from starlette.applications import Starlette
from starlette.routing import Mount

from pgweir.contrib.console import Console


class Visitor:
    """Someone with a console that is mounted under /ops, and cookies of their own."""

    def __init__(self, weir, authorize, **options):
        self.app = Starlette(routes=[Mount("/ops", Console(weir, authorize=authorize, **options))])
        self.cookies = httpx.Cookies()

    def send(self, method, address, **options):
        async def send():
            transport = httpx.ASGITransport(self.app)
            async with httpx.AsyncClient(transport=transport, cookies=self.cookies) as client:
                url = f"http://console.test/ops/{address}"
                response = await client.request(method, url, follow_redirects=True, **options)
                self.cookies = client.cookies
                return response

        response = asyncio.run(send())
        response.words = " ".join(unescape(re.sub(r"<[^>]*>", " ", response.text)).split())
        return response

    def get(self, page, /, **query):
        return self.send("GET", page, params=query or None)

    def reads(self, page, /, **query):
        response = self.get(page, **query)
        assert response.status_code == 200, response.words
        return response.words

    def ask(self, action, /, **query):
        """Opens a question, and returns the function that presses its button."""
        question = self.get(action, **query)
        assert question.status_code == 200, question.words
        address = unescape(re.search(r'method="post" action="(.*?)"', question.text)[1])
        form = dict(re.findall(r'<input [^>]*?name="(\w+)" value="(.*?)"', question.text))

        def press(headers=None, **typed):
            return self.send("POST", address, data=form | typed, headers=headers)

        press.question, press.address = question.words, question.url
        return press

    def walk(self, page, pattern, /, **query):
        """What matches the pattern, through every next page."""
        response, found = self.get(page, **query), []
        while True:
            found += re.findall(pattern, response.words)
            if not (link := re.search(r'href="([^"]*)" rel="next"', response.text)):
                return found
            response = self.get(unescape(link[1]))
