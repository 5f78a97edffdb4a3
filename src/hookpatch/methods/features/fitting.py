"""`features`, which returns the site of a sparse autoencoder after validating its fit there.

An SAE encodes any vector of its input width, so at the wrong site it fails silently. Three checks
on sample text detect that:

1. The reconstruction explains enough of the variance.
2. The mean error is near zero. On a related model the errors are biased, even if they are small.
3. The SAE does not fit better in neighbouring layers.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookpatch.adapters.tolerance import is_within_tolerance
from hookpatch.errors import InputError, SiteError, warn
from hookpatch.hooks.basis import BasisTransform
from hookpatch.hooks.paths import parse_site
from hookpatch.hooks.sites import KEY_KINDS, STREAM_KINDS, Site
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.encoder import Inputs
from hookpatch.interactive.manager import HookManager
from hookpatch.methods.capture.capture import capture
from hookpatch.methods.features.autoencoders import (
    Autoencoder,
    get_sae_metadata,
    has_weight_processing,
    is_trained_on_centred_inputs,
    validate_autoencoder,
)
from hookpatch.methods.features.hook_names import find_hook_site
from hookpatch.model import Model, ModelLike, wrap

_MIN_EXPLAINED_VARIANCE = 0.3
# With GPT-2 SAEs, this fraction is under 0.05 at the training site, and 0.2 or more on distilgpt2.
_MAX_BIAS_FRACTION = 0.15
# Another site is better, or clearly better, if its error is below this fraction of the site's.
_BETTER_ERROR_RATIO, _CLEARLY_BETTER_ERROR_RATIO = 0.98, 0.9
_NEIGHBOUR_LAYER_RADIUS = 2
_MAX_TEXT_COUNT = 32
_MAX_TOKEN_COUNT = 512
# A multiple of the median norm. A few tokens above it would account for most of the variance.
_OUTLIER_NORM_RATIO = 5
_SEARCHED_KINDS = ("resid_post", "resid_pre", "resid_mid", "attn_out", "mlp_out", "head", "neuron")


@restore_state_on_error
def features(
    model: ModelLike,
    sae: object,
    *,
    site: Site | str | None = None,
    texts: Inputs | None = None,
    check: bool = True,
) -> Any:
    """Return the `Site` of a sparse autoencoder's features, after checking that it fits there.

    Args:
        sae: An SAELens or sparsify object, or any object with `encode` and `decode`. For a mapping
            from sites to SAEs, as from sparsify's `load_many`, the result is a list of sites.
        site: Where the SAE was trained: a site, a module path or a TransformerLens hook name. By
            default it is read from SAELens's metadata.
        texts: The inputs on which to measure the fit. By default ten paragraphs of plain English.
        check: If False, accept an SAE that does not fit, for example to study how it transfers.

    Returns:
        A `Site`. Its `.basis` has `.explained_variance`, `.active_features` and `.is_centred`.

    Example:
        >>> import torch
        >>> identity = hp.Directions(torch.eye(768))
        >>> hp.features("gpt2", identity, site="mlp_L3").basis
        <Directions: explains 100% with 768 active features>
    """
    model = wrap(model, precision="float32")  # The fit tolerances are below 16-bit rounding error.
    if isinstance(sae, Mapping):
        if site is not None:
            raise InputError("The keys of a mapping of SAEs are their sites; leave site= out.")
        return [features(model, v, site=k, texts=texts, check=check) for k, v in sae.items()]
    validate_autoencoder(sae)
    evaluator = _FitEvaluator(model, sae, texts)
    hook_name = get_sae_metadata(sae, "hook_name")
    if site is None and hook_name is None:
        raise SiteError(
            "This SAE does not say where it was trained; give "
            f"site=.{evaluator.format_best_site_hint()}"
        )
    try:
        parsed_site = evaluator.parse_site(hook_name if site is None else site)
        fit = evaluator.measure_fit(parsed_site)
    except SiteError as reason:
        raise SiteError(f"{reason}{evaluator.format_best_site_hint()}") from None
    if check:
        evaluator.validate_fit(fit)
        _warn_on_model_mismatch(model, sae, fit)
    return fit.site.where(basis=fit.basis)


class _Fit(NamedTuple):
    site: Site
    basis: Autoencoder
    bias_fraction: float
    """The fraction of the squared error that is due to the mean error."""

    @property
    def unexplained_variance(self) -> float:
        return 1 - self.basis.explained_variance

    @property
    def is_good(self) -> bool:
        is_unbiased = self.bias_fraction <= _MAX_BIAS_FRACTION or self.unexplained_variance < 1e-4
        return self.basis.explained_variance >= _MIN_EXPLAINED_VARIANCE and is_unbiased

    def is_better_than(self, other: _Fit, margin: float) -> bool:
        return self.unexplained_variance < margin * other.unexplained_variance - 1e-4

    def __str__(self) -> str:
        text = f"{self.basis.explained_variance:.0%} of the variance at {self.site!r}"
        if self.bias_fraction > _MAX_BIAS_FRACTION:
            text += f", with {self.bias_fraction:.0%} of its error one constant"
        return text


class _FitEvaluator:
    """Measures the fit of one SAE at any site of a model, on a sample of texts."""

    def __init__(self, model: Model, sae: Any, texts: Inputs | None) -> None:
        if texts is None and model.tokenizer is None:
            raise InputError(f"{model.name} has no tokenizer, so give some inputs as texts=.")
        if texts is None:
            texts = (resources.files(__package__) / "sample.txt").read_text("utf-8").splitlines()
        examples = model.encoder.encode(texts, "text")
        self.examples = examples.select_examples(
            range(0, len(examples), 1 + len(examples) // _MAX_TEXT_COUNT)
        )
        self.model = model
        self.sae = sae
        self.structure = model.get_structure(examples)

    def parse_site(self, site_spec: Site | str) -> Site:
        """Parse a `Site`, a module path or a TransformerLens hook name into a single site."""
        modules = self.structure.modules
        if isinstance(site_spec, str) and site_spec not in modules:
            head = get_sae_metadata(self.sae, "hook_head_index")
            site_spec = (
                self._find_path(site_spec)
                or find_hook_site(self.structure, site_spec, head)
                or site_spec
            )
        site = parse_site(site_spec, modules)
        resolved_sites = self.model.resolve_sites(site, self.structure)
        if len(resolved_sites) > 1 or site.basis is not None or site.kind in KEY_KINDS:
            raise SiteError(f"An SAE belongs to one vector in one layer, and not to {site!r}.")
        return self._convert_path_to_kind(site, resolved_sites[0].block) if site.path else site

    def _find_path(self, name: str) -> str | None:
        """Return the full path for `name`, given relative to the core, base model or decoder."""
        wrapper = self.model.wrapper
        modules = self.structure.modules
        roots = [wrapper.base_model]
        if wrapper.is_transformers_model:
            roots += [wrapper.base_model.base_model, wrapper.base_model.get_decoder()]
        paths = (f"{path}.{name}" for root in roots for path in modules if modules[path] is root)
        return next((path for path in paths if path in modules), None)

    def _convert_path_to_kind(self, site: Site, block: int | None) -> Site:
        """Convert a block, attention or MLP output path to its kind, which more methods accept."""
        if block is None or site != Site(path=site.path):
            return site
        layer = self.structure.get_blocks()[block].layer
        module_output = self._capture_vectors([site])[0]
        for kind in ("resid_post", "attn_out", "mlp_out"):
            with suppress(SiteError):
                if is_within_tolerance(
                    self._capture_vectors([Site(kind, layer)])[0], module_output, torch.float32
                ):
                    return Site(kind, layer)
        return site

    def _capture_vectors(self, sites: list[Site]) -> list[Tensor]:
        """Return `[token, d]` activations at each site, without first tokens and outliers."""
        sites = [site.where(pos=None) for site in sites]
        activations = capture(self.model, self.examples, sites, progress=False)
        vectors = []
        for site in sites:
            x = activations[site]
            with suppress(SiteError):  # Raised if the site has no position axis.
                x = x[:, 1:][activations.mask_of(site)[:, 1:]]
            if len(x) < 2:
                raise InputError("texts= is too short to measure an SAE on.")
            x = x.reshape(len(x), -1)[:: 1 + len(x) // _MAX_TOKEN_COUNT]
            vectors.append(x[x.norm(dim=1) <= _OUTLIER_NORM_RATIO * x.norm(dim=1).median()])
        return vectors

    def measure_fit(self, site: Site) -> _Fit:
        """Measure the SAE's fit at `site`, centring the activations if it was trained that way."""
        [x] = self._capture_vectors([site])
        BasisTransform.from_basis(Autoencoder(self.sae)).validate_token_independence(x.shape[1])
        self._validate_processing(site)
        bias = self._measure_value_bias(site)
        uncentred, centred = (
            self._evaluate_reconstruction(site, x, should_centre, bias)
            for should_centre in (False, True)
        )
        # Require a positive explained variance, or a useless SAE could be centred by chance.
        is_better = centred.unexplained_variance < min(
            1, uncentred.unexplained_variance * (1 - 1e-4) - 1e-6
        )
        if (is_better or is_trained_on_centred_inputs(self.sae)) and self._is_shift_invariant(site):
            return centred
        if centred.is_good and centred.is_better_than(uncentred, _CLEARLY_BETTER_ERROR_RATIO):
            raise InputError(
                f"This SAE was trained on centred vectors: it explains {centred} if they are "
                f"centred, and {uncentred.basis.explained_variance:.0%} if not. That is exact only "
                f"under LayerNorm, and {self.model.name} does read their mean."
            )
        return uncentred

    def _validate_processing(self, site: Site) -> None:
        """Raise if TransformerLens's weight processing changed `site` by more than a constant."""
        hook_name = get_sae_metadata(self.sae, "hook_name") or ""
        is_changed = {
            "fold_ln": hook_name.endswith(("mlp.hook_in", "attn.hook_in")),
            "refactor_factored_attn_matrices": site.kind in ("q", "k", "v", "head"),
        }
        for option in is_changed:
            if is_changed[option] and has_weight_processing(self.sae, option):
                raise InputError(
                    f"This SAE was trained with TransformerLens's {option}=True, which changes the "
                    f"values at {site!r}. The model itself has no such tensor."
                )

    def _measure_value_bias(self, site: Site) -> Tensor | None:
        """Return the constant that `fold_value_biases` removed from the site for this SAE."""
        includes_value_bias = site.kind in ("v", "head", "head_out") or (
            get_sae_metadata(self.sae, "hook_name") or ""
        ).endswith("attn.hook_v")
        if not (includes_value_bias and has_weight_processing(self.sae, "fold_value_biases")):
            return None
        [resolved_site] = self.model.resolve_sites(site, self.structure)
        block = self.structure.get_blocks()[resolved_site.block or 0]
        # With `fold_ln`, the bias of the norm before attention has become part of the value bias.
        call = block.call if has_weight_processing(self.sae, "fold_ln") else block.attention_call
        with HookManager(self.model) as hooks:
            hooks.patch(Site(path=call.path, input=True), 0)
            last_token_site = site.where(pos=-1)
            return capture(self.model, self.examples.select_examples([0]), last_token_site)[
                last_token_site
            ].flatten()

    @torch.no_grad()
    def _evaluate_reconstruction(
        self, site: Site, x: Tensor, is_centred: bool, input_bias: Tensor | None = None
    ) -> _Fit:
        basis = Autoencoder(self.sae, is_centred, input_bias=input_bias)
        basis_transform = BasisTransform.from_basis(basis)
        latents = basis_transform.encode(x)
        expected = x - x.mean(1, keepdim=True) if is_centred else x
        error = expected - basis_transform.decode(latents, x)
        squared_error = error.square().sum().nan_to_num(torch.inf)
        explained = 1 - float(squared_error / (x - x.mean(0)).square().sum())
        # `1 / len(x)` is the expected value of this fraction for unbiased errors.
        bias_fraction = float(len(x) * error.mean(0).square().sum() / squared_error) - 1 / len(x)
        mean_active_count = float((latents != 0).sum() / len(x))
        basis = replace(basis, explained_variance=explained, active_features=mean_active_count)
        return _Fit(site, basis, bias_fraction)

    def _is_shift_invariant(self, site: Site) -> bool:
        """Whether the model's output is unchanged by adding a scalar to each vector at `site`."""
        first_example = self.examples.select_examples([0])

        def compute_shifted_logits(shift: float) -> Tensor:
            with HookManager(self.model) as hooks:
                hooks.patch(site.where(pos=None), lambda x: x + shift * x.std(-1, keepdim=True))
                return capture(self.model, first_example, "output", progress=False)[
                    "output"
                ].flatten(1)

        return is_within_tolerance(
            compute_shifted_logits(1), compute_shifted_logits(0), torch.float16
        )

    def validate_fit(self, fit: _Fit) -> None:
        """Raise if `fit` is poor, or worse than at a neighbouring site or the metadata's site."""
        metadata_site = None
        with suppress(SiteError):
            metadata_site = (name := get_sae_metadata(self.sae, "hook_name")) and self.parse_site(
                name
            )
        other_sites = dict.fromkeys(
            filter(None, [*self._list_neighbouring_sites(fit.site), metadata_site])
        )
        other_fits = self._measure_fits(
            [site for site in other_sites if site != fit.site], fit.basis.is_centred
        )
        best = min([fit, *other_fits], key=lambda candidate: candidate.unexplained_variance)
        if not fit.is_good or best.is_better_than(
            fit, _CLEARLY_BETTER_ERROR_RATIO if metadata_site == fit.site else _BETTER_ERROR_RATIO
        ):
            hint = (
                self.format_best_site_hint(other_fits)
                or " It fits nowhere in this model. Was it trained on another model?"
            )
            raise SiteError(
                f"This SAE does not fit {self.model.name}: it explains {fit}.{hint} If it was "
                "trained on unusual text, give some as texts=. check=False skips this check."
            )
        if best.is_better_than(fit, _BETTER_ERROR_RATIO):
            warn(f"This SAE explains {fit} (its declared site), and {best}.")

    def _list_neighbouring_sites(self, site: Site) -> list[Site]:
        layer_offsets = [
            offset
            for offset in range(-_NEIGHBOUR_LAYER_RADIUS, _NEIGHBOUR_LAYER_RADIUS + 1)
            if offset
        ]
        if site.path is not None:
            path_match = re.match(r"(.*?\.)(\d+)(.*)", site.path)
            paths = (
                [
                    f"{path_match[1]}{int(path_match[2]) + offset}{path_match[3]}"
                    for offset in layer_offsets
                ]
                if path_match
                else []
            )
            sites = [site.where(path=path) for path in paths if path in self.structure.modules]
        else:
            layer = self.structure.resolve_site(site)[0].site.layer
            layers = (
                []
                if layer is None
                else [layer + offset for offset in layer_offsets if layer + offset >= 0]
            )
            sites = [site.where(layer=other) for other in layers]
            if site.kind in STREAM_KINDS:
                sites += [site.where(kind=kind) for kind in STREAM_KINDS]
        return sites

    def _measure_fits(self, sites: list[Site], is_centred: bool) -> list[_Fit]:
        """Measure the SAE's fit at each of `sites` that exists and has its input width."""
        existing = []
        fits = []
        for site in sites:
            with suppress(SiteError):
                if self.model.resolve_sites(site, self.structure):
                    existing.append(site)
        for site, x in zip(
            existing, self._capture_vectors(existing) if existing else [], strict=True
        ):
            with suppress(SiteError):
                fits.append(self._evaluate_reconstruction(site, x, is_centred))
        return fits

    def format_best_site_hint(self, known_fits: list[_Fit] | None = None) -> str:
        """Return a sentence that names the best-fitting site, or "" if no site fits well."""
        fits = list(known_fits or [])
        stack = self.structure.main_stack
        layers = (
            [block.layer for block in self.structure.get_blocks(stack)]
            if self.structure.is_transformer
            else []
        )
        for kind in _SEARCHED_KINDS:
            sites = [Site(kind, layer, stack=stack) for layer in layers]
            # In later layers, `resid_pre` equals the previous layer's `resid_post`.
            fits += self._measure_fits(
                sites[:1] if kind == "resid_pre" else sites, is_trained_on_centred_inputs(self.sae)
            )
        best = min(
            (candidate for candidate in fits if candidate.is_good),
            key=lambda fit: fit.unexplained_variance,
            default=None,
        )
        return f" It fits best with {best}." if best else ""


def _warn_on_model_mismatch(model: Model, sae: Any, fit: _Fit) -> None:
    def normalize_name(name: str) -> str:
        return name.lower().rstrip("/").rpartition("/")[2].removesuffix("-small")

    if (name := get_sae_metadata(sae, "model_name")) and normalize_name(name) != normalize_name(
        model.name
    ):
        warn(f"This SAE was trained on {name}, and the model is {model.name}. It explains {fit}.")
