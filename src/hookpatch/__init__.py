"""Causal interpretability on raw PyTorch hooks: exact, fast, and never silently wrong.

Public names are imported lazily, so that `import hookpatch` and `hookpatch --help` do not import
torch.
"""

lazy from . import mappings as mappings
lazy from . import toy as toy
lazy from .adapters.layout import Layout as Layout
lazy from .directions import Directions as Directions
lazy from .errors import FallbackWarning as FallbackWarning
lazy from .errors import HookpatchError as HookpatchError
lazy from .errors import HookpatchWarning as HookpatchWarning
lazy from .errors import InputError as InputError
lazy from .errors import SiteError as SiteError
lazy from .hooks.sites import GENERATED as GENERATED
lazy from .hooks.sites import PerExample as PerExample
lazy from .hooks.sites import Site as Site
lazy from .hooks.sites import Span as Span
lazy from .inputs.pair_files import read_pairs as read_pairs
lazy from .inputs.pairs import Pairs as Pairs
lazy from .inputs.texts import read_texts as read_texts
lazy from .interactive.manager import HookManager as HookManager
lazy from .loading import load as load
lazy from .mappings import Affine as Affine
lazy from .methods.capture.activations import Activations as Activations
lazy from .methods.capture.capture import capture as capture
lazy from .methods.circuits.components import find_circuit as find_circuit
lazy from .methods.circuits.evaluation import faithfulness as faithfulness
lazy from .methods.circuits.scoring import score_edges as score_edges
lazy from .methods.circuits.search import smallest_circuit as smallest_circuit
lazy from .methods.features.fitting import features as features
lazy from .methods.features.subspaces import learn_subspace as learn_subspace
lazy from .methods.lenses.attention import attention as attention
lazy from .methods.lenses.lens import logit_lens as logit_lens
lazy from .methods.lenses.patchscope import patchscope as patchscope
lazy from .methods.lenses.top_examples import top_examples as top_examples
lazy from .methods.sweeps.ablation import ablation_sweep as ablation_sweep
lazy from .methods.sweeps.attribution import attribution_sweep as attribution_sweep
lazy from .methods.sweeps.depth import layer_trace as layer_trace
lazy from .methods.sweeps.direct import logit_attribution as logit_attribution
lazy from .methods.sweeps.patching import patch_sweep as patch_sweep
lazy from .methods.sweeps.paths import path_sweep as path_sweep
lazy from .methods.sweeps.scoring import score as score
lazy from .methods.sweeps.steering import steering_sweep as steering_sweep
lazy from .methods.sweeps.tracing import causal_trace as causal_trace
lazy from .metrics.builtin import custom_metric as custom_metric
lazy from .metrics.builtin import kl_divergence as kl_divergence
lazy from .metrics.builtin import logit as logit
lazy from .metrics.builtin import logit_diff as logit_diff
lazy from .metrics.builtin import logprob as logprob
lazy from .metrics.builtin import loss as loss
lazy from .metrics.builtin import prob as prob
lazy from .metrics.builtin import prob_diff as prob_diff
lazy from .model import Model as Model
lazy from .model import wrap as wrap
lazy from .results.attention import AttentionResult as AttentionResult
lazy from .results.circuit import Circuit as Circuit
lazy from .results.depth import LayerTrace as LayerTrace
lazy from .results.edges import EdgeScores as EdgeScores
lazy from .results.edges import EdgeSet as EdgeSet
lazy from .results.faithfulness import Faithfulness as Faithfulness
lazy from .results.lens import LensResult as LensResult
lazy from .results.scope import ScopeResult as ScopeResult
lazy from .results.smallest import SmallestCircuit as SmallestCircuit
lazy from .results.subspaces import Subspaces as Subspaces
lazy from .results.sweep import SweepResult as SweepResult
lazy from .results.top_examples import TopExamples as TopExamples
lazy from .templates import make_pairs as make_pairs

__version__ = "0.1.0"
__all__ = [name for name in dir() if not name.startswith("_")]
