"""Which values referenced by a function are included in its digest."""

from hookpatch.utils.contents import iter_contents


def test_digest_includes_lazily_imported_global_before_first_use(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_settings.py").write_text("SCALE = 2.5", encoding="utf-8")
    script = {"__name__": "script"}
    exec("lazy from own_settings import SCALE\ndef scaled(x): return SCALE * x", script)
    assert 2.5 in list(iter_contents(script["scaled"], {}))


def test_digest_skips_lazy_import_of_missing_package():
    script = {"__name__": "script", "SCALE": 2.5}
    exec("lazy import not_installed\ndef scaled(x): return SCALE * x or not_installed.zero", script)
    assert 2.5 in list(iter_contents(script["scaled"], {}))
