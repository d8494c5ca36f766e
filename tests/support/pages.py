"""Reading a report's HTML."""

from html.parser import HTMLParser

MARKUP = '</pre><script>document.title="taken"</script><img src=x onerror=alert(1)> &amp; {{ 7 * 7 }} $\\frac$'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, tag=None, id=None):
        return sum(tag in (None, name) and id in (None, attributes.get("id")) for name, attributes in self.tags)
