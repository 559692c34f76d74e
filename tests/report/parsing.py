from collections import defaultdict
from html.parser import HTMLParser


class Parsed(HTMLParser):
    """What a page's markup holds, its templates included."""

    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.figures, self.ids, self.text = [], [], [], set(), ""
        self.templates = defaultdict(list)
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append(tag)
        self.ids.add(attributes.get("id"))
        self.links += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "figure":
            self.figures.append(attributes["data-name"])
        if tag == "template":
            self.templates[attributes["data-for"]].append(attributes["data-key"])

    def handle_data(self, data):
        if self.cdata_elem not in ("script", "style"):
            self.text += data
