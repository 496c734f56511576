"""The page, in a real browser."""

import onnx

from tests.support import browser, cli, models

IMAGE = '<img src=x onerror="alert(1)">'
SCRIPT = "</td></script><script>alert(2)</script>{{ 7 * 7 }}"
QUOTE = '" onmouseover="alert(3)'


def test_markup_stays_text_and_sections_fold_sort_and_copy(tmp_path):
    model = models.mlp(4, 32, 2)
    model.graph.input[0].name = model.graph.node[0].input[0] = QUOTE
    model.graph.output[0].name = model.graph.node[-1].output[0] = IMAGE
    model.graph.node[0].name = model.producer_name = SCRIPT
    onnx.helper.set_model_props(model, {IMAGE: SCRIPT})
    onnx.save(model, tmp_path / "a&b.onnx")
    assert cli.run("inspect", tmp_path / "a&b.onnx", "--html", tmp_path / "page.html").code == 0

    with browser.opened(tmp_path / "page.html") as page:
        assert page.title() == "a&b.onnx"
        assert page.locator("img, [onmouseover], [onerror], [src], [href^=http]").count() == 0
        assert page.locator("script").count() == 1
        assert page.inner_text("#outputs td >> nth=0") == IMAGE
        assert browser.copied(page, page.locator("#inputs tbody .copy")) == f"{QUOTE}\tfloat32\t(batch, 4)"
        assert browser.copied(page, page.locator("#metadata summary .copy")) == f"Metadata\n{IMAGE}\t{SCRIPT}"

        # The first layer holds 160 of the 226 weights, and its bar is that long.
        track, filled = (
            page.locator(f"#shares {part}").first.bounding_box()["width"] for part in (".bar", ".bar > span")
        )
        assert abs(filled / track - 160 / 226) < 0.01

        page.click("#layers th >> text=Operations")
        assert page.locator("#layers td:nth-child(6)").all_inner_texts()[:3] == ["256", "128", "32"]
        page.click("#layers th >> text=#")  # by the cells' text, as they have no data-value
        assert page.locator("#layers td:nth-child(1)").all_inner_texts()[-3:] == ["3", "2", "1"]
        assert not page.is_visible("#constants table")
        page.click("#constants h2")
        assert page.is_visible("#constants table")
