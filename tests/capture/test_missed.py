"""What capture cannot see, fails on or loses is stored with the run, and never passes `check`."""

import errno
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import numscope
from numscope import analysis, capture
from numscope.capture.compiled import graphs
from numscope.capture.coverage import WeightUses
from numscope.capture.integrations.scripts import run_script
from numscope.capture.output import writer
from numscope.capture.schedule import Schedule
from numscope.capture.taps import mode
from numscope.capture.taps.parameters import ParameterTap
from numscope.capture.taps.tap import Tap
from numscope.health import monitor
from numscope.health.watch.backward import BackwardHooks
from numscope.health.watch.modules import ModuleWatch
from numscope.kernels.reduction import Reduction
from numscope.store.filesystem.files import LocalFiles
from numscope.tracing import optimizers
from numscope.tracing.clock import StepClock
from numscope.tracing.stack import ModuleStack
from tests.capture.loops import EVERY_STEP, bits, inputs, mlp, mlp_loss, train_mlp
from tests.marks import thorough
from tests.records import rows

F = nn.functional


class Kernel(torch.autograd.Function):
    """A product that torch never sees."""

    @staticmethod
    def forward(ctx, x, weight):
        return torch.from_numpy(x.detach().numpy() @ weight.detach().numpy().T)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones(8, 8)


class Visible(Kernel):
    """Its forward product is seen, and its gradients are not."""

    @staticmethod
    def forward(ctx, x, weight):
        return x @ weight.T


class Custom(nn.Module):
    def __init__(self, use, trained=True):
        super().__init__()
        self.matrix, self.use = nn.Parameter(inputs(1, (8, 8)).detach(), trained), use

    def forward(self, x):
        return self.use(x, self.matrix)


class Convolution(nn.ConvTranspose1d):
    def forward(self, x):
        return super().forward(x.T).T


class PackedLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("qweight", torch.ones(8, 8, dtype=torch.int32))

    def forward(self, x):
        return x @ torch.from_numpy(self.qweight.numpy()).float()


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("matrix", torch.ones(8, 8))

    def forward(self, x):
        return F.linear(x, self.matrix)


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


def misses_around(layer, **settings):
    model, sink = nn.Sequential(nn.Linear(8, 8), layer, nn.Linear(8, 2)), capture.MemorySink()
    with capture.attach(model, sink, **EVERY_STEP | settings) as cap:
        train_mlp(model, 2)
    captured = {weight.name.partition(".")[0] for weight in cap.coverage() if weight.captured}
    return {(miss.step, miss.module, miss.cause) for miss in sink.missed}, captured


UNSEEN = {
    "einsum": lambda: Custom(lambda x, w: torch.einsum("ti,oi,to->to", x, w, x)),
    "einsum of a cast": lambda: Custom(lambda x, w: torch.einsum("ti,oj->to", x, w.half().float())),
    "frozen einsum": lambda: Custom(lambda x, w: torch.einsum("ti,oj->to", x, w), trained=False),
    "kernel": lambda: Custom(Kernel.apply),
    "frozen kernel": lambda: Custom(Kernel.apply, trained=False),
    "hidden gradients": lambda: Custom(Visible.apply),
    "checkpointed function": lambda: Custom(
        lambda x, w: checkpoint(F.linear, x, w, use_reentrant=True)
    ),
    "joined weights": lambda: Custom(lambda x, w: F.linear(x, torch.cat([w, w]))[:, :8]),
    "buffer": Buffered,
    "transposed convolution": lambda: Convolution(8, 8, 1),
    "recurrent": lambda: Recurrent(8, 8),
    "packed integers": PackedLinear,
}


@pytest.mark.parametrize("kind", UNSEEN)
def test_a_product_that_capture_cannot_see_is_missed_on_each_step(kind):
    missed, captured = misses_around(UNSEEN[kind]())
    assert missed == {(0, "1", "unsupported"), (1, "1", "unsupported")}
    assert captured == {"0", "2"}


@pytest.mark.parametrize(
    "left_out", [{"exclude": "1"}, {"include": "[02]"}, {"layers": {"1": {"roles": ["param"]}}}]
)
def test_what_the_user_left_out_is_not_missed(left_out):
    assert misses_around(UNSEEN["einsum"](), **left_out)[0] == set()


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x + w[:5],
        lambda x, w: torch.einsum("ti,ti->ti", x, w[:5]),
        lambda x, w: F.conv1d(x.T, w[:, None, :1], groups=8).T,
        lambda x, w: x * w.float().exp().sum(0),
        lambda x, w: x + F.embedding(torch.arange(5), w),
        lambda x, w: torch.cat([w, x])[8:],
    ],
)
def test_a_matrix_that_is_never_multiplied_is_not_missed(use, trained):
    assert misses_around(Custom(use, trained))[0] == set()


def test_a_layer_that_never_runs_is_not_missed():
    layer = nn.Tanh()
    layer.spare = nn.Linear(8, 8)
    assert misses_around(layer)[0] == set()


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_whose_weight_is_used_outside_the_model_is_missed(tied):
    body = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8))
    model, sink = nn.ModuleDict({"body": body, "head": nn.Linear(8, 8)}), capture.MemorySink()
    if tied:
        model.head.weight = body[0].weight
    with capture.attach(model, sink, strict=True):
        F.linear(body(torch.arange(4)), model.head.weight).sum().backward()
    assert [miss.module for miss in sink.missed] == ["head"]


# For each kind of hook, something that it calls.
HOOKS = {
    "before a module": (ModuleStack, "_enter"),
    "after a module": (ModuleWatch, "_leave"),
    "around an op": (mode, "_tap"),
    "on a product's node": (Tap, "_number_gradient"),
    "on a watched node": (BackwardHooks, "_take"),
    "on a parameter's gradient": (optimizers, "_samples"),
    "before an optimizer": (monitor.Monitor, "before_update"),
    "after an optimizer": (monitor.Monitor, "after_update"),
    "around a closure": (optimizers.OptimizerHooks, "_follow"),
    "on parameters": (ParameterTap, "record"),
    "after a scaler": (monitor.Monitor, "loss_scaled"),
    "before clipping": (monitor.Monitor, "_before_clipping"),
    "at a step's start": (Schedule, "step_started"),
    "at a step's end": (WeightUses, "missed"),
    "on the health of a step": (monitor.Monitor, "_time"),
    "in cap.step": (StepClock, "advance_by_hand"),
    "as a graph compiles": (graphs, "find_obstacle"),
    "around a compiled graph": (graphs._GraphRun, "_start"),
    "in a kernel": (Reduction, "__init__"),
    "on the writer's thread": (Reduction, "result"),
}


def train_with_everything(model, end_step=lambda: None, compiles=False):
    first, second = (torch.optim.AdamW(layer.parameters()) for layer in model[::2])
    scaler, run = torch.amp.GradScaler("cpu", init_scale=4.0), model
    if compiles:
        torch.compiler.reset()
        run = torch.compile(model, backend="eager")

    def closure():
        scaler.scale(mlp_loss(run, 0)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    for _ in range(2):
        first.step(closure)
        scaler.step(second)
        scaler.update()
        model.zero_grad()
    end_step()
    return [bits(parameter) for parameter in model.parameters()]


def check(folder):
    return analysis.check(numscope.open(folder), recipes=["bf16"])


def test_the_loop_for_faults_passes_without_one(tmp_path):
    with capture.attach(model := mlp(), tmp_path, watch=True, recipes=["bf16"], strict=True) as cap:
        train_with_everything(model, cap.step)
    assert check(tmp_path).status == 0


@pytest.mark.parametrize("hook", HOOKS)
def test_a_fault_in_any_hook_leaves_training_unchanged_and_shows_in_check(
    tmp_path, monkeypatch, hook
):
    def fail(*_, **__):
        raise RuntimeError("planted")

    compiles = "graph" in hook
    plain = train_with_everything(mlp(), compiles=compiles)
    monkeypatch.setattr(*HOOKS[hook], fail)
    with capture.attach(model := mlp(), tmp_path, watch=True, recipes=["bf16"]) as cap:
        found = train_with_everything(model, cap.step, compiles)
    assert all(map(torch.equal, found, plain))
    assert rows(numscope.open(tmp_path), "from missed where message like '%planted%'")
    assert check(tmp_path).status == 2


def test_a_failing_statistic_of_the_users_own_misses_nothing():
    model, sink = mlp(), capture.MemorySink()
    with capture.attach(model, sink, statistics={"broken": lambda x: 1 / 0}):
        train_mlp(model)
    assert [event.kind for event in sink.events] == ["capture_error"]
    assert sink.missed == []


@pytest.mark.parametrize("disk", ["freed", "full", thorough("gone")])
def test_steps_lost_to_a_full_disk_do_not_pass(tmp_path, monkeypatch, disk):
    """A full disk still takes empty files. One that is gone takes nothing."""
    monkeypatch.setattr(writer, "MAX_RECORDS", 64)
    model, create = mlp(), LocalFiles.create
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def refuse(files, path, *chunks):
        if chunks or disk == "gone":
            raise OSError(errno.ENOSPC, "No space left on device")
        return create(files, path)

    with monkeypatch.context() as patch, capture.attach(model, tmp_path, every=1) as cap:
        train_mlp(model, 5, optimizer=optimizer)
        cap.flush()
        patch.setattr(LocalFiles, "create", refuse)
        train_mlp(model, 25, optimizer=optimizer)
        if disk == "freed":
            cap._session._queue._writer.drain()
            patch.undo()
    store = numscope.open(tmp_path)
    assert check(tmp_path).status == 2
    before = analysis.Filter(steps="0-3")
    assert analysis.check(store, recipes=["bf16"], where=before).status == 0
    if disk == "freed":
        whole = {
            s for s, n in rows(store, "select step, count(*) from tensors group by 1") if n == 20
        }
        missed = {step for (step,) in rows(store, "select step from missed")}
        assert missed == set(range(30)) - whole


def test_a_run_that_diverges_unseen_after_its_last_captured_step_fails(tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with capture.attach(model, tmp_path):
        train_mlp(model, 5, optimizer=optimizer)
        (mlp_loss(model, 0) * torch.nan).backward()
        optimizer.step()
    assert check(tmp_path).status == 1
    assert "Step 5: the weights hold NaN or inf" in check(tmp_path).summary


def test_a_divergence_is_found_on_its_step_though_the_job_never_closes(tmp_path):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with capture.attach(model, tmp_path, every=100) as cap:
        for step in range(9):
            (mlp_loss(model, 0) * (torch.nan if step == 6 else 1)).backward()
            optimizer.step()
        cap.flush()
        assert check(tmp_path).non_finite.step == 6
    assert rows(numscope.open(tmp_path), "select kind, step from events") == [
        ("nonfinite_weights", 6)
    ]


def test_one_bad_weight_is_found_as_capture_closes(tmp_path):
    with capture.attach(model := mlp(), tmp_path):
        train_mlp(model, 2)
        model[0].bias.data[3] = torch.inf
    assert "training ended with NaN or inf in 0.bias" in check(tmp_path).summary


def test_a_nan_in_any_logged_loss_fails(tmp_path):
    with capture.attach(model := mlp(), tmp_path) as cap:
        train_mlp(model, 2)
        cap.log(eval_loss=torch.nan)
    assert "the eval_loss is nan" in check(tmp_path).summary


@pytest.mark.parametrize(("skips", "status"), [(3, 0), (12, 1)])
def test_a_run_whose_steps_keep_being_skipped_fails(tmp_path, skips, status):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    with capture.attach(model, tmp_path, every=100):
        for step in range(1 + skips):
            optimizer.zero_grad()
            scaler.scale(mlp_loss(model, 0) * (torch.inf if step else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert check(tmp_path).status == status


TWO_MODELS = """
import torch
from torch import nn

encoder, decoder = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Linear(4, 4)
optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()])
decoder(encoder(torch.ones(4))).sum().backward()
optimizer.step()
"""


def test_a_second_model_under_numscope_run_is_missed(tmp_path, monkeypatch):
    (script := tmp_path / "train.py").write_text(TWO_MODELS)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", [*sys.path])
    run_script(str(script), [], None, config=None, store=tmp_path / "store")
    assert [v.module for v in check(tmp_path / "store").unknowns] == ["other model: Linear"]


def test_a_job_that_fails_in_its_first_step_does_not_pass(tmp_path):
    model = mlp()
    with pytest.raises(MemoryError), capture.attach(model, tmp_path):  # noqa: PT012
        mlp_loss(model, 0)
        raise MemoryError
    assert check(tmp_path).status == 2
