"""`analysis.diff`: compares two traces step by step, and puts the outcome into words."""

import collections
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from numscope.analysis.comparison.diff.backward import Backward
from numscope.analysis.comparison.diff.blame import Blame, other_token_ids
from numscope.analysis.comparison.diff.forward import Forward
from numscope.analysis.comparison.diff.log_probabilities import compare_log_probabilities
from numscope.analysis.comparison.diff.matching.modules import pair_modules
from numscope.analysis.comparison.diff.matching.side import Node, Side, Weight, activations
from numscope.analysis.comparison.diff.matching.tokens import align
from numscope.analysis.comparison.diff.matching.weights import pair_others
from numscope.analysis.comparison.diff.results import (
    DiffResult,
    ExpertDifference,
    Finding,
    ModuleDifference,
    TokenDifference,
)
from numscope.analysis.comparison.diff.walk import Walk
from numscope.analysis.comparison.outcomes import conclude
from numscope.analysis.comparison.sides import open_side
from numscope.display import progress
from numscope.errors import InputError
from numscope.schema.naming import in_sentence
from numscope.schema.traces import TracedPass
from numscope.store.read.store import Store
from numscope.store.read.traces import Trace

# For "equal": the share of each side's weighted modules that must have been compared, and the
# largest difference at the end that is still put down to rounding.
_ENOUGH, _TOO_FAR = 0.5, 0.25
_COARSE = 0.005


def diff(
    store: Store,
    run: str,
    other: str,
    *,
    other_store: Store | None = None,
    map: Mapping[str, str] | None = None,
) -> DiffResult:
    """Find the first module in which two traces differ by more than rounding explains.

    `map` pairs modules of `run` with modules of `other`, and overrides what would be matched. A
    `*` in it stands for one part of a name, as in `{"h.*.mlp": "layers.*.ffn"}`.
    """
    for each in (store, other_store or store):
        if not isinstance(each, Store):
            raise InputError(f"Expected what numscope.open gives, not {type(each).__name__}.")
    if not isinstance(run, str) or not isinstance(other, str):
        raise InputError(
            "diff takes the names of two traces, as in diff(store, 'trainer', 'engine')."
        )
    names = {} if map is None else map
    if not isinstance(names, Mapping) or not all(
        isinstance(x, str) for x in (*names, *names.values())
    ):
        raise InputError("map takes module names, as in {'h.0.attn': 'layers.0.self_attn'}.")
    traces = open_side(store, run), open_side(other_store or store, other)
    if run == other and other_store:
        traces[1].name += " (other store)"
    comparison = _Comparison(traces, names)
    # NaN and inf are values like any other here.
    with np.errstate(all="ignore"), progress.showing("Comparing the traces"):
        comparison.run()
    return replace(comparison.result(), other=other)


@dataclass
class _Comparison:
    traces: tuple[Trace, Trace]
    names: Mapping[str, str]
    findings: list[Finding] = field(default_factory=list)
    tokens: list[TokenDifference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    rows: list[ModuleDifference] = field(default_factory=list)
    experts: list[ExpertDifference] = field(default_factory=list)
    unmatched: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    # The largest tolerance of the forward pass.
    coarsest: float = 0.0
    initial: dict[tuple[str, str], Weight] = field(default_factory=dict)

    def run(self) -> None:
        for trace in self.traces:
            self.doubts += [f"The trace {trace.name!r} is not whole. {gap}" for gap in trace.gaps]
        steps = [self._split_steps(trace) for trace in self.traces]
        if not all(steps):
            self.doubts.append("One of the traces holds no pass.")
        elif len(steps[0]) != len(steps[1]):
            self.notes.append(
                f"The weights went through {len(steps[0])} and {len(steps[1])} states. Only as "
                "many steps as both sides have are compared."
            )
        for number, passes in enumerate(zip(*steps, strict=False)):
            self._compare_step(number, passes)

    def _split_steps(self, trace: Trace) -> list[dict[int, list[TracedPass]]]:
        """Group each rank's passes into steps, which end where a parameter changes."""
        ranks = [rank for rank in trace.ranks if rank.passes]
        stages = [{name for name in rank.modules if "expert" not in name} for rank in ranks]
        if any(stage != stages[0] for stage in stages):
            self.doubts.append(
                f"{trace.name!r} is a pipeline, and only its first stage was compared."
            )
            ranks = [rank for rank, stage in zip(ranks, stages, strict=True) if stage == stages[0]]
        steps: list[dict[int, list[TracedPass]]] = []
        for rank in ranks:
            number, known = 0, dict[str, str | None]()
            for traced in rank.passes:
                keys = {
                    n: w.value.columns.key for n, w in traced.weights.items() if not w.is_buffer
                }
                number += any(known.get(name, key) != key for name, key in keys.items())
                known |= keys
                steps += [{}] * (number == len(steps))
                steps[number].setdefault(rank.rank, []).append(traced)
        return steps

    def _compare_step(self, number: int, passes: tuple[dict[int, list[TracedPass]], ...]) -> None:
        if not (alignment := align(self.traces, passes)):
            self.doubts.append("One of the traces holds no tensor to align the other with.")
            return
        self.notes += alignment.notes
        if alignment.parted:
            self.findings.append(other_token_ids(number, alignment))
        if not (count := len(alignment.position)):
            self.doubts.append("The two sides have no token in common.")
            return
        a, b = (Side(*each, count) for each in zip(self.traces, alignment.batches, strict=True))
        pairs = collections.defaultdict(list)
        for pair in pair_modules(a, b, self.names):
            pairs[pair.a].append(pair)
        forward = Forward(Blame((a, b), alignment, number, dict(pairs)), self._updates(a))
        self._walk(forward)
        self._blame_positions(forward)
        self.coarsest = max([self.coarsest, *(x.figures[2] for x in forward.compared.values())])
        self.experts += forward.experts
        self.tokens += compare_log_probabilities(forward)
        if not forward.findings:
            self._note_settings(forward.blame)
        if a.has_backward and b.has_backward:
            self._walk(Backward(forward))
        elif a.has_backward or b.has_backward:
            name = (a if a.has_backward else b).trace.name
            self.notes.append(f"Only {name!r} has a backward pass, so no gradient was compared.")
        self._check_coverage(forward)

    def _blame_positions(self, forward: Forward) -> None:
        """The sides may take positions in other ways, so that no tensor of them was compared."""
        for first in forward.findings[:1]:
            is_moved = first.tokens and set(first.tokens) <= set(forward.alignment.moved)
            if is_moved and first.cause == "computation" and first.difference:
                hint = "The sides give these tokens different positions."
                cause = replace(first, module="", other_module="", cause="inputs", hints=(hint,))
                self.findings.insert(self.findings.index(first), cause)

    def _updates(self, side: Side) -> dict[tuple[str, str], float] | None:
        matrices = {(n.name, w.name): w for n in side.nodes for w in n.matrices}
        if not self.rows:
            self.initial = matrices
            return None
        return {
            name: pair.mean_error
            for name in matrices.keys() & self.initial.keys()
            for pair in pair_others([self.initial[name]], [matrices[name]], [])
        }

    def _walk(self, walk: Walk) -> None:
        walk.run()
        self.findings += walk.findings
        self.rows += walk.rows
        self.notes += walk.notes
        self.doubts += walk.doubts
        if self.findings:
            return
        for tensor in list(dict.fromkeys(walk.oddities))[:3]:
            self.notes.append(f"The sides differ in {tensor}, but nothing later shows it.")
        if (apart := max((row.difference for row in walk.rows[-3:]), default=0)) > _TOO_FAR:
            self.doubts.append(
                f"By the end of the {walk.direction} pass they are {percent(apart)} apart, though "
                "no one module brings in more than rounding explains."
            )

    def _check_coverage(self, forward: Forward) -> None:
        is_whole = not any(trace.gaps for trace in self.traces)
        for number, side in enumerate(forward.blame.sides):
            compared, layers, missed = _coverage(forward, number)
            names, name = {node.name for node in compared}, side.trace.name
            self.unmatched[number].extend(x.name for x in side.nodes[1:] if x.name not in names)
            if len(missed) >= (1 - _ENOUGH) * len(layers):
                count = len(layers) - len(missed)
                self.doubts.append(
                    f"{f'Only {count}' if count else 'None'} of the {len(layers)} layers of "
                    f"{name!r} match the other side."
                    + (" Check that both have the same weights, or give a map." if is_whole else "")
                )
                # The few pairs may be chance, and no code that calls an unknown layer is to blame.
                unknown = {node.name for layer in missed for node in layer.ancestors()}
                sure = {
                    (pair.a.name, pair.b.name)
                    for pair in itertools.chain(*forward.blame.pairs.values())
                    if pair.is_mapped or pair.a.name == pair.b.name
                    if (pair.a, pair.b)[number].name not in unknown
                }
                self.findings = [
                    x
                    for x in self.findings
                    if x.cause == "inputs" or (x.module, x.other_module) in sure
                ]
            elif not compared.intersection(layers[-1].ancestors()):
                self.doubts.append(f"Nothing matches {layers[-1].name}, the end of {name!r}.")
            if is_whole and self.findings and not forward.blame.step:
                self._hint_at_extra_layers(forward, name, missed)

    def _hint_at_extra_layers(self, forward: Forward, name: str, missed: list[Node]) -> None:
        """A layer that one side skips makes the next module look wrong."""
        paired = {x for pairs in forward.blame.pairs.values() for p in pairs for x in (p.a, p.b)}
        extra = [x for x in missed if x.matrices and x not in paired and "expert" not in x.name]
        if extra:
            hint = f"The other side has nothing like {extra[0].name} of {name!r}"
            hint += f", the first of {len(extra):,} such layers." if extra[1:] else "."
            self.findings[0] = replace(self.findings[0], hints=(*self.findings[0].hints, hint))

    def _note_settings(self, blame: Blame) -> None:
        """Tell of the first epsilon or scale that differs, though its effect is within rounding."""
        for pair in itertools.chain(*blame.pairs.values()):
            for hint in blame.setting_hints(pair.a, pair.b) if pair.is_sure else ():
                if re.match(r"Its \w*(eps|scal)", hint):
                    self.notes.append(f"{in_sentence(pair.a.name)} agrees within rounding. {hint}")
                    return

    def result(self) -> DiffResult:
        first, doubts = next(iter(self.findings), None), list(dict.fromkeys(self.doubts))
        names = [trace.name for trace in self.traces]
        has_steps = any(row.step for row in self.rows)
        difference = " ".join(describe_finding(first, names, has_steps)) if first else None
        count = len({row.module for row in self.rows})
        is_identical = all(row.status == "identical" for row in self.rows)
        how = "are identical" if is_identical else "differ by no more than rounding"
        equal = f"{names[0]!r} and {names[1]!r} {how} in the {count:,} modules compared."
        if self.coarsest > _COARSE and not is_identical:
            equal += (
                f" Rounding could hide a fault of up to {percent(self.coarsest)} in one module."
            )
            equal += " Trace both in float32 to see smaller ones."
        outcome, answer = conclude(difference, doubts, equal)
        return DiffResult(
            run=names[0],
            other=names[1],
            outcome=outcome,
            answer=" ".join([answer, *describe_effects(self.experts, self.tokens)]),
            first=first,
            findings=tuple(self.findings),
            modules=tuple(self.rows),
            tokens=tuple(self.tokens),
            experts=tuple(self.experts),
            unmatched=tuple(dict.fromkeys(self.unmatched[0])),
            other_unmatched=tuple(dict.fromkeys(self.unmatched[1])),
            notes=tuple(dict.fromkeys([*(doubts if first else ()), *self.notes])),
        )


def _coverage(forward: Forward, number: int) -> tuple[set[Node], list[Node], list[Node]]:
    """Return one side's calls whose output was compared, its layers, and those that were missed."""
    side = forward.blame.sides[number]
    pairs = [(pair.a, pair.b)[:: -1 if number else 1] for pair in forward.compared]
    values = {own.value for own, _ in pairs}
    compared = {x for x in side.nodes if any(y.value in values for y in activations(x.outputs))}
    # A fused module of the other side stands for all the modules below its partner.
    fused = {own.node for own, other in pairs if own.is_output and not other.node.children}
    layers = [x for x in side.nodes if x.matrices] or [x for x in side.nodes if not x.children]
    missed = [x for x in layers if x not in compared and fused.isdisjoint(x.ancestors())]
    return compared, layers, missed


def describe_finding(finding: Finding, names: Sequence[str], has_steps: bool) -> Iterator[str]:
    module = in_sentence(finding.module, "the model itself")
    if finding.other_module != finding.module:
        module += f" ({in_sentence(finding.other_module, 'the model itself')} in {names[1]!r})"
    step, direction = f" at step {finding.step}" if has_steps else "", finding.direction
    yield {
        "computation": f"The first difference comes from {module}, in the {direction} pass{step}.",
        "weights": f"The weights of {module} differ{step}.",
        "inputs": f"The {'inputs' if direction == 'forward' else 'losses'} already differ{step}.",
        "experts": f"{module} chooses other experts{step}, more often than near ties explain.",
    }[finding.cause]
    sentence = f"It shows in {finding.tensor}"
    if finding.difference is not None and finding.tolerance:
        sentence += f", by {percent(finding.difference)}"
        sentence += f" where rounding explains {percent(finding.tolerance)}"
    counts = {
        "tokens": (len(finding.tokens), finding.token_count),
        "channels": (len(finding.channels), finding.channel_count),
    }
    shares = [f"{some:,} of {count:,} {what}" for what, (some, count) in counts.items() if count]
    yield sentence + (f", on {' and '.join(shares)}." if shares else ".")
    yield from finding.hints


def describe_effects(
    experts: Sequence[ExpertDifference], tokens: Sequence[TokenDifference]
) -> Iterator[str]:
    if ties := [each for each in experts if each.is_rounding]:
        count = len({(each.step, token) for each in ties for token in each.tokens})
        yield f"Near ties send {count:,} of the tokens to other experts, first in {ties[0].module}."
    if gaps := [abs(token.difference) for token in tokens if token.difference]:
        yield (
            f"A token's log-probability differs by {sum(gaps) / len(tokens):.2g} on average, and "
            f"by {max(gaps):.2g} at most."
        )


def percent(share: float) -> str:
    return f"{np.format_float_positional(100 * share, 2, fractional=False, trim='-')}%"
