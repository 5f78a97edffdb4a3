"""Generates docs/reference.md from the public signatures and docstrings."""

import ast
import inspect
import re
import textwrap

import hookpatch as hp

SECTIONS = {
    "Models and sites": "wrap Model Layout Site Span PerExample",
    "Datasets and files": "make_pairs read_pairs Pairs read_texts load",
    "Metrics": "logit logit_diff prob logprob prob_diff kl_divergence loss custom_metric score",
    "Sweeps": "patch_sweep ablation_sweep steering_sweep path_sweep attribution_sweep "
    "causal_trace SweepResult layer_trace LayerTrace",
    "Looking, before patching": "logit_attribution attention AttentionResult top_examples "
    "TopExamples",
    "Features and subspaces": "features Directions learn_subspace Subspaces",
    "By hand": "HookManager capture Activations",
    "Patchscopes and lenses": "patchscope ScopeResult logit_lens LensResult Affine",
    "Circuits": "find_circuit Circuit score_edges EdgeScores EdgeSet faithfulness Faithfulness "
    "smallest_circuit SmallestCircuit",
}
NAMES = " ".join(SECTIONS.values()).split()
_USER_CONSTRUCTED_CLASSES = ("Layout", "Site", "Span", "PerExample", "HookManager")
_INTERNAL_MEMBERS = {
    "Model": "resolve_sites get_prompts get_sequence_lengths get_structure",
    "Site": "output_keys units basis_label",
    "Faithfulness": "curves",
    "SweepResult": "get_summary_lines text",
    "AttentionResult": "get_page_patterns",
    "Activations": "load",
    "Affine": "validate_models",
    "EdgeScores": "circuit_graph edge_mask",
    "EdgeSet": "edge_mask",
}


def render_page():
    parts = [
        "# Reference",
        "Drawn from the docstrings by `nox -s tests -- -k reference_page --update-docs`. Examples "
        "begin with `import hookpatch as hp`.\nThe page on [behaviour](behaviour.md) explains "
        "inputs, positions, answers and errors. Every result also has `.precision` and "
        "`.fallbacks`, which the page on [precision](precision.md) explains.",
    ]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *map(_render_entry, names.split())]
    return "\n\n".join(parts) + "\n"


def _render_entry(name):
    public_object = getattr(hp, name)
    parts = [f"### {name}"]
    if not inspect.isclass(public_object) or name in _USER_CONSTRUCTED_CLASSES:
        call = textwrap.fill(name + _format_parameters(public_object), 96, subsequent_indent="    ")
        parts.append(f"```text\n{call}\n```")
    parts += map(_render_paragraph, inspect.getdoc(public_object).split("\n\n"))
    if inspect.isclass(public_object) and (members := list(_render_members(public_object))):
        parts.append("\n".join(members))
    return "\n\n".join(parts)


def _format_parameters(function):
    signature = inspect.signature(function)
    unannotated = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return str(signature.replace(parameters=unannotated, return_annotation=signature.empty))


def _render_paragraph(text):
    heading, _, body = text.partition("\n")
    body = textwrap.dedent(body)
    if heading == "Example:":
        return f"```pycon\n{body}\n```"
    if heading == "Returns:":
        return f"**Returns:** {body}"
    if heading != "Args:":
        return text
    arguments = (entry.split(": ", 1) for entry in re.split(r"\n(?=\S)", body))
    return "\n".join(
        f"- `{names}`: {' '.join(description.split())}" for names, description in arguments
    )


def _render_members(cls):
    """Yield a line for each public field, property and method that has a docstring."""
    [source] = ast.parse(inspect.getsource(cls)).body
    for node, next_node in zip(source.body, [*source.body[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign) and isinstance(next_node, ast.Expr):
            name, call, text = node.target.id, "", next_node.value.value
        elif isinstance(node, ast.FunctionDef):
            name, member, text = node.name, getattr(cls, node.name), ast.get_docstring(node)
            call = _format_parameters(member) if callable(member) else ""
        else:
            continue
        is_public = name == "__call__" or not name.startswith("_")
        if text and is_public and name not in _INTERNAL_MEMBERS.get(cls.__name__, "").split():
            yield f"- `.{name}{call}`: {' '.join(text.split())}"
