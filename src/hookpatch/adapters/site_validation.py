"""Validates resolved sites by running the model and checking an invariant for each site kind.

One forward pass validates several kinds in every layer. Its rows are copies of one example. Row 0
is unmodified, row 1 is a control, and each further row receives the writes to one site kind in
one block type.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hookpatch.adapters.derived import SoftmaxPart
from hookpatch.adapters.probe import repeat_example
from hookpatch.adapters.site_kinds import SiteResolver
from hookpatch.adapters.tolerance import is_within_tolerance
from hookpatch.adapters.wrapper import Batch, ModelWrapper, get_logits
from hookpatch.errors import SiteError
from hookpatch.hooks.hook_points import Hooks, ModuleOutput
from hookpatch.hooks.resolved_sites import ResolvedSite

type Check = Callable[[], bool]


def validate_sites(
    wrapper: ModelWrapper,
    example: Batch,
    resolved_sites: list[tuple[ResolvedSite, SiteResolver | None]],
) -> None:
    """Raise `SiteError` unless every one of `resolved_sites` passes the checks of its kind."""
    site_groups = defaultdict(list)
    for resolved_site, resolver in resolved_sites:
        site_groups[
            resolved_site.site.kind, resolved_site.site.stack, _get_block_signature(resolver)
        ].append(resolved_site)
    with _ValidationPass(wrapper, rows=2 + len(site_groups)) as validation:
        for resolved_site, resolver in resolved_sites:
            if resolver is not None and (
                add_checks := _CHECKS_BY_KIND.get(str(resolved_site.site.kind))
            ):
                add_checks(validation, resolved_site, resolver)
            validation.record_site(resolved_site)
        for row, layer_sites in enumerate(site_groups.values(), start=2):
            validation.perturb_sites(layer_sites, row)
        validation.run_checks(example)


def _get_block_signature(resolver: SiteResolver | None) -> object:
    return resolver and tuple(type(call.module) for call in resolver.block.call.iter_calls())


class _ValidationPass(Hooks):
    def __init__(self, wrapper: ModelWrapper, rows: int) -> None:
        super().__init__()
        self.wrapper = wrapper
        self.row_count = rows
        self.checks: list[tuple[Check, str]] = []
        self.logits = torch.empty(0, device="cpu")
        self.nan_marked_sites: set[ResolvedSite] = set()
        self._activations: dict[ResolvedSite, list[Tensor]] = defaultdict(list)

    def record_site(self, resolved_site: ResolvedSite) -> Callable[[], Tensor]:
        """Record row 0 of `resolved_site`, and return a getter to call after the forward pass."""

        def record_activation(activation: Tensor) -> Tensor:
            self._activations[resolved_site].append(
                activation[:1].to("cpu", torch.float32, copy=True)
            )
            return activation

        if resolved_site not in self._activations:
            self._activations[resolved_site] = []
            resolved_site.add_hook(self, record_activation, self.row_count)
            single_call_check = (
                lambda: len(self._activations[resolved_site]) == 1,
                "it does not run exactly once in a forward pass",
            )
            self.checks.insert(0, single_call_check)
        return lambda: self._activations[resolved_site][0]

    def perturb_sites(self, layer_sites: list[ResolvedSite], row: int) -> None:
        """Add noise to `row` in all layers at once, as any single layer may be pruned to zero."""

        def add_noise(activation: Tensor) -> Tensor:
            activation = activation.clone()
            activation[row] += generate_noise_like(activation[row])
            return activation

        def has_changed_logits() -> bool:
            distance = (
                (self.logits - self.logits[0]).reshape(self.row_count, -1).nan_to_num().norm(dim=1)
            )
            return bool(distance[row] > 10 * distance[1])

        for resolved_site in layer_sites:
            resolved_site.add_hook(self, add_noise, self.row_count)
        self.checks.append((has_changed_logits, "a write to it does not change the logits"))

    def expect_close(
        self, get_actual: Callable[[], Tensor], get_expected: Callable[[], Tensor], reason: str
    ) -> None:
        self.checks.append(
            (lambda: is_within_tolerance(get_actual(), get_expected(), self.wrapper.dtype), reason)
        )

    def run_checks(self, example: Batch) -> None:
        try:
            self.logits = get_logits(self.wrapper(repeat_example(example, self.row_count))).float()
            self.close()
            failure_reason = next((reason for check, reason in self.checks if not check()), None)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise SiteError(f"testing it raised {type(error).__name__}: {error}") from error
        if failure_reason:
            raise SiteError(failure_reason)


def generate_noise_like(tensor: Tensor) -> Tensor:
    """Return seeded Gaussian noise with the same shape and RMS magnitude as `tensor`."""
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    rms = tensor.float().nan_to_num(0, 0, 0).square().mean().sqrt().clamp(min=1e-2)
    return (noise.to(tensor.device) * rms).to(tensor.dtype)


def _check_branch_sum(
    validation: _ValidationPass, resolved_site: ResolvedSite, resolver: SiteResolver
) -> None:
    if not resolver.block.is_purely_additive:
        return  # With a norm or scale on the residual stream, the output is not a plain sum.
    term_getters = [
        validation.record_site(resolver.resolve_branch_term(branch))
        for branch in resolver.block.branches
    ]
    get_input = validation.record_site(resolver.resolve_resid_pre())
    get_output = validation.record_site(resolver.resolve_resid_post())
    validation.expect_close(
        lambda: get_input() + sum(get_term() for get_term in term_getters),
        get_output,
        "the branches of a block do not sum to its output",
    )


def _check_head_isolation(
    validation: _ValidationPass, resolved_site: ResolvedSite, resolver: SiteResolver
) -> None:
    """Set one head of the control row to NaN, and check that only its slice becomes NaN."""
    source = resolver.resolve_attention_output()
    results = []
    if source is None or source in validation.nan_marked_sites:
        return
    validation.nan_marked_sites.add(source)
    marked_head = 1 % (source.unit_count or 1)

    def insert_nan(activation: Tensor) -> Tensor:
        activation = activation.clone()
        activation[1, :, marked_head] = torch.nan
        return activation

    def check_and_remove_nan(activation: Tensor) -> Tensor:
        expected = torch.zeros_like(activation[1], dtype=torch.bool)
        expected[:, marked_head] = True
        results.append(torch.equal(activation[1].isnan(), expected))
        return torch.cat([activation[:1], activation[:1], activation[2:]])

    source.add_hook(validation, insert_nan, validation.row_count)
    resolver.resolve_head().add_hook(validation, check_and_remove_nan, validation.row_count)
    reason = "its heads are mixed before they reach the output projection"
    validation.checks.append((lambda: results == [True], reason))


def _check_head_sum(
    validation: _ValidationPass, resolved_site: ResolvedSite, resolver: SiteResolver
) -> None:
    _check_head_isolation(validation, resolved_site, resolver)
    projection = resolver.get_output_projection().module
    head = resolver.resolve_head()
    terms = validation.record_site(resolved_site)
    output = validation.record_site(
        replace(head, point=ModuleOutput(projection), has_concatenated_heads=False)
    )
    wrapper = validation.wrapper

    def reconstruct_output() -> Tensor:
        zeros = torch.zeros(1, 1, head.width, dtype=wrapper.dtype, device=wrapper.device)
        return terms().sum(2) + projection.forward(zeros).float().cpu()

    validation.expect_close(
        reconstruct_output, output, "its heads do not sum to the projection's output"
    )


def _check_weighted_values(
    validation: _ValidationPass, resolved_site: ResolvedSite, resolver: SiteResolver
) -> None:
    source = resolver.resolve_attention_output()
    if source is None or isinstance(resolved_site.point, SoftmaxPart):
        return  # The resolved site is the softmax output that the model itself uses.
    pattern, v, output = map(validation.record_site, (resolved_site, resolver.resolve_v(), source))

    def compute_weighted_values() -> Tensor:
        values = v().repeat_interleave(pattern().shape[2] // v().shape[2], dim=2)
        return torch.einsum("bphk,bkhd->bphd", pattern(), values)

    validation.expect_close(
        compute_weighted_values, output, "its output is not the pattern times the values"
    )


def _check_scores_softmax(
    validation: _ValidationPass, resolved_site: ResolvedSite, resolver: SiteResolver
) -> None:
    scores, pattern = map(validation.record_site, (resolved_site, resolver.resolve_pattern()))
    validation.expect_close(
        lambda: scores().softmax(-1) * pattern().sum(-1, keepdim=True),  # Sinks reduce the sum.
        pattern,
        "its pattern is not the softmax of its scores",
    )


_CHECKS_BY_KIND = {
    "attn_scores": _check_scores_softmax,
    "mixer_out": _check_branch_sum,
    "attn_out": _check_branch_sum,
    "mlp_out": _check_branch_sum,
    "resid_mid": _check_branch_sum,
    "head": _check_head_isolation,
    "head_out": _check_head_sum,
    "pattern": _check_weighted_values,
}
