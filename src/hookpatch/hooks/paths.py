"""Parses strings into sites, and expands globs of module paths into one site for each module."""

import dataclasses
import fnmatch
import re

from torch import nn

from hookpatch.errors import SiteError, format_suggestions
from hookpatch.hooks.sites import KIND_ABBREVIATIONS, KINDS, STACKS, Site

_RESERVED_SITES = {kind: Site(kind) for kind in KINDS} | {
    "input": Site(path="", input=True),
    "output": Site(path=""),
}
_SITE_NAME_PATTERN = re.compile(
    rf"(?:({'|'.join(STACKS)})_)?({'|'.join([*KIND_ABBREVIATIONS.values(), *KINDS])})"
    r"_L(-?\d+)(?:_H(\d+))?(?:_N(\d+))?(?:@(-?\d+))?(?: key=(-?\d+))?"
)


def get_modules_by_path(root: nn.Module) -> dict[str, nn.Module]:
    """Return a mapping from path to submodule. A shared module appears under each of its paths."""
    return dict(root.named_modules(remove_duplicate=False))


def parse_site(site: Site | str, modules: dict[str, nn.Module]) -> Site:
    """Parse a string as a site kind, a `Site.name`, "input", "output" or a module path."""
    if isinstance(site, Site):
        return site
    if hasattr(site, "decode") and hasattr(site, "encode"):
        raise SiteError("That is a basis. hp.features(model, sae) gives the site of an SAE.")
    if not isinstance(site, str):
        raise SiteError(f"{site!r} is not a site: give a Site, a kind, a module path or a glob.")
    if site in _RESERVED_SITES and site in modules:
        raise SiteError(
            f"{site!r} is both a kind of site and a module of this model. "
            f"Write {_RESERVED_SITES[site]!r} or {Site(path=site)!r}."
        )
    named_site = None if site in modules else _parse_site_name(site)
    return _RESERVED_SITES.get(site) or named_site or Site(path=site)


def _parse_site_name(name: str) -> Site | None:
    """Parse a `Site.name` such as "attn_L9_H9" or "mlp_L0@-1". Return None for other strings."""
    if not (match := _SITE_NAME_PATTERN.match(name)):
        return None
    if suffix := name[match.end() :]:
        if not suffix.startswith(("@", " ", "_F")):
            return None
        raise SiteError(
            f"The name {name!r} ends in {suffix!r}, a label that only its result defines. Use "
            f"{match[0]!r}, or a Site with the position, key or feature, such as Site(..., pos=-1)."
        )
    stack, prefix, *index_strings = match.groups()
    layer, head, neuron, pos, key = (
        None if number is None else int(number) for number in index_strings
    )
    kind = {name: kind for kind, name in KIND_ABBREVIATIONS.items()}.get(prefix, prefix)
    return Site(kind, layer, head=head, neuron=neuron, pos=pos, key=key, stack=stack)


def is_glob(site: Site) -> bool:
    return any(character in (site.path or "") for character in "*?[")


def expand_glob(site: Site, modules: dict[str, nn.Module]) -> list[Site]:
    """Return one site for each module that `site.path` matches.

    `*` matches within one path component if that gives any match, so `h.*` selects the blocks and
    not their submodules. `**` always matches at any depth.
    """
    pattern = site.path
    if pattern is None or pattern in modules:
        return [site]
    matches = [path for path in modules if path and fnmatch.fnmatchcase(path, pattern)]
    if "**" not in pattern:
        matches = [path for path in matches if path.count(".") == pattern.count(".")] or matches
    if not matches:
        hint = format_suggestions(pattern, [*modules, *_RESERVED_SITES])
        raise SiteError(f"{pattern!r} is neither a kind of site nor a module of this model.{hint}")
    return [dataclasses.replace(site, path=path) for path in matches]


def get_shared_module_error(path: str, modules: dict[str, nn.Module]) -> SiteError | None:
    """Return an error for a repeated call of `path` if its module has other paths, else None."""
    names = [name for name, module in modules.items() if module is modules[path]]
    if len(names) == 1:
        return None
    return SiteError(
        f"{' and '.join(map(repr, names))} are one module, which runs more than once. "
        f"Choose a call, as in {Site(path=path, call=0)!r}."
    )
