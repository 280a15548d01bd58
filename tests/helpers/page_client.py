"""A client that drives the web page through its links and forms, like a browser without JavaScript."""

from html.parser import HTMLParser

import httpx
from fastapi.testclient import TestClient

from memoryd.server.app import create_app
from memoryd.server.ui.login_links import create_login_link
from tests.helpers.processes import TOKEN


class ParsedPage(HTMLParser):
    """The text, tags, links and form buttons of an HTML response."""

    def __init__(self, response):
        super().__init__()
        self.response, self.text, self.tags = response, "", set()
        self.links, self.buttons, self._current_element = [], [], None
        self.feed(response.text)

    def handle_starttag(self, tag, attributes):
        attribute_values = dict(attributes)
        self.tags.add(tag)
        if tag == "form":
            self._action, self._fields = attribute_values["action"], {}
        elif tag == "input" and (attribute_values.get("type") != "checkbox" or "checked" in attribute_values):
            self._fields[attribute_values["name"]] = attribute_values.get(
                "value", "on" if "checked" in attribute_values else ""
            )
        elif tag == "textarea" and "name" in attribute_values:
            self._current_element = {"label": "", "field": attribute_values["name"]}
        elif tag == "a":
            self.links.append(link := {"label": "", "to": attribute_values["href"]})
            self._current_element = link
        elif tag == "button":
            self._current_element = {
                "label": "",
                "to": attribute_values.get("formaction", self._action),
                "fields": self._fields,
            }
            self.buttons.append(self._current_element)

    def handle_data(self, data):
        self.text += data
        if self._current_element:
            self._current_element["label"] += data

    def handle_endtag(self, tag):
        if tag == "textarea" and self._current_element:
            self._fields[self._current_element["field"]] = self._current_element["label"].removeprefix("\n")
        if tag in ("a", "button", "textarea"):
            self._current_element = None


class PageClient:
    def __init__(self, memory, token=TOKEN, log_in=True):
        self.http = TestClient(create_app(memory, [token]), base_url="http://localhost:8765")
        self.key = ""
        if log_in:
            self.key = self.http.get(create_login_link("", token)).raise_for_status().url.params["key"]

    def open_path(self, path, **params):
        """Request `path` with `params` and the session key in the query string."""
        return self.open_link(str(httpx.URL(path).copy_merge_params({**params, "key": self.key})))

    def open_link(self, url):
        self.view = ParsedPage(self.http.get(url))
        return self.view

    def follow_link(self, label):
        return self.open_link(next(link["to"] for link in self.view.links if link["label"].strip() == label))

    def submit_form(self, label, **field_values):
        """Submit the form of the first button named `label`, with `field_values` replacing its defaults."""
        button = next(button for button in self.view.buttons if button["label"] == label)
        self.view = ParsedPage(self.http.post(button["to"], data=button["fields"] | field_values))
        return self.view
