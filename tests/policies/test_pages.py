from policyrunner.policies.pages import render
from tests.support import browser

TEMPLATE = """{% extends "base.html" %}{% from "macros.html" import section, copy_row %}
{% block title %}{{ text }}{% endblock %}
{% block body %}{% call section("scores", "Scores") %}
<table class="sortable"><thead><tr><th>Name</th><th>Score</th><th class="tool"></th></tr></thead><tbody>
{% for name, score in scores %}<tr><td>{{ name }}</td><td>{{ score }}</td>{{ copy_row() }}</tr>{% endfor %}
</tbody></table>{% endcall %}{% endblock %}"""
MARKUP = "</title><script>alert(1)</script>{{ 7 * 7 }}&amp;"


def test_a_page_keeps_text_as_text_and_sorts_copies_and_folds(tmp_path):
    (template := tmp_path / "template.html").write_text(TEMPLATE)
    html = render(template, text=MARKUP, scores=[(MARKUP, 9), ("b", 10), ("c", -20)])
    (file := tmp_path / "page.html").write_text(html, encoding="utf-8")
    with browser.opened(file) as page:
        assert page.title() == page.inner_text("h1") == MARKUP
        page.click("th >> text=Score")
        assert browser.copied(page, page.locator("tbody .copy").first) == "b\t10"
        whole = browser.copied(page, page.locator("summary .copy"))
        assert whole.splitlines() == ["Scores", "Name\tScore", "b\t10", f"{MARKUP}\t9", "c\t-20"]
        assert page.is_visible("table")
        page.click("h2")
        assert not page.is_visible("table")
